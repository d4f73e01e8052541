"""Collects the outputs of a batch's micro-batches, within a bound on memory where possible."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.torch_utils import nested
from pipetrain.torch_utils.layout import Layout

_MAX_VALUES_KEPT = 2**22
_VALUES_BETWEEN_TRIMS = 2**24


class MicroOutputs:
    """Concatenates the micro-batches' outputs into the batch's output.

    Given `score`, outputs that grow too large are passed to it one micro-batch at a time, and only
    the first samples are kept.
    """

    def __init__(self, layout: Layout, score: Callable[[Any, Any, int], None] | None) -> None:
        self.has_scored = False
        self._layout, self._score = layout, score
        self._outputs: list[tuple[Any, Batch]] = []
        self._value_count = self._trimmed_at = 0
        self._kept: Any = None

    def add(self, output: Any, micro_batch: Batch) -> None:
        self._outputs.append((nested.detached(output), micro_batch))
        self._value_count += sum(tensor.numel() for tensor in nested.tensors_in(output))
        if self._score is None or self._value_count <= _MAX_VALUES_KEPT:
            return
        if not self.has_scored:
            self._kept, self.has_scored = self._first_samples(), True
        while self._outputs:
            output, micro_batch = self._outputs.pop(0)
            self._score(output, micro_batch.target, micro_batch.size)
        if self._value_count - self._trimmed_at > _VALUES_BETWEEN_TRIMS:
            self._trimmed_at = self._value_count
            _trim_heap()

    def result(self) -> Any:
        return self._kept if self.has_scored else self._joined(self._outputs)

    def _first_samples(self) -> Any:
        if len(self._outputs) > 1:
            return self._joined(self._outputs[:-1])
        output, micro_batch = self._outputs[0]
        rows = slice(max(1, micro_batch.size * _MAX_VALUES_KEPT // self._value_count))
        # A copy, since a slice would keep all of the output alive.
        return nested.map_tensors(
            Tensor.clone, nested.cut(output, rows, micro_batch.size, self._layout.axis)
        )

    def _joined(self, pairs: list[tuple[Any, Batch]]) -> Any:
        outputs = [output for output, _ in pairs]
        sizes = [micro_batch.size for _, micro_batch in pairs]
        return nested.join(outputs, sizes, self._layout.axis, self._layout.has_lists)


def _trim_heap() -> None:
    """Returns freed memory to the system.

    glibc puts each micro-batch's small results in the space of its freed output, so the next output
    does not fit there, and the heap would keep growing.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
