"""The samples of a replayed batch: which they are, and what loss each has by itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.protocols import Outcome
from pipetrain.api.task import Task
from pipetrain.build.layouts import measure_layouts
from pipetrain.torch_utils import nested, rng
from pipetrain.torch_utils.float32_losses import widened
from pipetrain.torch_utils.modes import evaluating
from pipetrain.training.state import RunState
from pipetrain.training.step.losses import denominator_of

_BAD_LOSS = "loss is not finite"


@dataclass(frozen=True)
class Sample:
    """One line of the listing."""

    position: int
    """In the batch, from 0."""
    index: int
    """In the dataset, or in the stream, from 0."""
    name: str | None
    loss: float | None
    target: str | float | None
    prediction: str | float | None
    largest_input: float | None
    problem: str | None


@dataclass(frozen=True)
class Scored:
    """One sample's own loss and output."""

    loss: float | None
    output: Any


def each_sample(state: RunState, batch: Batch) -> tuple[list[Batch], int]:
    """The batch's samples, and the axis that they lie along."""
    _, layout = measure_layouts(state.data, state.view.task)
    return [layout.cut(batch, at, at + 1) for at in range(batch.size)], layout.axis


def score_in_batch(state: RunState, batch: Batch, row: np.void) -> list[Scored] | None:
    """From the step's own output. None unless these losses are seen to make up the step's loss."""
    losses = list(state.view.losses.values())
    if len(losses) != 1 or "loss_total" in (row.dtype.names or ()) or not np.isfinite(row["loss"]):
        return None
    (loss,), (samples, axis) = losses, each_sample(state, batch)
    rows = (slice(at, at + 1) for at in range(batch.size))
    whole = nested.map_tensors(widened, state.parts.output)
    outputs = [nested.cut(whole, each, batch.size, axis) for each in rows]
    try:
        with torch.no_grad(), state.updater.autocast:
            own = state.view.task.sample_losses(loss, whole, batch.target)
            pairs = zip(outputs, samples, strict=True)
            values = (
                [float(loss(output, each.target)) for output, each in pairs]
                if own is None
                else own.tolist()
            )
    except Exception:
        return None  # The step calls its loss in a way of its own.
    denominator = denominator_of(loss) or (lambda target: 1)
    weights = [float(denominator(each.target)) for each in samples]
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    tolerance = 1e-4 if state.plan.run.precision == "fp32" else 1e-2
    if not math.isclose(total, row["loss"] * sum(weights), rel_tol=tolerance):
        return None
    return list(map(Scored, values, outputs))


def score_alone(state: RunState, batch: Batch) -> list[Scored]:
    """Each through the step by itself, in evaluation mode, where no sample can spoil another."""
    with evaluating(state.models):
        return [_evaluate(state, sample) for sample in each_sample(state, batch)[0]]


def _evaluate(state: RunState, sample: Batch) -> Scored:
    terms: list[float] = []

    def update(
        objective: Callable[[Batch], Outcome],
        *,
        optimizers: Sequence[str] | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> Any:
        def add(name: str, value: Tensor | float, kind: columns.Kind = "loss") -> None:
            if kind == "loss":
                terms.append(float(value) * (weights or {}).get(name, 1.0))

        with columns.collecting(add), state.updater.autocast:
            losses, output = objective(sample)
        for name, loss in losses.items():
            add(name, loss)
        return output

    # As the first batch of a pass, it might have the step begin an epoch.
    vars(update).update(split="train", index=1, training=False)
    # Every sample meets the same noise, if the step draws any.
    with rng.fork_rng(state.device, seed=state.view.seed):
        output = state.updater.step(sample, update)  # type: ignore[arg-type]
    return Scored(sum(terms) if terms else None, output)


def describe(state: RunState, batch: Batch, row: np.void, scores: Sequence[Scored]) -> list[Sample]:
    """Worst first: values that are not finite, then the highest losses."""
    indices, names = _identities(state, row)
    task = state.view.task
    samples = [
        Sample(
            position=position,
            index=index,
            name=None if names is None else str(names[index]),
            loss=score.loss,
            target=_target(sample.target, task),
            prediction=_prediction(score.output, sample.target, task),
            largest_input=_largest(sample.input),
            problem=_problem(sample, score.loss),
        )
        for position, (index, sample, score) in enumerate(
            zip(indices, each_sample(state, batch)[0], scores, strict=True)
        )
    ]
    return sorted(samples, key=_sort_key, reverse=True)


def _sort_key(sample: Sample) -> tuple[bool, float]:
    loss = sample.loss or 0.0
    has_bad_values = sample.problem not in (None, _BAD_LOSS)
    return has_bad_values, loss if math.isfinite(loss) else math.inf


def _identities(state: RunState, row: np.void) -> tuple[Sequence[int], Sequence[str] | None]:
    loader = state.loaders["train"]
    size, first = int(row["size"]), (int(row["batch"]) - 1) * state.plan.loader.batch_size
    if (indexed := loader.by_index) is None:
        return loader.rows_of(int(row["batch"]) - 1) or range(first, first + size), None
    return indexed.rows(int(row["epoch"]) - 1)[first : first + size].tolist(), indexed.samples.names


def _target(target: Any, task: Task) -> Any:
    names = task.name_targets(target, 1)
    return None if names is None else names[0]


def _prediction(output: Any, target: Any, task: Task) -> str | float | None:
    if type(task).predictions is Task.predictions:
        return None
    if output is None or task.name_targets(target, 1) is None or not _is_finite(output):
        return None
    answer = task.predictions(output, 1)[0].get("prediction")
    return answer if isinstance(answer, str | None) else float(answer)


def _largest(value: Any) -> float | None:
    tensors = [
        nested.stored_values(it) for it in nested.tensors_in(value) if it.is_floating_point()
    ]
    largest = [float(each.abs().max()) for each in tensors if each.numel()]
    return float(np.max(largest)) if largest else None


def _problem(sample: Batch, loss: float | None) -> str | None:
    for part, value in (("input", sample.input), ("target", sample.target)):
        if not _is_finite(value):
            return f"{part} is not finite"
    return None if loss is None or math.isfinite(loss) else _BAD_LOSS


def _is_finite(value: Any) -> bool:
    return all(nested.stored_values(each).isfinite().all() for each in nested.tensors_in(value))
