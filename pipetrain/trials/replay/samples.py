"""The samples of a replayed batch: which they are, and what loss each has by itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.protocols import Outcome
from pipetrain.training import nested, randomness
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.modes import evaluating

_BAD_LOSS = "loss is not finite"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Sample:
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
    loss: float | None
    output: Any


def each_sample(batch: Batch) -> list[Batch]:
    return [
        Batch(_one(batch.input, at, batch), _one(batch.target, at, batch), 1)
        for at in range(batch.size)
    ]


def score_in_batch(run: Assembly, batch: Batch, row: np.void) -> list[Scored] | None:
    """From the step's own output. None unless these losses are seen to make up the step's loss."""
    losses = list(run.view.losses.values())
    if len(losses) != 1 or "loss_total" in (row.dtype.names or ()) or not np.isfinite(row["loss"]):
        return None
    (loss,), samples = losses, each_sample(batch)
    outputs = [_one(run.view.output, at, batch) for at in range(batch.size)]
    try:
        with torch.no_grad(), _precision(run):
            pairs = zip(outputs, samples, strict=True)
            values = [float(loss(output, each.target)) for output, each in pairs]
    except Exception:
        return None  # The step calls its loss in a way of its own.
    denominator = getattr(loss, "denominator", lambda target: 1)
    weights = [float(denominator(each.target)) for each in samples]
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    tolerance = 1e-4 if run.plan.run.precision == "fp32" else 1e-2
    if not math.isclose(total, row["loss"] * sum(weights), rel_tol=tolerance):
        return None
    return list(map(Scored, values, outputs))


def score_alone(run: Assembly, batch: Batch) -> list[Scored]:
    """Each through the step by itself, in evaluation mode, where no sample can spoil another."""
    with evaluating(run.view.models):
        return [_evaluate(run, sample) for sample in each_sample(batch)]


def _evaluate(run: Assembly, sample: Batch) -> Scored:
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

        with columns.collecting(add), _precision(run):
            losses, output = objective(sample)
        for name, loss in losses.items():
            add(name, loss)
        return output

    # Every sample meets the same noise, if the step draws any.
    with randomness.fenced(run.view.device, seed=run.view.seed):
        output = run.builder.built[run.plan.step](sample, update)
    return Scored(sum(terms), output)


def describe(run: Assembly, batch: Batch, row: np.void, scores: Sequence[Scored]) -> list[Sample]:
    """Worst first: values that are not finite, then the highest losses."""
    indices, names = _identities(run, row)
    data = run.view.data
    samples = [
        Sample(
            position=position,
            index=index,
            name=None if names is None else str(names[index]),
            loss=score.loss,
            target=_target(sample.target, data),
            prediction=_prediction(score.output, sample.target, data),
            largest_input=_largest(sample.input),
            problem=_problem(sample, score.loss),
        )
        for position, (index, sample, score) in enumerate(
            zip(indices, each_sample(batch), scores, strict=True)
        )
    ]
    return sorted(samples, key=_badness, reverse=True)


def _badness(sample: Sample) -> tuple[bool, float]:
    loss = sample.loss or 0.0
    has_bad_values = sample.problem not in (None, _BAD_LOSS)
    return has_bad_values, loss if math.isfinite(loss) else math.inf


def _identities(run: Assembly, row: np.void) -> tuple[Sequence[int], Sequence[str] | None]:
    feed: Any = run.feeds["train"]
    size, first = int(row["size"]), (int(row["batch"]) - 1) * run.plan.loader.batch_size
    if not hasattr(feed, "rows"):
        return range(first, first + size), None
    return feed.rows(int(row["epoch"]) - 1)[first : first + size].tolist(), feed.samples.names


def _one(value: Any, position: int, batch: Batch) -> Any:
    return nested.cut(value, slice(position, position + 1), batch.size)


def _precision(run: Assembly) -> torch.autocast:
    dtype = _DTYPES.get(run.plan.run.precision)
    return torch.autocast(run.view.device.type, dtype, enabled=dtype is not None)


def _target(target: Any, data: DataInfo) -> str | float | None:
    if not isinstance(target, Tensor) or target.numel() != 1:
        return None
    value = float(target)
    is_class = value.is_integer() and 0 <= value < data.num_classes
    return data.classes[int(value)] if is_class else _in_own_units(target, data)


def _prediction(output: Any, target: Any, data: DataInfo) -> str | float | None:
    if not isinstance(output, Tensor) or _target(target, data) is None or not _is_finite(output):
        return None
    classes = data.classes
    if output.numel() == 1:
        return classes[int(output > 0)] if len(classes) == 2 else _in_own_units(output, data)
    return classes[int(output.argmax())] if output.numel() == len(classes) else None


def _in_own_units(value: Tensor, data: DataInfo) -> float:
    return float(getattr(data.preprocess, "restore", lambda same: same)(value))


def _largest(value: Any) -> float | None:
    tensors = [each for each in nested.tensors_in(value) if each.is_floating_point()]
    largest = [float(each.abs().max()) for each in tensors if each.numel()]
    return float(np.max(largest)) if largest else None


def _problem(sample: Batch, loss: float | None) -> str | None:
    for part, value in (("input", sample.input), ("target", sample.target)):
        if not _is_finite(value):
            return f"{part} is not finite"
    return None if loss is None or math.isfinite(loss) else _BAD_LOSS


def _is_finite(value: Any) -> bool:
    return all(each.isfinite().all() for each in nested.tensors_in(value))
