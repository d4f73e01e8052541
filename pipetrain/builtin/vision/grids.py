"""The three kinds of grid, and the series of files that each keeps."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from pipetrain import Batch, InputError, Rows, RunView, Span
from pipetrain.builtin.vision.sheets import animate, as_pixels, first_images, sheet


class _Grids:
    def __init__(self, run: RunView, name: str, count: int, every: Span) -> None:
        self.every = every
        self._run, self._name, self._count = run, name, count
        self._folder = run.folder / "images"
        self._animation = self._folder / f"{name}.gif"
        self._intervals = 0

    def start(self, step: int) -> None:
        self._intervals = int(self._run.passed(self.every))
        self._animation.unlink(missing_ok=True)
        for at, file in self._files().items():
            if at > step:
                file.unlink()

    def report(self, split: str, rows: Rows) -> None:
        # Rows also come early, before a summary or a checkpoint.
        intervals = int(self._run.passed(self.every))
        if split == "train" and intervals > self._intervals:
            self._intervals = intervals
            self._write()

    def end(self, status: str) -> None:
        if status == "finished" and self._run.step not in self._files():
            self._write()
        if len(files := self._files()) > 1:
            animate([files[at] for at in sorted(files)], self._animation)

    def _files(self) -> dict[int, Path]:
        form = re.compile(rf"{re.escape(self._name)}-(\d{{8,}})\.png")
        matches = ((form.fullmatch(file.name), file) for file in self._folder.glob("*.png"))
        return {int(match[1]): file for match, file in matches if match}

    def _write(self) -> None:
        if self._run.batch is None:  # Resumed with only the final evaluation left to do.
            return
        picture = self._draw(self._run.batch)
        self._folder.mkdir(exist_ok=True)
        # Renamed into place, so that neither a kill nor a reader meets half a file.
        partial = self._folder / f".{self._name}.tmp"
        picture.save(partial, "PNG")
        partial.replace(self._folder / f"{self._name}-{self._run.step:08d}.png")

    def _draw(self, batch: Batch) -> Image.Image:
        raise NotImplementedError

    def _pixels(self, value: Any, what: str, batch: Batch) -> Tensor:
        images, real = first_images(value), first_images(batch.input)
        if images is None:
            raise InputError(f"{what} holds no images of shape (count, 1 or 3, height, width)")
        same_kind = real is not None and real.shape[1] == images.shape[1]
        return as_pixels(images[: self._count], self._run.data, real if same_kind else None)

    def _pixels_of_output(self, output: Any, batch: Batch) -> Tensor:
        data = self._run.data
        is_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[1] > 1
        if is_map and data.task == "classification" and len(data.target_shape or ()) > 1:
            # A segmentation, with one level of grey for each class.
            levels = output[: self._count].argmax(1, keepdim=True) / (output.shape[1] - 1)
            return as_pixels(levels, data)
        return self._pixels(output, "the output", batch)


class Inputs(_Grids):
    def _draw(self, batch: Batch) -> Image.Image:
        return sheet(self._pixels(batch.input, "the input", batch))


class Outputs(_Grids):
    """A classifier's answers under its inputs, or else the images that the step gave."""

    def _draw(self, batch: Batch) -> Image.Image:
        output, classes = self._run.output, self._run.data.classes
        if not (isinstance(output, Tensor) and output.ndim <= 2 and len(classes)):
            return sheet(self._pixels_of_output(output, batch))
        scores = output.reshape(batch.size, -1)
        answers = scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()
        captions = [[f"got {classes[answer]}"] for answer in answers.tolist()]
        if isinstance(batch.target, Tensor) and batch.target.numel() == batch.size:
            labels = batch.target.flatten().long()
            for caption, answer, label in zip(captions, answers, labels, strict=True):
                if label != answer and 0 <= label < len(classes):
                    caption.append(f"but is {classes[int(label)]}")
        return sheet(self._pixels(batch.input, "the input", batch), captions[: self._count])


class Samples(_Grids):
    """What a model makes of the same input each time, which shows it learning."""

    def __init__(self, run: RunView, name: str, count: int, every: Span, model: str | None) -> None:
        super().__init__(run, name, count, every)
        self._models = _chain(run.models, model)
        self._input: Any = None
        first: Any = self._models[0]
        self._from_data = not hasattr(first, "example_input")
        if not self._from_data:
            torch.manual_seed(run.seed)  # The host keeps a reporter's draws from training.
            self._input = first.example_input(count)

    def _draw(self, batch: Batch) -> Image.Image:
        if self._input is None:
            if not isinstance(batch.input, Tensor):
                raise InputError("the input is not one tensor; give the model example_input(size)")
            self._input = batch.input[: self._count].clone()
        torch.manual_seed(self._run.seed)  # For a model that draws noise of its own.
        output = _on(self._input, self._run.device)
        first, *rest = self._models
        if isinstance(output, Mapping):
            output = first(**output)
        else:
            output = first(*output) if isinstance(output, tuple | list) else first(output)
        for model in rest:
            output = model(output)
        return sheet(self._pixels_of_output(output, batch))

    def state_dict(self) -> dict[str, Any]:
        return {"input": self._input if self._from_data else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._from_data:
            self._input = state["input"]


def _chain(models: Mapping[str, nn.Module], name: str | None) -> list[nn.Module]:
    """The model named, or the one that states its own input, or else all of them in turn."""
    if name is not None:
        return [models[name]]
    stating = [model for model in models.values() if hasattr(model, "example_input")]
    if len(stating) > 1:
        raise InputError(f"say which to draw from: {', '.join(models)}", option="model")
    return stating or list(models.values())


def _on(value: Any, device: torch.device) -> Any:
    """A copy, since a model may change its input in place."""
    if isinstance(value, Mapping):
        return {key: _on(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_on(item, device) for item in value]
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
