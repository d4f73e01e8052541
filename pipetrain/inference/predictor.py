"""Gives a trained model's answers for a batch of new samples, prepared as in training."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.api.data import Batch, NewSamples
from pipetrain.api.errors import InputError
from pipetrain.api.task import Task
from pipetrain.build.error_context import explain_devices
from pipetrain.build.float_types import input_floats, needs_autocast
from pipetrain.data.loading.loader import ToDevice
from pipetrain.inference.extra_outputs import ExtraOutputs, NamedValues, as_columns
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.toolkit import caller
from pipetrain.torch_utils import nested
from pipetrain.torch_utils.float32_losses import autocast_for
from pipetrain.torch_utils.index_checks import checking_indices

NOT_FINITE = "the model's output is not finite"


class Answers(NamedTuple):
    """The model's output for one batch, and the task that says what the output means."""

    names: Sequence[str]
    output: Any
    task: Task
    problems: Sequence[str | None]
    """For each sample, None or the reason why its part of the output means nothing."""
    extras: Sequence[NamedValues]
    """For each sample, the parts of the output that the task does not use."""
    sizes: Sequence[tuple[int, int]] | None
    """Each sample's original (height, width), if its prediction is to be scaled to that size."""

    def columns(self) -> Iterator[Mapping[str, Sequence[Any]]]:
        """Each sample's answer as the columns of a table, which may have any number of rows."""
        if (answers := self._at_full_size()) is None:
            rows = self.task.predictions(self.output, len(self.names))
            answers = ({column: (value,) for column, value in row.items()} for row in rows)
        for answer in answers:
            if not isinstance(answer, Mapping):
                raise InputError("an array of answers does not fit a table; give --out FOLDER")
            yield answer

    def arrays(self) -> Iterator[Tensor | None]:
        """Each sample's answer as an array, or None if the task gives only columns."""
        answers: Iterable[Any] | None = self._at_full_size()
        if answers is None:
            answers = self.task.prediction_arrays(self.output, len(self.names))
        for answer in [None] * len(self.names) if answers is None else answers:
            yield answer if isinstance(answer, Tensor) else None

    def _at_full_size(self) -> Iterable[Tensor | Mapping[str, Sequence[Any]]] | None:
        return self.task.full_size_predictions(self.output, self.sizes) if self.sizes else None


class Predictor:
    """A run's preprocessor, model and task, ready to be called with batches of new samples."""

    def __init__(self, trained: TrainedRun, model_name: str | None) -> None:
        self._trained, self._model_name = trained, model_name
        self._model = trained.build_model(model_name)
        self._builder = builder = trained.builder
        self._data = builder.view.data
        self._move_and_preprocess = ToDevice(
            builder.device, self._data.preprocess, input_floats=input_floats(builder)
        )
        if model_name not in (None, list(builder.models)[-1]):
            builder.task.settled = False  # The checkpoint's task is about the last model's output.
        # The run's precision gives the scores on record. Another kind of device rounds differently
        # anyway, and may be slow in 16 bits.
        is_same_kind = trained.attributes.get("device", "").startswith(builder.device.type)
        uses_autocast = is_same_kind or needs_autocast(builder)
        self._precision = builder.plan.run.precision if uses_autocast else "fp32"
        self._extra_outputs = ExtraOutputs()

    def __call__(self, samples: NewSamples, source: Path) -> Answers:
        """`source` is where the samples are from, for error messages."""
        count, current_task = len(samples.names), self._builder.task
        forward = partial(self._forward, source=source)
        with torch.no_grad(), advice_on_devices():
            batch = self._move_and_preprocess(Batch(samples.input, None, count))
        # A task that is not settled reads autograd's graph to find the model's last activation.
        output = forward(batch.input, with_graph=not current_task.settled)
        if not current_task.settled:
            current_task.settle(batch, output, {})
            for note in current_task.task.assumed:
                self._builder.log.say(note)
        output = nested.detached(output)
        task = self._task_for(output)
        problems = _problems(samples, output)
        extras = self._extra_outputs.by_sample(task, forward, batch, output)
        sizes = samples.sizes
        if sizes is None and (default_sizes := self._data.preprocess_methods.default_sizes):
            sizes = default_sizes(samples.input)
        return Answers(samples.names, output, task, problems, extras, sizes)

    def _forward(self, inputs: Any, source: Path, with_graph: bool = False) -> Any:
        with (
            torch.set_grad_enabled(with_graph),
            self._builder.switches.applied(),
            autocast_for(self._precision, self._builder.device),
            advice_on_devices(),
        ):
            output = self._call_model(inputs, source)
        # In 16 bits, an answer in the target's units would keep only three digits.
        return nested.widened(output)

    def _call_model(self, inputs: Any, source: Path) -> Any:
        """Blames the input for an error if its shape or its indices differ from training's."""
        module, trained_shape = self._model, self._data.input_shape
        holds_indices = isinstance(inputs, Tensor) and not inputs.is_floating_point()
        try:
            with checking_indices(inputs.device, [module]) if holds_indices else nullcontext():
                return caller(module)(inputs)
        except (RuntimeError, ValueError) as error:
            # The shape is not checked beforehand, since many models take inputs of any size.
            if isinstance(inputs, Tensor) and inputs.shape[1:] != trained_shape:
                raise InputError(
                    f"{source} holds samples of shape {list(inputs.shape[1:])}, but the model was "
                    f"trained on {list(trained_shape or ())}"
                ) from error
            raise
        except IndexError as error:
            if holds_indices:
                raise InputError(
                    f"{source} holds numbers from {inputs.min()} to {inputs.max()}, and the model "
                    f"does not know them all: {error}"
                ) from error
            raise

    def _task_for(self, output: Any) -> Task:
        """The run's task, unless that would rescale an output that is not the target."""
        task = self._builder.task.task
        if task.to_target_units() is None:
            return task
        hook = self._trained.units_hook(self._model_name)
        return task if hook and hook.fits(task.main_output(output)) else _RawOutput(task)


@contextmanager
def advice_on_devices() -> Iterator[None]:
    """Adds training's advice to an error about tensors on different devices."""
    try:
        yield
    except RuntimeError as error:
        explain_devices(error)
        raise


class _RawOutput(Task):
    """Gives the output as it is, for a model such as an encoder, whose output is no target."""

    name = "none"

    def __init__(self, task: Task) -> None:
        self._task = task

    def main_output(self, output: Any) -> Any:
        return self._task.main_output(output)

    def prediction_arrays(self, output: Any, size: int) -> Tensor:
        main: Tensor = self.main_output(output)
        return main if len(main) == size else main[None]

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        rows = self.main_output(output).reshape(size, -1)
        return [as_columns({"prediction": row}) for row in rows]


def _problems(samples: NewSamples, output: Any) -> list[str | None]:
    """For each sample, why it could not be read, or else that its output is not finite, or None.

    Minus infinity beside finite values is allowed: it is the logit of a class that is ruled out.
    """
    count = len(samples.names)
    not_finite = torch.zeros(count, dtype=torch.bool)
    for tensor in nested.tensors_in(output):
        if tensor.is_floating_point() and tensor.numel() and tensor.numel() % count == 0:
            not_finite |= ~(tensor.reshape(count, -1).amax(1).abs() < math.inf).cpu()
    read_problems = [None] * count if samples.problems is None else samples.problems
    return [
        problem or (NOT_FINITE if is_bad else None)
        for problem, is_bad in zip(read_problems, not_finite.tolist(), strict=True)
    ]
