"""The samples of a replayed batch: which they are, and each one's own loss."""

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
class SampleScore:
    """One sample's own loss and output."""

    loss: float | None
    output: Any


def split_into_samples(state: RunState, batch: Batch) -> tuple[list[Batch], int]:
    """A batch of one for each sample, and the axis that the samples lie along."""
    _, layout = measure_layouts(state.data, state.view.task)
    return [layout.cut(batch, row, row + 1) for row in range(batch.size)], layout.axis


def score_in_batch(state: RunState, batch: Batch, row: np.void) -> list[SampleScore] | None:
    """Scores the step's own output. None unless the samples' losses add up to the step's."""
    losses = list(state.view.losses.values())
    if len(losses) != 1 or "loss_total" in (row.dtype.names or ()) or not np.isfinite(row["loss"]):
        return None
    (loss,), (samples, axis) = losses, split_into_samples(state, batch)
    slices = (slice(index, index + 1) for index in range(batch.size))
    batch_output = nested.widened(state.parts.output)
    outputs = [nested.cut(batch_output, rows, batch.size, axis) for rows in slices]
    try:
        with torch.no_grad(), state.updater.autocast:
            from_task = state.view.task.sample_losses(loss, batch_output, batch.target)
            pairs = zip(outputs, samples, strict=True)
            values = (
                [float(loss(output, sample.target)) for output, sample in pairs]
                if from_task is None
                else from_task.tolist()
            )
    except Exception:
        return None  # The step calls its loss in a way of its own.
    denominator = denominator_of(loss) or (lambda target: 1)
    weights = [float(denominator(sample.target)) for sample in samples]
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    tolerance = 1e-4 if state.plan.run.precision == "fp32" else 1e-2
    if not math.isclose(total, row["loss"] * sum(weights), rel_tol=tolerance):
        return None
    return list(map(SampleScore, values, outputs))


def score_alone(state: RunState, batch: Batch) -> list[SampleScore]:
    """Runs the step on each sample alone and in evaluation mode, so no sample affects another."""
    with evaluating(state.models):
        return [_evaluate(state, sample) for sample in split_into_samples(state, batch)[0]]


def _evaluate(state: RunState, sample: Batch) -> SampleScore:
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

    # With index 0, the step might begin a new epoch.
    vars(update).update(split="train", index=1, training=False)
    # Every sample gets the same noise, if the step draws any.
    with rng.fork_rng(state.device, seed=state.view.seed):
        output = state.updater.step(sample, update)  # type: ignore[arg-type]
    return SampleScore(sum(terms) if terms else None, output)


def describe(
    state: RunState, batch: Batch, row: np.void, scores: Sequence[SampleScore]
) -> list[Sample]:
    """Worst first: values that are not finite, then the highest losses."""
    indices, names = _indices_and_names(state, row)
    task = state.view.task
    samples = [
        Sample(
            position=position,
            index=index,
            name=None if names is None else str(names[index]),
            loss=score.loss,
            target=(task.name_targets(sample.target, 1) or [None])[0],
            prediction=_prediction(score.output, sample.target, task),
            largest_input=_largest(sample.input),
            problem=_problem(sample, score.loss),
        )
        for position, (index, sample, score) in enumerate(
            zip(indices, split_into_samples(state, batch)[0], scores, strict=True)
        )
    ]
    return sorted(samples, key=_sort_key, reverse=True)


def _sort_key(sample: Sample) -> tuple[bool, float]:
    loss = sample.loss or 0.0
    has_bad_values = sample.problem not in (None, _BAD_LOSS)
    return has_bad_values, loss if math.isfinite(loss) else math.inf


def _indices_and_names(state: RunState, row: np.void) -> tuple[Sequence[int], Sequence[str] | None]:
    loader = state.loaders["train"]
    size, first = int(row["size"]), (int(row["batch"]) - 1) * state.plan.loader.batch_size
    if (indexed := loader.by_index) is None:
        return loader.rows_of(int(row["batch"]) - 1) or range(first, first + size), None
    return indexed.rows(int(row["epoch"]) - 1)[first : first + size].tolist(), indexed.samples.names


def _prediction(output: Any, target: Any, task: Task) -> str | float | None:
    if type(task).predictions is Task.predictions:
        return None
    if output is None or task.name_targets(target, 1) is None or not _is_finite(output):
        return None
    answer = task.predictions(output, 1)[0].get("prediction")
    return answer if isinstance(answer, str | None) else float(answer)


def _largest(value: Any) -> float | None:
    tensors = [
        nested.stored_values(part) for part in nested.tensors_in(value) if part.is_floating_point()
    ]
    largest = [float(tensor.abs().max()) for tensor in tensors if tensor.numel()]
    return float(np.max(largest)) if largest else None


def _problem(sample: Batch, loss: float | None) -> str | None:
    for part, value in (("input", sample.input), ("target", sample.target)):
        if not _is_finite(value):
            return f"{part} is not finite"
    return None if loss is None or math.isfinite(loss) else _BAD_LOSS


def _is_finite(value: Any) -> bool:
    return all(nested.stored_values(part).isfinite().all() for part in nested.tensors_in(value))
