"""Tests whether a loss that pipetrain does not know trains the output to mean what a task reads.

The loss is tried on made-up outputs, with the labels of all the targets. Where it cannot be
called, as under a step of the user's own, only the first batch's gradient and value can tell.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain.builtin.core.tasks import graph, outputs
from pipetrain.builtin.core.tasks.first_batch import FirstBatch, Probe
from pipetrain.builtin.core.tasks.options import WHITE, is_chosen
from pipetrain.builtin.core.tasks.with_classes import WithClasses

_MOST_TRIES = 16
_Loss = Callable[..., Tensor]
ERRORS: list[_Loss] = [functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss]
# For each form of output: how to make it from a target's value, and the losses known to fit it.
_FORMS: dict[str, tuple[Callable[[Tensor], Tensor], list[_Loss]]] = {
    "values": (Tensor.clone, ERRORS),
    "logits": (torch.logit, [functional.binary_cross_entropy_with_logits]),
    "logarithms": (torch.log, [functional.poisson_nll_loss]),
    "log1p": (torch.log1p, []),
}


def fits_form(first: FirstBatch, form: str) -> bool:
    """Whether the loss is least where an output of this form equals the target."""
    output, facts, (inverse, known) = first.output, first.hints.facts, _FORMS[form]
    is_real = output.is_floating_point() and facts.low <= facts.high
    is_real = is_real and not inverse(torch.tensor([facts.low, facts.high])).isnan().any()
    if not is_real or not outputs.is_elementwise(output, first.target):
        return False
    target = first.target.clone(memory_format=torch.contiguous_format)
    target.view(-1)[-1], target.view(-1)[0] = facts.low, facts.high
    values = target.reshape(output.shape).to(first.filled(0).dtype)
    step = max((facts.high - facts.low) / 1000, abs(facts.high) * 1e-5) or 1e-3
    # Only a small step at a small y tells log(y) from log(1 + y).
    steps = (values.abs() / 1000).clamp(min=1e-5) if form in ("logarithms", "log1p") else step
    # A loss may fail outside the range that the model keeps to.
    is_bounded = form == "values" and graph.ending(output) not in graph.LINEAR_LAYERS
    low = 0 if is_bounded and facts.low >= 0 and (output >= 0).all() else -math.inf
    high = 1 if low == 0 and facts.high <= 1 and (output <= 1).all() else math.inf

    def rises(probe: Probe, side: int) -> bool:
        moved = inverse(values + side * steps)
        is_valid = moved.isfinite() & (moved > low) & (moved < high)
        found = probe(moved.where(is_valid, output.detach()), target)
        return found is not None and bool((side * found[1] > 0)[is_valid].all())

    if any(rises(probe, 1) and rises(probe, -1) for probe in first.probes):
        return True
    if first.form_taken == "probabilities":
        known = [functional.binary_cross_entropy] if form == "values" and high == 1 else []
    pair = output.detach().to(values), first.target.reshape(output.shape).to(values)
    totals = (loss(*pair, reduction="sum") for loss in known)
    is_callable = any(probe(output, first.target) for probe in first.probes)
    return not is_callable and any(first.reproduces(it, output.numel()) for it in totals)


def classes(first: FirstBatch, task: WithClasses) -> WithClasses | None:
    """The task, with any label that the loss leaves out. None if its reading is not confirmed."""
    form, width = task.options.outputs, task.options.width or 1
    is_unseen = width == 1 and not (first.form_taken or first.form_given(None))
    if is_unseen and not _may_be(first, form):
        return None
    even_odds = {"probabilities": 1 / max(width, 2), "log_probabilities": -math.log(max(width, 2))}
    undecided = first.filled(even_odds.get(form or "", 0))
    probes = [probe for probe in first.probes if probe(undecided, first.target) is not None]
    for probe in probes:
        tried = ((target, probe(undecided, target)) for target in _made_up_targets(first, task))
        pairs = ((target, None if found is None else found[1]) for target, found in tried)
        if (idle := _idle_labels(task, pairs, None)) is not None:
            return _ignoring(task, idle)
    return None if probes or (is_unseen and form == "logits") else _by_first_batch(first, task)


def _may_be(first: FirstBatch, form: str | None) -> bool:
    """Of one score for each target, where neither the model nor the loss shows a sigmoid."""
    if form == "probabilities":
        return first.hints.facts.high <= 1 and fits_form(first, "values")
    return graph.ending(first.output) in graph.LINEAR_LAYERS or bool((first.output < 0).any())


def _by_first_batch(first: FirstBatch, task: WithClasses) -> WithClasses | None:
    path, width = graph.after(first.output, first.step.losses.values()), task.options.width or 1
    label = graph.saved(path.get("NllLoss"), "ignore_index")
    scores, labels = task.logits(first.output.detach(), first.target)
    idle = _idle_labels(task, [(first.target, first.gradient)], _highest(scores, labels) == labels)
    kept = labels.masked_fill((labels >= width) | (labels == label), -1)
    if idle is None and width > 1:
        total = functional.cross_entropy(scores.float(), kept, ignore_index=-1, reduction="sum")
        idle = set() if first.reproduces(total, int((kept >= 0).sum())) else None
    if idle is None:
        return None
    # A loss that does not fail on a label without an output must be leaving it out.
    every = task.hints.labels
    idle = {*idle, *(at for at in every if 1 < width <= at), *[label] * is_chosen(label)}
    # One that masks by hand may do so with padding that this batch lacks.
    is_plain = graph.saved(path.get("NllLoss"), "reduction") and not graph.PICK_VALUES & path.keys()
    is_sure = is_plain or idle or is_chosen(task.ignore_index) or labels.ndim == 1 or width == 1
    return _ignoring(task, idle) if is_sure or every <= {*first.target.unique().tolist()} else None


def _made_up_targets(first: FirstBatch, task: WithClasses) -> Iterator[Tensor]:
    """Like the first batch's, with the data's largest label and then its commonest, shuffled."""
    target, facts, width = first.target, task.hints.facts, task.options.width or 1
    axis, order = task.options.class_axis or 1, torch.Generator().manual_seed(0)
    has_rows = width > 1 and outputs.is_elementwise(first.output, target)
    labels = [label for label, _ in facts.counts.most_common()]
    if has_rows or not labels:
        labels = list(range(max(width, 2)))
    elif not facts.complete and width > 1 and min(labels) <= 0:
        labels += sorted({*range(width)} - {*labels}, key=lambda at: min(at, width - at))
    shape = target.select(axis, 0).shape if has_rows else target.shape
    for some in torch.tensor([max(labels), *labels]).split(shape.numel())[:_MOST_TRIES]:
        made = some[torch.randperm(shape.numel(), generator=order) % len(some)].view(shape)
        yield (functional.one_hot(made, width).movedim(-1, axis) if has_rows else made).to(target)


def _idle_labels(
    task: WithClasses, pairs: Iterable[tuple[Tensor, Tensor | None]], is_right: Tensor | None
) -> set[int] | None:
    """The labels that get no gradient. None unless all others have their own class raised most."""
    idle: set[int] = set()
    trained: set[int] = set()
    for target, gradient in pairs:
        if gradient is None or not gradient.isfinite().all():
            return None
        pushes, labels = task.but(outputs="logits").logits(-gradient, target)
        is_idle = pushes == 0 if pushes.ndim == labels.ndim else (pushes == 0).all(1)
        agrees = (_highest(pushes, labels) == labels) & ~is_idle
        # A real answer that is right already may get no push or, with smoothing, the opposite one.
        is_open = ~agrees if is_right is None else ~agrees & ~is_right
        if task.stated.ignore_index is not None:
            is_open &= labels >= 0
        if (is_open & ~is_idle).any():
            return None
        idle.update(labels[is_open & (labels >= 0)].unique().tolist())
        trained.update(labels[agrees].unique().tolist())
    may_be_padding = (task.options.width or 1) > 1 and not idle & trained
    return idle if trained and (not idle or may_be_padding) else None


def _highest(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores > 0).long() if scores.ndim == labels.ndim else scores.argmax(1)


def _ignoring(task: WithClasses, idle: set[int]) -> WithClasses | None:
    if is_chosen(task.ignore_index) or len(idle) > 1:
        return task if idle <= {task.ignore_index} else None
    # Masks that were not all read may yet have the usual label of void pixels.
    may_be_void = task.name == "segmentation" and 1 < (task.options.width or 1) < WHITE
    usual = WHITE if may_be_void and not task.hints.facts.complete else task.ignore_index
    return task.but(ignore_index=next(iter(idle), usual))
