"""The three kinds of grid, and the series of files that each keeps."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from pipetrain import (
    Batch,
    InputError,
    ModelMethods,
    ReporterMethods,
    Rows,
    RunView,
    Span,
    Summary,
    members_of,
)
from pipetrain.toolkit import atomic_write, first_images, image_grid

_MAX_FRAMES = 100
_FRAME_MS, _LAST_FRAME_MS = 200, 2000


class InputGrid(ReporterMethods):
    """Draws the latest inputs as a PNG at each interval, and a GIF of the PNGs at the end."""

    reads_checkpoints = False

    def __init__(
        self, run: RunView, name: str, count: int, every: Span, split: str = "train"
    ) -> None:
        self.every: Span = every
        self._split = split
        self._run, self._name, self._count = run, name, count
        self._folder = run.folder / "images"
        self._animation = self._folder / f"{name}.gif"
        self._intervals = 0

    def start(self, step: int) -> None:
        self._intervals = int(self._run.passed(self.every))
        for file in (
            self._animation,
            *(file for file_step, file in self._files().items() if file_step > step),
        ):
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps an open file.
                file.unlink()

    def report(self, split: str, rows: Rows) -> None:
        # Rows also come early, before a summary or a checkpoint.
        if split == self._split == "train":
            self._write_if_due()

    def summary(self, split: str, summary: Summary) -> None:
        if split == self._split == "valid":
            self._write_if_due(is_last=self._run.passed(self._run.length) >= 1)

    def _write_if_due(self, is_last: bool = False) -> None:
        intervals = int(self._run.passed(self.every))
        if intervals > self._intervals or is_last:
            self._intervals = intervals
            self._write()

    def end(self, status: str) -> None:
        if status == "finished" and self._split == "train" and self._run.step not in self._files():
            self._write()
        if len(files := self._files()) > 1:
            _animate([files[step] for step in sorted(files)], self._animation)

    def _files(self) -> dict[int, Path]:
        form = re.compile(rf"{re.escape(self._name)}-(\d{{8,}})\.png")
        matches = ((form.fullmatch(file.name), file) for file in self._folder.glob("*.png"))
        return {int(match[1]): file for match, file in matches if match}

    def _write(self) -> None:
        if self._run.batch is None:  # Resumed with only the final evaluation left to do.
            return
        picture = self._draw(self._run.batch)
        self._folder.mkdir(exist_ok=True)
        with atomic_write(self._folder / f"{self._name}-{self._run.step:08d}.png") as file:
            picture.save(file, "PNG")

    def _draw(self, batch: Batch) -> Image.Image:
        annotate = partial(self._annotate, None, batch)
        return self._grid(batch.input, "the input", batch, annotate=annotate)

    def _annotate(self, output: Any, batch: Batch, images: Tensor) -> Tensor | None:
        output, target = (_first_samples(value, len(images)) for value in (output, batch.target))
        return self._run.task.annotate(images, output, target)

    def _grid(
        self,
        value: Any,
        what: str,
        batch: Batch,
        captions: Sequence[list[str]] = (),
        annotate: Callable[[Tensor], Tensor | None] | None = None,
    ) -> Image.Image:
        images, real = first_images(value), first_images(batch.input)
        if images is None:
            raise InputError(f"{what} holds no images of shape (count, 1 or 3, height, width)")
        like = real if real is not None and real.shape[1] == images.shape[1] else None
        selected, data = images[: self._count], self._run.data
        return image_grid(selected, data, like=like, captions=captions, annotate=annotate)

    def _grid_of_output(self, output: Any, batch: Batch) -> Image.Image:
        drawn = self._run.task.draw(output, _count(output))
        if drawn is not None:
            return image_grid(drawn[: self._count], self._run.data)
        return self._grid(output, "the output", batch)


class OutputGrid(InputGrid):
    """The answers under their inputs, or else the images that the step gave."""

    def _draw(self, batch: Batch) -> Image.Image:
        output, task, inputs = self._run.output, self._run.task, first_images(batch.input)
        if inputs is not None and self._annotates(inputs, batch):
            images = inputs if output is None else inputs[: _count(output)]
            annotate = partial(self._annotate, output, batch)
            return self._grid(images, "the input", batch, annotate=annotate)
        has_images = first_images(output) is not None
        targets = None if has_images else task.name_targets(batch.target, batch.size)
        if targets is None:
            return self._grid_of_output(output, batch)
        rows = task.predictions(output, min(_count(output), batch.size))
        answers = [row["prediction"] for row in rows]
        captions = list(map(_caption, answers[: self._count], targets))
        images = batch.input if inputs is None else inputs[: len(captions)]
        return self._grid(images, "the input", batch, captions)

    def _annotates(self, inputs: Tensor, batch: Batch) -> bool:
        blank = torch.zeros(1, 3, *inputs.shape[2:], dtype=torch.uint8)
        return self._annotate(None, batch, blank) is not None


class SampleGrid(InputGrid):
    """What a model makes of the same input each time, which shows it learning."""

    def __init__(self, run: RunView, name: str, count: int, every: Span, model: str | None) -> None:
        super().__init__(run, name, count, every)
        self._models = _models_to_run(run.models, model)
        self._input: Any = None
        example_input = members_of(self._models[0], ModelMethods).example_input
        self._from_data = example_input is None
        if example_input is not None:
            torch.manual_seed(run.seed)  # The host keeps a reporter's draws from training.
            self._input = example_input(count)

    def _draw(self, batch: Batch) -> Image.Image:
        if self._input is None:
            if not isinstance(batch.input, Tensor):
                raise InputError("the input is not one tensor; give the model example_input(size)")
            self._input = batch.input[: self._count].clone()
        torch.manual_seed(self._run.seed)  # For a model that draws noise of its own.
        output = _copy_to(self._input, self._run.device)
        first, *rest = self._models
        if isinstance(output, Mapping):
            output = first(**output)
        else:
            output = first(*output) if isinstance(output, tuple | list) else first(output)
        for model in rest:
            output = model(output)
        return self._grid_of_output(output, batch)

    def state_dict(self) -> dict[str, Any]:
        return {"input": self._input if self._from_data else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._from_data:
            self._input = state["input"]


def _count(output: Any) -> int:
    """The samples in an output. A large output is truncated, and has fewer than its batch."""
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        return max(map(_count, parts), default=1)
    return len(output) if isinstance(output, Tensor) and output.ndim else 1


def _first_samples(value: Any, count: int) -> Any:
    """The first samples of an output or a target."""
    if isinstance(value, Mapping):
        return {key: _first_samples(item, count) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_first_samples(item, count) for item in value)
    return value[:count] if isinstance(value, Tensor) and value.ndim else value


def _caption(answer: Any, target: Any) -> list[str]:
    lines = [f"got {_format_answer(answer)}"]
    return lines if target in (answer, None) else [*lines, f"but is {_format_answer(target)}"]


def _format_answer(answer: Any) -> str:
    return answer or "nothing" if isinstance(answer, str) else f"{answer:.4g}"


def _models_to_run(models: Mapping[str, nn.Module], name: str | None) -> list[nn.Module]:
    """The named model, or the model with `example_input`, or else all models in sequence."""
    if name is not None:
        return [models[name]]
    stating = [model for model in models.values() if members_of(model, ModelMethods).example_input]
    if len(stating) > 1:
        raise InputError(f"say which to draw from: {', '.join(models)}", option="model")
    return stating or list(models.values())


def _copy_to(value: Any, device: torch.device) -> Any:
    """A copy, since a model may change its input in place."""
    if isinstance(value, Mapping):
        return {key: _copy_to(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_copy_to(item, device) for item in value]
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _animate(files: Sequence[Path], out: Path) -> None:
    """A GIF of the grids, or of evenly spaced ones among them, that rests on the last."""
    count = min(len(files), _MAX_FRAMES)
    grids = []
    for position in torch.linspace(0, len(files) - 1, count).round().long().tolist():
        with Image.open(files[position]) as image:
            grids.append(image.convert("RGB"))
    # A short batch makes a smaller grid.
    size = (max(grid.width for grid in grids), max(grid.height for grid in grids))
    frames = [Image.new("RGB", size, "white") for _ in grids]
    for frame, grid in zip(frames, grids, strict=True):
        frame.paste(grid)
    durations = [_FRAME_MS] * (count - 1) + [_LAST_FRAME_MS]
    with atomic_write(out) as file:
        rest = frames[1:]
        frames[0].save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
