"""Draws `random_images` and `random_table`, leaving torch's global generator alone."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain import Batch, NewSamples, PreprocessMethods
from pipetrain.toolkit import Rule

Draw = Callable[[int, torch.Generator], tuple[Tensor, Tensor]]

_PATTERN_CELLS = 5
_HIDDEN_UNITS = 8
_ROWS_PER_READ = 1024


def images(
    sizes: Mapping[str, int], shape: tuple[int, int, int], classes: int, noise: float, seed: int
) -> dict[str, Any]:
    channels, height, width = shape
    source = torch.Generator().manual_seed(seed)
    slack = min(height, width) // 4
    cells = torch.randn(classes, channels, _PATTERN_CELLS, _PATTERN_CELLS, generator=source)
    patterns = functional.interpolate(cells, (height + slack, width + slack), mode="bicubic")
    windows = patterns.unfold(2, height, 1).unfold(3, width, 1)

    def draw(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        labels = torch.randperm(count, generator=generator) % classes
        top, left = torch.randint(slack + 1, (2, count), generator=generator)
        pixels = torch.randn(count, *shape, generator=generator).mul_(noise)
        pixels += windows[labels, :, top, left]
        levels_per_unit = 48 / (1 + noise**2) ** 0.5
        return pixels.mul_(levels_per_unit).add_(128).clamp_(0, 255).to(torch.uint8), labels

    return _splits(sizes, draw, source)


def table(
    sizes: Mapping[str, int], features: int, outputs: int, noise: float, seed: int
) -> dict[str, Any]:
    """A small random network gives the targets: its one output, or the highest of several."""
    source = torch.Generator().manual_seed(seed)
    first = torch.randn(features, _HIDDEN_UNITS, generator=source) * 1.5 / features**0.5
    second = functional.normalize(torch.randn(_HIDDEN_UNITS, outputs, generator=source), dim=0)

    def draw(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        rows = torch.randn(count, features, generator=generator)
        scores = (rows @ first).tanh() @ second
        scores += noise * torch.randn(count, outputs, generator=generator)
        return rows, scores[:, 0] if outputs == 1 else scores.argmax(1)

    return _splits(sizes, draw, source)


def _splits(sizes: Mapping[str, int], draw: Draw, source: torch.Generator) -> dict[str, Any]:
    # With a generator for each split, the size of one does not change the samples of another.
    seeds = torch.randint(2**62, (len(sizes),), generator=source).tolist()
    return {
        split: TensorDataset(*draw(count, torch.Generator().manual_seed(seed)))
        for (split, count), seed in zip(sizes.items(), seeds, strict=True)
        if count
    }


class NumericColumns(PreprocessMethods):
    """The preprocess of `random_table`. It keeps the columns' names, to read new rows by."""

    keeps_shape = True

    def __init__(self, columns: Sequence[str] = ()) -> None:
        self.columns = list(columns)

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def read(self, path: Path) -> Iterator[NewSamples]:
        """The rows of a table, named by their numbers from 1."""
        kinds: dict[str, Any] = dict.fromkeys(self.columns, "number")
        # There was no training file, so new ones are taken to be like a plain CSV.
        like = {"separator": ",", "columns": {}} if Rule.TRAINING_FILE_FORMAT.applies() else None
        table = pipetrain.read_table(path, kinds, like=like, by_row=True)[self.columns]
        problems = table.attrs["problems"]
        for note in table.attrs["notes"]:
            logging.getLogger(__name__).warning(note)
        values = torch.tensor(table.to_numpy().copy(), dtype=torch.float32)
        for index, column in (~values.isfinite()).nonzero().tolist():
            row = table.index[index]
            place = f'row {row}, column "{self.columns[column]}"'
            problems.setdefault(row, f"{place}: the model needs a finite number here")
        names = [str(index + 1) for index in range(len(table))]
        inputs = values.nan_to_num(0, 0, 0)
        row_problems = list(map(problems.get, table.index))
        for start in range(0, len(table), _ROWS_PER_READ):
            rows = slice(start, start + _ROWS_PER_READ)
            yield NewSamples(names[rows], inputs[rows], row_problems[rows])

    def recipe(self) -> dict[str, Any]:
        how = "Take these columns in this order, as float32, with no scaling."
        return {"kind": "table", "steps": [{"step": "select", "columns": self.columns, "how": how}]}

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.columns = list(state["columns"])
