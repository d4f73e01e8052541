"""Stops a run whose loss, outputs and targets do not agree, before its first update."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from pipetrain import InputError
from pipetrain.builtin.core.tasks import graph, outputs
from pipetrain.builtin.core.tasks.base import BuiltInTask
from pipetrain.builtin.core.tasks.confirm import ERRORS
from pipetrain.builtin.core.tasks.first_batch import FirstBatch
from pipetrain.builtin.core.tasks.options import UNKNOWN, Options
from pipetrain.builtin.core.tasks.with_classes import WithClasses


def refuse(task: BuiltInTask, first: FirstBatch, read: Options) -> None:
    """`read` is how the loss goes, whatever `[task]` states."""
    for problem in chain(_of_loss(task, first, read), _of_targets(task, first)):
        raise InputError(f"task: {problem}. To train like this anyway, set task.strict = false")


def _of_loss(task: BuiltInTask, first: FirstBatch, read: Options) -> Iterator[str]:
    options, output, taken = task.options, first.output, first.form_taken
    axis = options.class_axis if (options.width or 1) > 1 else None
    seen = first.form_given(axis)
    given = task.stated.outputs or seen
    # Another softmax leaves log-probabilities as they are, but a sigmoid does not.
    if taken == "logits" and given in ("probabilities", not axis and "log_probabilities"):
        yield (
            f"the model gives {given}, but the loss expects logits. Remove the "
            f'last sigmoid or softmax or, with a built-in loss, set task.outputs = "{given}"'
        )
    if taken == "log_probabilities" != given:
        yield (
            "the loss expects log-probabilities, but the model does not give them. Use "
            "cross_entropy, end the model in a log-softmax or, with a built-in loss, set "
            f'task.outputs = "{given or "logits"}"'
        )
    if (other := first.in_eval) is not None and options.outputs != UNKNOWN:
        forms = {seen, first.form_given(axis, other) if other.shape == output.shape else seen}
        is_refit = options.width is None or outputs.fits(other, first.target)
        is_other = len(forms) > 1 and ("probabilities" in forms or axis is None)
        if is_other or (outputs.fits(output, first.target) and not is_refit):
            yield (
                "the model's output means something else in evaluation mode than in training, so "
                "its scores would be wrong. Have forward give the same kind of output in both"
            )
    for key in ("shift", "class_axis") if axis and len(first.target.shape) > 1 else ():
        if ((own := getattr(read, key)) == 1) != (getattr(options, key) == 1):
            yield f"the loss goes by {key} = {str(own).lower()}, and task.{key} does not"
    if _broadcasts(first):
        yield (
            "the loss compares every output with every target, since their shapes are "
            f"{list(output.shape)} and {list(first.target.shape)}. Give both one shape in the "
            "loss, or use a built-in one"
        )


def _broadcasts(first: FirstBatch) -> bool:
    output, target, facts = first.output.detach(), first.target, first.hints.facts
    sizes = zip(output.shape[::-1], target.shape[::-1], strict=False)
    is_alike = outputs.is_elementwise(output, target) and output.is_floating_point()
    if not is_alike or output.shape == target.shape or any(1 != a != b != 1 for a, b in sizes):
        return False
    if not first.step.probes:
        pair = torch.broadcast_tensors(output.float(), target.float())
        errors = ERRORS if pair[0].numel() > output.numel() else ()
        return any(first.reproduces(it(*pair, reduction="sum"), pair[0].numel()) for it in errors)
    low, high = (facts.low, facts.high) if facts.low < facts.high else (0, 1)
    start, span = (0, 1) if first.form_taken == "probabilities" else (low, high - low)
    made = first.filled(start + span * 0.75).view(target.shape)
    wanted = torch.full_like(target, high)
    made[1::2], wanted[1::2] = start + span * 0.25, low
    return any(outputs.broadcasts(it, made.view(output.shape), wanted) for it in first.probes)


def _of_targets(task: BuiltInTask, first: FirstBatch) -> Iterator[str]:
    hints, options, facts = task.hints, task.options, task.hints.facts
    named, label = list(hints.named_classes), task.ignore_index
    if hints.loss == "classes" and facts.largest_sum > 1.01 and hints.is_elementwise:
        yield 'some samples have several labels, but the loss is over one; set loss.use = "bce"'
    if (odd := task.misread_target()) is not None:
        yield (
            f"some targets are {odd:g}, which does not fit the task ({task.describe()}). "
            f"Mend the targets or, to leave those out, set task.ignore_index = {odd:g}"
        )
    # Only a target outside the range from 0 to 1 can make a binary cross-entropy negative.
    is_bce = "BinaryCrossEntropyWithLogits" in first.users or first.hints.loss == "binary"
    for value, sure in ((facts.low, -30), (facts.high, 30)) if facts.low <= facts.high else ():
        is_odd = is_bce and first.form_taken == "logits" and not 0 <= value <= 1
        for probe in first.probes if is_odd else ():
            if (probe(first.filled(sure), torch.full_like(first.target, value)) or [0])[0] < 0:
                yield (
                    f"the loss expects targets from 0 to 1, but some are {value:g}. Use the "
                    'built-in "bce", which reads -1 and 255 as the task does'
                )
    if not isinstance(task, WithClasses):
        ending = graph.ending(first.output) if options.outputs is None and facts.low < 0 else None
        if ending in graph.NONNEGATIVE and task.in_own_units(torch.zeros_like(first.target)).any():
            yield (
                f"the model ends in {ending}, so it cannot give the standardised targets below 0. "
                "Remove that layer, or set data.standardize = false"
            )
        if task.name != "none" and hints.integers and hints.renumbered:
            yield (
                "the data has replaced its targets by class numbers, and the model would learn "
                'those. Set task.use = "regression", or use the loss "cross_entropy"'
            )
        return
    width = options.width or 1
    if width > 1 and any(at != label for at in range(width, len(named))) and hints.renumbered:
        yield f"the model gives {width:,} outputs, but the data has {len(named):,} classes"
    if label is not None and str(label) in named and named.index(str(label)) != label:
        yield (
            f'the data gives the label "{label}" the class number {named.index(str(label))}, so it '
            "is not what is ignored. Set task.ignore_index to that number"
        )
    if task.name == "tokens" and not options.shift and task.stated.shift is None:
        inputs = outputs.inputs_of(first.step.batch)
        alike = (it for it in inputs if isinstance(it, Tensor) and it.shape == first.target.shape)
        counted = task.counted(first.target)
        if counted.sum() > 1 and any((it == first.target)[counted].all() for it in alike):
            yield (
                "the targets repeat the input, so the model would learn to copy it. For a language "
                "model, set task.shift = true under a built-in loss, or shift them in your own. If "
                "it is to copy, set task.shift = false"
            )
