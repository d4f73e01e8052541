"""A trained model's answers for new samples, prepared as the training samples were."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.api.task import Task
from pipetrain.build.float_types import input_floats
from pipetrain.data.loading.loader import ToDevice
from pipetrain.inference.heads import Heads, OtherHeads, as_columns
from pipetrain.inference.inputs import call_model, read_inputs
from pipetrain.inference.models import TrainedRun
from pipetrain.inference.target_units import to_target_units
from pipetrain.torch_utils import nested
from pipetrain.torch_utils.float32_losses import AUTOCAST_TYPES, widened

_NOT_FINITE = "the model's output is not finite"


class Answers(NamedTuple):
    """What the model made of some samples. One with a problem has no answer that means anything."""

    names: Sequence[str]
    output: Any
    problems: Sequence[str | None]
    task: Task
    sizes: Sequence[tuple[int, int]] | None
    """The height and width of each, if they are photos of which the model sees the whole."""
    heads: Sequence[Heads]
    """Each one's part of the output that the task leaves out."""

    def at_full_size(self) -> Iterable[Any] | None:
        return self.task.full_size_predictions(self.output, self.sizes) if self.sizes else None


class Predictions:
    """A row for each answer: the sample's `name` and the task's columns.

    For a sample without an answer those are empty, and there is a `problem`.
    """

    def __init__(self, trained: TrainedRun, source: Path, model: str | None) -> None:
        self._answers = answers(trained, source, model)
        self.samples = 0
        self.columns: list[str] = []
        """Known once the rows have been read, even if there were none."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for some in self._answers:
            self.samples += len(some.names)
            samples = zip(some.names, _tables(some), some.heads, some.problems, strict=True)
            for name, table, heads, problem in samples:
                count = len(next(iter(table.values()), ()))
                table = {**table, **{k: [v] * count for k, v in as_columns(heads, table).items()}}
                self.columns = self.columns or ["name", *table]
                rows = [
                    dict(zip(table, it, strict=True)) for it in zip(*table.values(), strict=True)
                ]
                if problem is None and any(map(_starts_badly, rows)):
                    problem = _NOT_FINITE
                for row in [dict.fromkeys(table) | {"problem": problem}] if problem else rows:
                    yield {"name": name, **row}


def _tables(some: Answers) -> Iterator[Mapping[str, Sequence[Any]]]:
    """For each sample, the columns of its rows."""
    for table in (whole := some.at_full_size()) or ():
        if not isinstance(table, Mapping):
            raise InputError("a mask of a photo does not fit a table; give --out FOLDER")
        yield table
    if whole is None:
        for row in some.task.predictions(some.output, len(some.names)):
            yield {name: (value,) for name, value in row.items()}


def _starts_badly(row: Mapping[str, Any]) -> bool:
    first = next(iter(row.values()), None)
    return isinstance(first, Real) and not math.isfinite(first)


def answers(trained: TrainedRun, source: Path, model: str | None) -> Iterator[Answers]:
    if not source.exists():
        raise InputError(f"{source} does not exist")
    module, builder = trained.module(model), trained.builder
    info, current = builder.view.data, builder.task
    to_device = ToDevice(builder.device, info.preprocess, input_floats=input_floats(builder))
    if model is not None and len(builder.models) > 1 and model != list(builder.models)[-1]:
        current.settled = False  # What the run found is about its last model's output.

    # As the run was scored. Another kind of device rounds otherwise, and may be slow in 16 bits.
    is_same_kind = trained.attributes.get("device", "").startswith(builder.device.type)
    dtype = AUTOCAST_TYPES.get(builder.plan.run.precision) if is_same_kind else None

    def forward(inputs: Any, with_graph: bool = False) -> Any:
        autocast = torch.autocast(builder.device.type, dtype) if dtype else nullcontext()
        with torch.set_grad_enabled(with_graph), builder.switches.applied(), autocast:
            output = call_model(module, inputs, info, source)
        return nested.map_tensors(widened, output) if dtype else output

    other_heads = OtherHeads(forward)
    for names, stored, input_problems, sizes in read_inputs(source, trained):
        with torch.no_grad():
            batch = to_device(Batch(stored, None, len(names)))
        # Where the checkpoint has no task, autograd's graph tells what the model ends in.
        output = forward(batch.input, with_graph=not current.settled)
        if not current.settled:
            current.settle(batch, output, {})
            for note in current.task.assumed:
                builder.log.say(note)
        output = nested.detached(output)
        problems = [
            problem or (_NOT_FINITE if is_bad else None)
            for problem, is_bad in zip(
                [None] * len(names) if input_problems is None else input_problems,
                _not_finite(output, len(names)),
                strict=True,
            )
        ]
        if sizes is None and (default_sizes := info.preprocess_methods.default_sizes):
            sizes = default_sizes(stored)
        task = current.task
        if task.to_target_units() is not None:
            hook = to_target_units(builder, model)
            task = task if hook and hook.fits(task.main_output(output)) else _Features(task)
        heads = other_heads(task, batch.input, output, len(names))
        yield Answers(names, output, problems, task, sizes, heads)


class _Features(Task):
    """For one of several models whose output is not the target, and so is not in its units."""

    name = "none"

    def __init__(self, task: Task) -> None:
        self._task = task

    def main_output(self, output: Any) -> Any:
        return self._task.main_output(output)

    def prediction_arrays(self, output: Any, size: int) -> torch.Tensor:
        main: torch.Tensor = self.main_output(output)
        return main if len(main) == size else main[None]

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        rows = self.main_output(output).reshape(size, -1)
        return [as_columns({"prediction": row}, {}) for row in rows]


def _not_finite(output: Any, size: int) -> list[bool]:
    """Minus infinity is the logit of a class that is ruled out, and so is allowed."""
    bad = torch.zeros(size, dtype=torch.bool)
    for tensor in nested.tensors_in(output):
        if tensor.is_floating_point() and tensor.numel() and tensor.numel() % size == 0:
            bad |= ~(tensor.reshape(size, -1).amax(1).abs() < math.inf).cpu()
    return bad.tolist()
