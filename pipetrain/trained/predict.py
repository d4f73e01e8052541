"""A trained model's answers for new samples, prepared as the training samples were."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.errors import InputError
from pipetrain.builtin.core.supervised import caller
from pipetrain.pipeline.load import dump
from pipetrain.trained.models import Trained
from pipetrain.training.building.blame import shapes
from pipetrain.training.data.feed import Finisher
from pipetrain.training.resuming.changes import changes_between

_MOST_CLASS_COLUMNS = 100
_MOST_OUTPUT_COLUMNS = 10_000


def predict(trained: Trained, source: Path, model: str | None) -> Iterator[dict[str, Any]]:
    """A row for each sample: its `name`, the `prediction` and, for classes, their probabilities."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    module = trained.module(model)
    run, info = trained.run, trained.run.view.data
    finish = Finisher(run.facts.device, info.preprocess)
    for names, stored in _read(source, trained):
        with torch.no_grad():
            inputs = finish(Batch(stored, None, len(names))).input
            output = _call(module, inputs, info, source)
        if not isinstance(output, Tensor) or output[0].numel() > _MOST_OUTPUT_COLUMNS:
            raise InputError(
                f"the model's output ({shapes(output)}) does not fit a table; call "
                "pipetrain.load_model from Python instead"
            )
        if info.task == "classification" and info.target_shape == ():
            answers = _classes(output, info.classes)
        else:
            answers = _numbers(getattr(info.preprocess, "restore", lambda same: same)(output))
        for name, answer in zip(names, answers, strict=True):
            yield {"name": name, **answer}


def _call(module: nn.Module, inputs: Any, info: DataInfo, source: Path) -> Any:
    try:
        return caller(module)(inputs)
    except (RuntimeError, ValueError) as error:
        # Another shape is no mistake in itself: many models take any length or image size.
        if isinstance(inputs, Tensor) and inputs.shape[1:] != info.input_shape:
            raise InputError(
                f"{source} holds samples of shape {list(inputs.shape[1:])}, but the model was "
                f"trained on {list(info.input_shape or ())}"
            ) from error
        raise


def _read(source: Path, trained: Trained) -> Iterator[tuple[Sequence[str], Any]]:
    info, size = trained.run.view.data, trained.run.plan.loader.batch_size
    if source.suffix.lower() != ".npy":
        if info.preprocess is None or not hasattr(info.preprocess, "read"):
            raise InputError(
                f"{source}: this run's data does not say how to read new files; give a .npy array "
                "with one sample a row"
            )
        yield from info.preprocess.read(source, **_reading_options(trained, info.preprocess.read))
        return
    try:
        array = np.load(source, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{source} cannot be read as an array of numbers: {error}") from None
    for start in range(0, len(array), size):
        part = torch.from_numpy(np.array(array[start : start + size]))
        yield [str(row) for row in range(start, start + len(part))], part


def _reading_options(trained: Trained, read: Callable[..., Any]) -> dict[str, Any]:
    """What `--set` has changed in `[data]`. Paths only say where the training data is."""
    plan, options = trained.run.plan, {}
    for change in changes_between(trained.attributes["pipeline"], dump(plan.resolved)):
        value = plan.data.options.get(change.option)
        if change.key.startswith("data.") and not isinstance(value, Path):
            if change.option not in inspect.signature(read).parameters:
                raise InputError(f"{plan.locate(change.key)}: predict cannot make use of it")
            options[change.option] = value
    return options


def _classes(scores: Tensor, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    scores = scores.reshape(len(scores), -1).float()
    if scores.shape[1] == 1:  # One logit, that of the second class.
        scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
    names = [*names, *map(str, range(len(names), scores.shape[1]))]
    for probabilities in scores.softmax(1).cpu().numpy():
        best = int(probabilities.argmax())
        row = {"prediction": names[best], "confidence": probabilities[best]}
        if len(names) <= _MOST_CLASS_COLUMNS:
            row |= {f"p_{name}": p for name, p in zip(names, probabilities, strict=False)}
        yield row


def _numbers(output: Tensor) -> Iterator[dict[str, Any]]:
    for values in output.reshape(len(output), -1).cpu().numpy():
        if len(values) == 1:
            yield {"prediction": values[0]}
        else:
            yield {f"prediction_{number}": value for number, value in enumerate(values)}
