"""Settles the task by the first output. Its reading is stated, a known loss's, or confirmed."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pipetrain import FirstStep, InputError
from pipetrain.builtin.core.tasks import confirm, contradictions, outputs
from pipetrain.builtin.core.tasks.base import UNCONFIRMED, BuiltInTask
from pipetrain.builtin.core.tasks.choose import from_hints, make
from pipetrain.builtin.core.tasks.classes import Classification
from pipetrain.builtin.core.tasks.first_batch import FirstBatch
from pipetrain.builtin.core.tasks.hints import CLASS_METRICS
from pipetrain.builtin.core.tasks.options import UNKNOWN, Options
from pipetrain.builtin.core.tasks.with_classes import WithClasses

_SCORES = {*CLASS_METRICS, "mae", "mse", "rmse", "r2"}


def after_first_step(task: BuiltInTask, step: FirstStep) -> BuiltInTask:
    hints, stated, target, output = task.hints, task.stated, step.batch.target, step.output
    if target is None and task.data.target_shape is not None:
        target = torch.zeros(()).expand(step.batch.size, *task.data.target_shape)
    elif isinstance(target, Tensor) and not hints.facts.complete:
        is_blend = hints.augmented and target.is_floating_point()
        hints = hints if is_blend else replace(hints, facts=hints.facts.with_batch(target))
    has_output = isinstance(output, Tensor) or outputs.parts_of(output)
    if not isinstance(target, Tensor) or not has_output:
        # A step of the user's own may give no output, or one that is not about the target.
        return make(hints, stated, Options("none"))
    keys = [stated.output]
    if stated.output is None and not isinstance(output, Tensor):
        keys = outputs.likely_parts(output, target, task.expected_width)
    parts = [FirstBatch(step, hints, key, outputs.main_output(output, key), target) for key in keys]
    found = [(_read(task, first), first) for first in parts]
    read, first = min(found, key=lambda it: (it[0].options.outputs == UNKNOWN, not it[1].users))
    settled = make(read.hints, stated, read.options)
    if task.is_strict and step.losses:
        contradictions.refuse(settled, first, read.options)
    if settled.options.outputs == UNKNOWN and step.losses:
        for name, use in hints.metric_uses.items():
            if use in _SCORES or use.startswith("torchmetrics"):
                raise InputError(f"metrics.{name}: {UNCONFIRMED}")
        settled.assumed = [f"No score is recorded, since {UNCONFIRMED}."]
    return settled


def _read(before: BuiltInTask, first: FirstBatch) -> BuiltInTask:
    stated, loss = before.stated, first.hints.loss
    is_elementwise = outputs.is_elementwise(first.output, first.target)
    hints = replace(first.hints, loss=loss or first.loss_kind, is_elementwise=is_elementwise)
    task = from_hints(hints, stated).but(output=first.key)
    # A stored run that has no task yet keeps the usual reading, and so its columns.
    is_known = hints.is_built_in or loss in ("classes", "binary") or hints.version < 3
    if not isinstance(task, WithClasses):
        forms = ["logits"] if first.form_taken == "logits" else ["values", "logarithms", "log1p"]
        usual = forms[0] if is_known or loss == "error" or stated.use else UNKNOWN
        tried = () if hints.is_built_in or stated.outputs else forms
        form = next((form for form in tried if confirm.fits_form(first, form)), usual)
        return task.but(outputs=stated.outputs or (None if form == "values" else form))
    readings = list(_readings(task, first))
    if not first.step.losses and hints.version >= 3:
        # In `predict --model`. Of a step's own models, another may answer as the last one does.
        is_alike = any(it.options.width == before.options.width for it in readings)
        return before if is_alike and not hints.is_applied else task.but(outputs=UNKNOWN)
    for reading in () if hints.is_built_in else readings:
        if (confirmed := confirm.classes(first, reading)) is not None:
            return confirmed
    if not readings:
        if task.is_strict and (stated.outputs or hints.wants_classes):
            raise outputs.mismatch(first.output, first.target, "a score is needed for each class")
        return make(hints, stated, Options("none", None if is_known else UNKNOWN, output=first.key))
    # Of one score for each target, `use` does not say where the two classes part.
    is_clear = len({it.options.outputs for it in readings}) == 1 or not is_elementwise
    if not (is_known or stated.outputs or (stated.use and is_clear)):
        if not (stated.use or hints.wants_classes) and confirm.fits_form(first, "logarithms"):
            return from_hints(hints, stated, "regression").but(outputs="logarithms")  # Rare counts.
        return readings[0].but(outputs=UNKNOWN)
    axes = {it.options.class_axis for it in readings}
    if task.is_strict and not stated.class_axis and len(axes) > 1:
        raise InputError(
            f"task.class_axis: the output has shape {list(first.output.shape)}, which does not "
            "tell classes from positions; set it to 1, or to -1 if the classes come last"
        )
    return readings[0]


def _readings(task: WithClasses, first: FirstBatch) -> Iterator[WithClasses]:
    """Each way in which the output's shape fits the target, with the stated or usual one first."""
    output, target, hints, stated = first.output, first.target, task.hints, task.stated
    has_rows = isinstance(task, Classification) and task.holds_probabilities(target)
    if hints.is_elementwise and not has_rows:
        # Fitted to 0 and 1 the outputs part at a half, and fitted to -1 and 1 they part at 0.
        forms = ["logits", "probabilities"]
        forms = forms[::-1] if hints.loss == "error" and not task.options.signed else forms
        seen = stated.outputs or first.form_given(None) or first.form_taken
        for form in [seen] if seen else forms:
            yield task.but(outputs=form, width=1 if isinstance(task, Classification) else None)
    elif isinstance(task, Classification):
        is_sequence = task.name == "tokens" and target.ndim == 2 and not has_rows
        is_shorter = is_sequence and output.ndim == 3 and not outputs.fits(output, target)
        axes = outputs.class_axes(output, target[:, 1:] if is_shorter else target)
        sides = [-1 if axis == output.ndim - 1 else 1 for axis in axes]
        sides = [task.class_axis(output)] if hints.is_elementwise else sides
        shifts = [True] if is_shorter else [False, True] if is_sequence else [False]
        for side in sorted(sides, key=task.class_axis(output).__ne__):
            form = stated.outputs or first.form_given(side) or "logits"
            for shift in sorted(shifts, key=bool(stated.shift).__ne__):
                width = output.shape[side if side == -1 else axes[0] if axes else 1]
                yield task.but(outputs=form, class_axis=side, shift=shift, width=width)
