"""Where a batch has its samples, so that it can be cut without a guess from its sizes.

Stacking the same sample twice and three times shows it: whatever grows from 2 to 3 is by sample.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.torch_utils import nested

Place = tuple[Any, ...]
"""The keys and positions that lead to a part of a batch, from "input" or "target"."""
Samples = tuple[int, ...] | Literal["items", "fields", "packed"]
"""The axes of an array that are by sample, the kind of a list, or that samples run together."""


@dataclass(frozen=True)
class Layout:
    """A part that it does not list, as one made by an augmentation, is cut as outputs are."""

    parts: Mapping[Place, Samples] = field(default_factory=dict)
    task_cut: Callable[[Batch, slice], Batch | None] | None = None

    @classmethod
    def of(cls, two: Batch, three: Batch) -> "Layout":
        return cls(dict(_compare((), _sides(two), _sides(three))))

    @property
    def axis(self) -> int:
        """The samples' axis in the target, or else in the input. Outputs are taken to share it."""
        axes = [each[0] for each in self.parts.values() if isinstance(each, tuple) and each]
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
        own = None if self.task_cut is None else self.task_cut(batch, rows)
        return self.take(batch, rows) if own is None else own

    def take(self, batch: Batch, rows: slice | list[int]) -> Batch:
        taken = self._take((), _sides(batch), rows, batch.size)
        size = len(rows) if isinstance(rows, list) else rows.stop - rows.start
        return Batch(taken["input"], taken["target"], size)

    def _take(self, place: Place, value: Any, rows: slice | list[int], size: int) -> Any:
        samples = self.parts.get(place)
        if samples == "packed":
            raise InputError(
                f"the batch's {' '.join(map(str, place))} runs its samples together, so it cannot "
                "be cut; let the collate function give a list of samples, or give the task a `cut`"
            )
        if isinstance(samples, tuple) and isinstance(value, Tensor | np.ndarray):
            for axis in samples:
                if value.shape[axis : axis + 1] == (size,):
                    value = nested.take(value, rows, axis)
            return value
        if samples == "items" and isinstance(value, tuple | list):
            return nested.some_items(value, rows)
        if isinstance(value, Mapping) or (samples == "fields" and isinstance(value, tuple | list)):
            parts = _keyed(value).items()
            return nested.like(value, [self._take((*place, k), it, rows, size) for k, it in parts])
        return nested.cut(value, rows, size)


def _sides(batch: Batch) -> dict[str, Any]:
    return {"target": batch.target, "input": batch.input}


def _keyed(container: Any) -> Mapping[Any, Any]:
    return container if isinstance(container, Mapping) else dict(enumerate(container))


def _compare(place: Place, two: Any, three: Any) -> Iterator[tuple[Place, Samples]]:
    if isinstance(two, Tensor | np.ndarray):
        sizes = list(zip(two.shape, three.shape, strict=False))
        axes = tuple(axis for axis, pair in enumerate(sizes) if pair == (2, 3))
        yield place, axes if axes or two.shape == three.shape else "packed"
    elif isinstance(two, Mapping | tuple | list):
        first, second = _keyed(two), _keyed(three)
        if first.keys() == second.keys():
            yield place, "fields"
            for key in first:
                yield from _compare((*place, key), first[key], second[key])
        else:
            is_list = not isinstance(two, Mapping) and (len(two), len(three)) == (2, 3)
            yield place, "items" if is_list else "packed"
    elif two is not three and nested.tensors_in(getattr(two, "__dict__", None)):
        yield place, "packed"  # An object that holds tensors, such as a batch of graphs.
