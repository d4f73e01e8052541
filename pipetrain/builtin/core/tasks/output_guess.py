"""Guesses the options that only the first output can tell: its form, class axis, shift and width.

A guess stands if the user stated it, if a known loss implies it, or if a probe confirms it.
"""

from collections.abc import Iterator
from dataclasses import replace

from pipetrain import InputError
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks.base import BuiltInTask
from pipetrain.builtin.core.tasks.class_task import ClassTask
from pipetrain.builtin.core.tasks.classification_task import Classification
from pipetrain.builtin.core.tasks.first_output import FirstOutput
from pipetrain.builtin.core.tasks.loss_probes import confirm_classes, confirms_form
from pipetrain.builtin.core.tasks.options import UNKNOWN, Options
from pipetrain.toolkit import Rule


def guess_from_output(task: BuiltInTask, first: FirstOutput, previous: Options) -> Options:
    """`task` is the guess from the hints, and `previous` the options that the run had so far."""
    hints, stated, loss_kind = task.hints, task.stated, first.hints.loss_kind
    needs_proof = hints.follows(Rule.UNKNOWN_OUTPUTS)
    is_trusted = hints.has_built_in_loss or loss_kind in ("classes", "binary") or not needs_proof
    if not isinstance(task, ClassTask):
        forms = ["logits"] if first.expected_form == "logits" else ["values", "logarithms", "log1p"]
        form = forms[0] if is_trusted or loss_kind == "error" or stated.use else UNKNOWN
        if not (hints.has_built_in_loss or stated.outputs):
            form = next((tried for tried in forms if confirms_form(first, tried)), form)
        return replace(task.options, outputs=stated.outputs or (None if form == "values" else form))
    candidates = list(_candidates(task, first))
    if not first.step.losses and needs_proof:
        # In `predict --model`: another model of a custom step may answer like the last model.
        is_alike = any(candidate.options.width == previous.width for candidate in candidates)
        is_reused = is_alike and not hints.step_applies_losses
        return previous if is_reused else replace(task.options, outputs=UNKNOWN)
    if not hints.has_built_in_loss:
        for candidate in candidates:
            if (confirmed := confirm_classes(first, candidate)) is not None:
                return confirmed
    if not candidates:
        if task.is_strict and (stated.outputs or hints.has_class_metric):
            raise outputs.mismatch(first.output, first.target, "a score is needed for each class")
        no_task = Options("none", None if is_trusted else UNKNOWN, output=first.key)
        return stated.with_defaults(no_task)
    # With one score for each target, a stated `use` does not tell logits from probabilities.
    forms_found = {candidate.options.outputs for candidate in candidates}
    is_clear = len(forms_found) == 1 or not hints.is_elementwise
    if not (is_trusted or stated.outputs or (stated.use and is_clear)):
        if not (stated.use or hints.has_class_metric) and confirms_form(first, "logarithms"):
            # Counts of rare events look like binary labels.
            return Options("regression", "logarithms", ignore_index=hints.ignore_index)
        return replace(candidates[0].options, outputs=UNKNOWN)
    axes = {candidate.options.class_axis for candidate in candidates}
    if task.is_strict and not stated.class_axis and len(axes) > 1:
        raise InputError(
            f"task.class_axis: the output has shape {list(first.output.shape)}, which does not "
            "tell classes from positions; set it to 1, or to -1 if the classes come last"
        )
    return candidates[0].options


def _candidates(task: ClassTask, first: FirstOutput) -> Iterator[ClassTask]:
    """Each way in which the output's shape fits the target, with the stated or usual way first."""
    output, target, hints, stated = first.output, first.target, task.hints, task.stated
    is_soft = isinstance(task, Classification) and task.is_soft_target(target)
    if hints.is_elementwise and not is_soft:
        forms = ["logits", "probabilities"]
        if seen := stated.outputs or first.observed_form(None) or first.expected_form:
            forms = [seen]
        elif hints.loss_kind == "error" and not task.options.signed:
            forms.reverse()  # Fitted to 0 and 1, the classes part at 0.5, like probabilities.
        for form in forms:
            width = 1 if isinstance(task, Classification) else None
            yield task.with_options(outputs=form, width=width)
    elif isinstance(task, Classification):
        is_sequence = task.name == "tokens" and target.ndim == 2 and not is_soft
        is_shorter = is_sequence and output.ndim == 3 and not outputs.shapes_fit(output, target)
        dims = outputs.class_axes(output, target[:, 1:] if is_shorter else target)
        axes = [-1 if dim == output.ndim - 1 else 1 for dim in dims]
        axes = [task.class_axis(output)] if hints.is_elementwise else axes
        shifts = [True] if is_shorter else [False, True] if is_sequence else [False]
        for axis in sorted(axes, key=task.class_axis(output).__ne__):
            form = stated.outputs or first.observed_form(axis) or "logits"
            width = output.shape[axis if axis == -1 else dims[0] if dims else 1]
            for shift in sorted(shifts, key=bool(stated.shift).__ne__):
                yield task.with_options(outputs=form, class_axis=axis, shift=shift, width=width)
