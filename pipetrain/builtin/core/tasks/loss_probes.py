"""Tests whether a custom loss trains the output to mean what a task takes it for.

The loss is called on made-up outputs, with the labels of all the targets. Where it cannot be
called, as under a custom step, only the first batch's gradient and value can tell.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain import InputError
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks import autograd_graph as graph
from pipetrain.builtin.core.tasks.class_task import ClassTask
from pipetrain.builtin.core.tasks.first_output import FirstOutput, Probe
from pipetrain.builtin.core.tasks.options import DEFAULT_IGNORE_INDEX, WHITE, Options, is_explicit
from pipetrain.toolkit import Rule

_MAX_PROBE_BATCHES = 16
_Loss = Callable[..., Tensor]
ERROR_LOSSES: list[_Loss] = [functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss]
# For each form of output: the link function from a target's value, and the losses known to fit it.
_FORMS: dict[str, tuple[Callable[[Tensor], Tensor], list[_Loss]]] = {
    "values": (Tensor.clone, ERROR_LOSSES),
    "logits": (torch.logit, [functional.binary_cross_entropy_with_logits]),
    "logarithms": (torch.log, [functional.poisson_nll_loss]),
    "log1p": (torch.log1p, []),
}


def confirms_form(first: FirstOutput, form: str) -> bool:
    """Whether the loss has its minimum where an output of this form equals the target."""
    output, facts, (link, known_losses) = first.output, first.hints.facts, _FORMS[form]
    in_domain = output.is_floating_point() and facts.low <= facts.high
    in_domain = in_domain and not link(torch.tensor([facts.low, facts.high])).isnan().any()
    if not in_domain or not outputs.is_elementwise(output, first.target):
        return False
    # Only a small step at a small y tells log(y) from log(1 + y).
    is_log = form in ("logarithms", "log1p")
    target = first.target.clone(memory_format=torch.contiguous_format)
    target.view(-1)[-1] = facts.low
    target.view(-1)[0] = min(facts.high, 1) if is_log else facts.high
    values = target.reshape(output.shape).to(first.full(0).dtype)
    step = max((facts.high - facts.low) / 1000, abs(facts.high) * 1e-5) or 1e-3
    steps = (values.abs() / 1000).clamp(min=1e-5) if is_log else step
    # A loss may fail outside the range that the model's last layer keeps to.
    is_bounded = form == "values" and graph.last_operation(output) not in graph.LINEAR_LAYERS
    low = 0 if is_bounded and facts.low >= 0 and (output >= 0).all() else -math.inf
    high = 1 if low == 0 and facts.high <= 1 and (output <= 1).all() else math.inf

    def rises(probe: Probe, sign: int) -> bool:
        moved = link(values + sign * steps)
        is_valid = moved.isfinite() & (moved > low) & (moved < high)
        result = probe(moved.where(is_valid, output.detach()), target)
        return result is not None and bool((sign * result[1] > 0)[is_valid].all())

    if any(rises(probe, 1) and rises(probe, -1) for probe in first.probes):
        return True
    if any(probe(output, first.target) for probe in first.probes):
        return False
    if first.expected_form == "probabilities":
        known_losses = [functional.binary_cross_entropy] if form == "values" and high == 1 else []
    pair = output.detach().to(values), first.target.reshape(output.shape).to(values)
    totals = (loss(*pair, reduction="sum") for loss in known_losses)
    return any(first.has_loss(total, output.numel()) for total in totals)


def confirm_classes(first: FirstOutput, task: ClassTask) -> Options | None:
    """The task's options with the label that the loss ignores, or None if the loss disagrees."""
    form, width = task.options.outputs, task.options.width or 1
    lacks_sigmoid = width == 1 and not (first.expected_form or first.observed_form(None))
    if lacks_sigmoid and not _is_plausible(first, form):
        return None
    uniform = {"probabilities": 1 / max(width, 2), "log_probabilities": -math.log(max(width, 2))}
    undecided = first.full(uniform.get(form or "", 0))
    probes = [probe for probe in first.probes if probe(undecided, first.target) is not None]
    for probe in probes:
        results = ((target, probe(undecided, target)) for target in _made_up_targets(first, task))
        gradients = ((target, None if result is None else result[1]) for target, result in results)
        if (untrained := _untrained_labels(task, gradients, None)) is not None:
            unclear = {
                label
                for label in untrained - {first.declared_ignore_index}
                if label < width and not _is_padding(label, first, task, probe, undecided)
            }
            if not task.is_strict and task.hints.follows(Rule.TASK_CHECKS):
                untrained -= unclear  # Where the run may not stop, the class is scored.
            return _with_ignored_label(task, untrained, unclear)
    return None if probes or (lacks_sigmoid and form == "logits") else _by_first_batch(first, task)


def _is_padding(
    label: int, first: FirstOutput, task: ClassTask, probe: Probe, output: Tensor
) -> bool:
    """Whether a label that gets no gradient is padding, and not a class with the weight 0."""
    if task.name == "classification":
        return False
    targets = _made_up_targets(first, task)
    target = next(made for made in targets if (task.logits(output, made)[1] == label).any())
    weights = _ClassWeights()
    with weights:
        result = probe(output, target)
    if result is None or label in weights.zero_weighted:
        return False
    # A loss that skips those positions is blind to a NaN there. Multiplying by 0 keeps the NaN.
    is_untrained = (result[1] == 0).all(task.class_axis(output), keepdim=True)
    result = probe(output.masked_fill(is_untrained, torch.nan), target)
    if result is not None and math.isfinite(result[0]):
        return True
    # A factor of 0 may be a mask or a weight. Padding lies only at the ends of a sequence.
    labels = task.logits(output, first.target)[1]
    is_real = (labels != label) & (labels >= 0)
    is_inside = is_real.cummax(-1)[0] & is_real.flip(-1).cummax(-1)[0].flip(-1)
    return task.name == "tokens" and not (is_inside & (labels == label)).any()


class _ClassWeights(TorchFunctionMode):
    """Notes the classes that get the `weight` 0 in a call to torch's cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.zero_weighted: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        takes_weights = func in (functional.cross_entropy, functional.nll_loss)
        if takes_weights and (weight := kwargs.get("weight")) is not None:
            self.zero_weighted.update((weight == 0).nonzero().flatten().tolist())
        return func(*args, **kwargs)


def _by_first_batch(first: FirstOutput, task: ClassTask) -> Options | None:
    """Confirms by the first batch's gradient, or else by the loss's being a cross-entropy."""
    width, declared = task.options.width or 1, first.declared_ignore_index
    scores, labels = task.logits(first.output.detach(), first.target)
    is_right = _predicted(scores, labels) == labels
    untrained = _untrained_labels(task, [(first.target, first.gradient)], is_right)
    if untrained is None and width > 1:
        kept = labels.masked_fill((labels >= width) | (labels == declared), -1)
        total = functional.cross_entropy(scores.float(), kept, ignore_index=-1, reduction="sum")
        untrained = set() if first.has_loss(total, int((kept >= 0).sum())) else None
    if untrained is None:
        return None
    untrained |= {label for label in task.hints.labels if 1 < width <= label}
    untrained |= {declared} if is_explicit(declared) else set()
    # A loss that masks by hand may skip a padding label that this batch lacks.
    is_reduced = graph.saved_argument(first.nodes.get("NllLoss"), "reduction")
    is_plain = is_reduced and graph.INDEXING.isdisjoint(first.nodes)
    may_mask = labels.ndim > 1 and width > 1 and not is_plain
    has_every_label = task.hints.labels <= {*first.target.unique().tolist()}
    if may_mask and not (untrained or is_explicit(task.ignore_index) or has_every_label):
        return None
    # One batch cannot tell an ignored label from a saturated, mined or merged class.
    return _with_ignored_label(task, untrained, untrained - {declared})


def _is_plausible(first: FirstOutput, form: str | None) -> bool:
    """Whether a single score per target can have this form, though no sigmoid was found."""
    if form == "probabilities":
        return first.hints.facts.high <= 1 and confirms_form(first, "values")
    is_linear = graph.last_operation(first.output) in graph.LINEAR_LAYERS
    return is_linear or bool((first.output < 0).any())


def _made_up_targets(first: FirstOutput, task: ClassTask) -> Iterator[Tensor]:
    """Shuffled batches of targets that hold the data's largest label, and then its commonest."""
    target, facts, width = first.target, task.hints.facts, task.options.width or 1
    axis, generator = task.options.class_axis or 1, torch.Generator().manual_seed(0)
    is_one_hot = width > 1 and outputs.is_elementwise(first.output, target)
    labels = [label for label, _ in facts.counts.most_common()]
    if is_one_hot or not labels:
        labels = list(range(max(width, 2)))
    elif not facts.complete and width > 1 and min(labels) <= 0:
        labels += sorted({*range(width)} - {*labels}, key=lambda label: min(label, width - label))
    shape = target.select(axis, 0).shape if is_one_hot else target.shape
    for chunk in torch.tensor([max(labels), *labels]).split(shape.numel())[:_MAX_PROBE_BATCHES]:
        made = chunk[torch.randperm(shape.numel(), generator=generator) % len(chunk)].view(shape)
        yield (functional.one_hot(made, width).movedim(-1, axis) if is_one_hot else made).to(target)


def _untrained_labels(
    task: ClassTask, gradients: Iterable[tuple[Tensor, Tensor | None]], is_right: Tensor | None
) -> set[int] | None:
    """The labels that get no gradient. None unless each other label's own score is raised most."""
    untrained: set[int] = set()
    trained: set[int] = set()
    for target, gradient in gradients:
        if gradient is None or not gradient.isfinite().all():
            return None
        descent, labels = task.with_options(outputs="logits").logits(-gradient, target)
        is_zero = descent == 0 if descent.ndim == labels.ndim else (descent == 0).all(1)
        agrees = (_predicted(descent, labels) == labels) & ~is_zero
        # An output that is right already may get no gradient or, with smoothing, the opposite one.
        is_suspect = ~agrees if is_right is None else ~agrees & ~is_right
        if task.stated.ignore_index is not None:
            is_suspect &= labels >= 0
        if (is_suspect & ~is_zero).any():
            return None
        untrained.update(labels[is_suspect & (labels >= 0)].unique().tolist())
        trained.update(labels[agrees].unique().tolist())
    may_be_padding = (task.options.width or 1) > 1 and not untrained & trained
    return untrained if trained and (not untrained or may_be_padding) else None


def _predicted(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores > 0).long() if scores.ndim == labels.ndim else scores.argmax(1)


def _with_ignored_label(task: ClassTask, untrained: set[int], unclear: set[int]) -> Options | None:
    """Ignores the one untrained label. If that is `unclear`, the user has to decide."""
    if is_explicit(task.ignore_index) or len(untrained) > 1:
        return task.options if untrained <= {task.ignore_index} else None
    may_have_void = task.name == "segmentation" and 1 < (task.options.width or 1) < WHITE
    unclear = unclear - {WHITE} if may_have_void else unclear
    if unclear and task.is_strict and task.stated.ignore_index is None:
        (label,) = unclear
        # A loss that has an `ignore_index` must agree with the task.
        key = "the key" if task.hints.ignore_index is None else "the loss's ignore_index"
        raise InputError(
            f"task.ignore_index: the loss seems not to train the label {label}. Set this key to "
            f"{DEFAULT_IGNORE_INDEX} to count that label in the scores, or {key} to {label} to "
            "leave it out"
        )
    # Masks that were not all read may yet have the usual label of void pixels.
    usual = WHITE if may_have_void and not task.hints.facts.complete else task.ignore_index
    return replace(task.options, ignore_index=next(iter(untrained), usual))
