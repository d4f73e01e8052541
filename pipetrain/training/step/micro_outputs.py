"""Gathers the outputs of a batch's micro-batches, within a bound on memory where it can."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.torch_utils import nested
from pipetrain.torch_utils.layout import Layout

_MOST_VALUES_KEPT = 2**22
_VALUES_BETWEEN_TRIMS = 2**24


class MicroOutputs:
    """Joins them into the batch's output.

    If it is given `score`, outputs that grow too large go to that part by part, and only the first
    samples are kept.
    """

    def __init__(self, layout: Layout, score: Callable[[Any, Any, int], None] | None) -> None:
        self.scored = False
        self._layout, self._score = layout, score
        self._parts: list[tuple[Any, Batch]] = []
        self._values = self._trimmed_at = 0
        self._kept: Any = None

    def add(self, output: Any, part: Batch) -> None:
        self._parts.append((nested.detached(output), part))
        self._values += sum(tensor.numel() for tensor in nested.tensors_in(output))
        if self._score is None or self._values <= _MOST_VALUES_KEPT:
            return
        if not self.scored:
            self._kept, self.scored = self._first_samples(), True
        while self._parts:
            output, part = self._parts.pop(0)
            self._score(output, part.target, part.size)
        if self._values - self._trimmed_at > _VALUES_BETWEEN_TRIMS:
            self._trimmed_at = self._values
            _trim_heap()

    def result(self) -> Any:
        return self._kept if self.scored else self._joined(self._parts)

    def _first_samples(self) -> Any:
        if len(self._parts) > 1:
            return self._joined(self._parts[:-1])
        output, part = self._parts[0]
        rows = slice(max(1, part.size * _MOST_VALUES_KEPT // self._values))
        # A copy, since a slice would keep all of the output alive.
        return nested.map_tensors(
            Tensor.clone, nested.cut(output, rows, part.size, self._layout.axis)
        )

    def _joined(self, parts: list[tuple[Any, Batch]]) -> Any:
        outputs, sizes = [output for output, _ in parts], [part.size for _, part in parts]
        return nested.join(outputs, sizes, self._layout.axis, self._layout.has_lists)


def _trim_heap() -> None:
    """glibc puts each part's small results in the space of its freed output, so that the next
    output no longer fits there. The unused rest of that space has to be handed back by hand.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
