"""Finds a batch's sample axes, so that it can be sliced without guessing from its sizes.

The same sample is collated twice and three times. Whatever grows from 2 to 3 is a sample axis.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.torch_utils import nested

KeyPath = tuple[Any, ...]
"""The keys and positions that lead to a part of a batch, from "input" or "target"."""
PartLayout = tuple[int, ...] | Literal["items", "fields", "packed"]
"""How one part of a batch holds its samples.

- A tuple lists the sample axes of an array.
- "items" is a list with an item for each sample, and "fields" is a container of further parts.
- "packed" has its samples concatenated, so it cannot be sliced.
"""


@dataclass(frozen=True)
class Layout:
    """Slices batches. An unlisted part, such as an augmentation adds, goes by `nested.cut`."""

    parts: Mapping[KeyPath, PartLayout] = field(default_factory=dict)
    task_cut: Callable[[Batch, slice], Batch | None] | None = None

    @classmethod
    def of(cls, two: Batch, three: Batch) -> "Layout":
        return cls(dict(_compare((), _as_dict(two), _as_dict(three))))

    @property
    def axis(self) -> int:
        """The samples' axis in the target, or else in the input. Outputs are taken to share it."""
        axes = [part[0] for part in self.parts.values() if isinstance(part, tuple) and part]
        return axes[0] if axes else 0

    @property
    def has_lists(self) -> bool:
        return "items" in self.parts.values()

    @property
    def can_cut(self) -> bool:
        return self.task_cut is not None or "packed" not in self.parts.values()

    def cut(self, batch: Batch, start: int, end: int) -> Batch:
        rows = slice(start, min(end, batch.size))
        if rows == slice(0, batch.size):
            return Batch(*batch)
        from_task = None if self.task_cut is None else self.task_cut(batch, rows)
        return self.take(batch, rows) if from_task is None else from_task

    def take(self, batch: Batch, rows: slice | list[int]) -> Batch:
        taken = self._take((), _as_dict(batch), rows, batch.size)
        size = len(rows) if isinstance(rows, list) else rows.stop - rows.start
        return Batch(taken["input"], taken["target"], size)

    def _take(self, path: KeyPath, value: Any, rows: slice | list[int], size: int) -> Any:
        layout = self.parts.get(path)
        if layout == "packed":
            raise InputError(
                f"the batch's {' '.join(map(str, path))} runs its samples together, so it cannot "
                "be cut; let the collate function give a list of samples, or give the task a `cut`"
            )
        if isinstance(layout, tuple) and isinstance(value, Tensor | np.ndarray):
            for axis in layout:
                if value.shape[axis : axis + 1] == (size,):
                    value = nested.take(value, rows, axis)
            return value
        if layout == "items" and isinstance(value, tuple | list):
            return nested.select_items(value, rows)
        if isinstance(value, Mapping) or (layout == "fields" and isinstance(value, tuple | list)):
            parts = _keyed(value).items()
            taken = [self._take((*path, key), part, rows, size) for key, part in parts]
            return nested.rebuild(value, taken)
        return nested.cut(value, rows, size)


def _as_dict(batch: Batch) -> dict[str, Any]:
    return {"target": batch.target, "input": batch.input}


def _keyed(container: Any) -> Mapping[Any, Any]:
    return container if isinstance(container, Mapping) else dict(enumerate(container))


def _compare(path: KeyPath, two: Any, three: Any) -> Iterator[tuple[KeyPath, PartLayout]]:
    if isinstance(two, Tensor | np.ndarray):
        sizes = list(zip(two.shape, three.shape, strict=False))
        axes = tuple(axis for axis, pair in enumerate(sizes) if pair == (2, 3))
        yield path, axes if axes or two.shape == three.shape else "packed"
    elif isinstance(two, Mapping | tuple | list):
        first, second = _keyed(two), _keyed(three)
        if first.keys() == second.keys():
            yield path, "fields"
            for key in first:
                yield from _compare((*path, key), first[key], second[key])
        else:
            is_list = not isinstance(two, Mapping) and (len(two), len(three)) == (2, 3)
            yield path, "items" if is_list else "packed"
    elif two is not three and nested.tensors_in(getattr(two, "__dict__", None)):
        yield path, "packed"  # An object that holds tensors, such as a batch of graphs.
