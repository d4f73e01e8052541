"""Stops a run whose loss, outputs and targets do not agree, before its first update."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from pipetrain import InputError
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks import autograd_graph as graph
from pipetrain.builtin.core.tasks.base import BuiltInTask
from pipetrain.builtin.core.tasks.class_task import ClassTask
from pipetrain.builtin.core.tasks.first_output import FirstOutput
from pipetrain.builtin.core.tasks.loss_probes import ERROR_LOSSES
from pipetrain.builtin.core.tasks.options import UNKNOWN, Options


def refuse_contradictions(task: BuiltInTask, first: FirstOutput, guessed: Options) -> None:
    """`guessed` has the options that the loss implies, whatever `[task]` states."""
    for problem in chain(_loss_problems(task, first, guessed), _target_problems(task, first)):
        raise InputError(f"task: {problem}. To train like this anyway, set task.strict = false")


def _loss_problems(task: BuiltInTask, first: FirstOutput, guessed: Options) -> Iterator[str]:
    options, output, expected = task.options, first.output, first.expected_form
    axis = options.class_axis if (options.width or 1) > 1 else None
    observed = first.observed_form(axis)
    form = task.stated.outputs or observed
    # A second softmax leaves log-probabilities as they are, but a sigmoid does not.
    if expected == "logits" and form in ("probabilities", not axis and "log_probabilities"):
        yield (
            f"the model gives {form}, but the loss expects logits. Remove the "
            f'last sigmoid or softmax or, with a built-in loss, set task.outputs = "{form}"'
        )
    if expected == "log_probabilities" != form:
        yield (
            "the loss expects log-probabilities, but the model does not give them. Use "
            "cross_entropy, end the model in a log-softmax or, with a built-in loss, set "
            f'task.outputs = "{form or "logits"}"'
        )
    if (in_eval := first.eval_output) is not None and options.outputs != UNKNOWN:
        eval_form = (
            first.observed_form(axis, in_eval) if in_eval.shape == output.shape else observed
        )
        changes_form = eval_form != observed and (
            "probabilities" in (observed, eval_form) or not axis
        )
        fits_in_eval = options.width is None or outputs.shapes_fit(in_eval, first.target)
        if changes_form or (outputs.shapes_fit(output, first.target) and not fits_in_eval):
            yield (
                "the model's output means something else in evaluation mode than in training, so "
                "its scores would be wrong. Have forward give the same kind of output in both"
            )
    if axis and first.target.ndim > 1:
        for key in ("shift", "class_axis"):
            if ((implied := getattr(guessed, key)) == 1) != (getattr(options, key) == 1):
                yield f"the loss goes by {key} = {str(implied).lower()}, and task.{key} does not"
    if _loss_broadcasts(first):
        yield (
            "the loss compares every output with every target, since their shapes are "
            f"{list(output.shape)} and {list(first.target.shape)}. Give both one shape in the "
            "loss, or use a built-in one"
        )


def _loss_broadcasts(first: FirstOutput) -> bool:
    output, target, facts = first.output.detach(), first.target, first.hints.facts
    sizes = zip(output.shape[::-1], target.shape[::-1], strict=False)
    clashes = any(1 != output_size != target_size != 1 for output_size, target_size in sizes)
    may_broadcast = output.shape != target.shape and not clashes
    if not (
        may_broadcast and outputs.is_elementwise(output, target) and output.is_floating_point()
    ):
        return False
    if not first.step.probes:
        pair = torch.broadcast_tensors(output.float(), target.float())
        count = pair[0].numel()
        totals = (loss(*pair, reduction="sum") for loss in ERROR_LOSSES)
        return count > output.numel() and any(first.has_loss(total, count) for total in totals)
    low, high = (facts.low, facts.high) if facts.low < facts.high else (0, 1)
    start, span = (0, 1) if first.expected_form == "probabilities" else (low, high - low)
    values = first.full(start + span * 0.75).view(target.shape)
    targets = torch.full_like(target, high)
    values[1::2], targets[1::2] = start + span * 0.25, low
    values = values.view(output.shape)
    return any(outputs.broadcasts(probe, values, targets) for probe in first.probes)


def _target_problems(task: BuiltInTask, first: FirstOutput) -> Iterator[str]:
    hints, options, facts = task.hints, task.options, task.hints.facts
    names, ignored = list(hints.class_names), task.ignore_index
    if hints.loss_kind == "classes" and facts.largest_sum > 1.01 and hints.is_elementwise:
        yield 'some samples have several labels, but the loss is over one; set loss.use = "bce"'
    if (invalid := task.largest_invalid_target()) is not None:
        yield (
            f"some targets are {invalid:g}, which does not fit the task ({task.describe()}). "
            f"Mend the targets or, to leave those out, set task.ignore_index = {invalid:g}"
        )
    # Only a target outside the range from 0 to 1 can make a binary cross-entropy negative.
    is_bce = "BinaryCrossEntropyWithLogits" in first.consumers or first.hints.loss_kind == "binary"
    if is_bce and first.expected_form == "logits" and facts.low <= facts.high:
        for value, logit in ((facts.low, -30), (facts.high, 30)):
            pair = first.full(logit), torch.full_like(first.target, value)
            losses = ((probe(*pair) or [0])[0] for probe in first.probes)
            if not 0 <= value <= 1 and any(loss < 0 for loss in losses):
                yield (
                    f"the loss expects targets from 0 to 1, but some are {value:g}. Use the "
                    'built-in "bce", which reads -1 and 255 as the task does'
                )
    if not isinstance(task, ClassTask):
        must_go_below_zero = options.outputs is None and facts.low < 0
        layer = graph.last_operation(first.output) if must_go_below_zero else None
        if layer in graph.NONNEGATIVE and task.unscaled(torch.zeros_like(first.target)).any():
            yield (
                f"the model ends in {layer}, so it cannot give the standardised targets below 0. "
                "Remove that layer, or set data.standardize = false"
            )
        if task.name != "none" and hints.has_integer_targets and hints.is_label_encoded:
            yield (
                "the data has replaced its targets by class numbers, and the model would learn "
                'those. Set task.use = "regression", or use the loss "cross_entropy"'
            )
        return
    width = options.width or 1
    if width > 1 and {*range(width, len(names))} - {ignored} and hints.is_label_encoded:
        yield f"the model gives {width:,} outputs, but the data has {len(names):,} classes"
    if ignored is not None and str(ignored) in names and names.index(str(ignored)) != ignored:
        yield (
            f'the data gives the label "{ignored}" the class number {names.index(str(ignored))}, '
            "so it is not what is ignored. Set task.ignore_index to that number"
        )
    if task.name == "tokens" and not options.shift and task.stated.shift is None:
        target, counted = first.target, task.counted(first.target)
        inputs = [ids for ids in outputs.model_inputs(first.step.batch) if isinstance(ids, Tensor)]
        repeats = (ids.shape == target.shape and (ids == target)[counted].all() for ids in inputs)
        if counted.sum() > 1 and any(repeats):
            yield (
                "the targets repeat the input, so the model would learn to copy it. For a language "
                "model, set task.shift = true under a built-in loss, or shift them in your own. If "
                "it is to copy, set task.shift = false"
            )
