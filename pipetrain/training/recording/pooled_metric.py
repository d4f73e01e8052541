"""Calls a plain metric on a whole pass, since a mean of batches' R² or F1 is not its score."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain.api.protocols import MetricMethods

_MOST_VALUES_A_SAMPLE, _MOST_VALUES = 2**12, 2**25


class PooledMetric(MetricMethods):
    """Keeps a pass's outputs and targets. If those are too large, it gives no value."""

    def __init__(self, function: Callable[[Any, Any], Any], device: torch.device) -> None:
        self._function, self._device = function, device
        self.reset()

    def reset(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] | None = []
        self._values = 0

    def condense(self, output: Any, target: Any) -> tuple[Tensor | None, Tensor | None]:
        is_small = all(
            isinstance(part, Tensor)
            and part.layout is torch.strided
            and part.ndim > 0
            and part.shape[1:].numel() <= _MOST_VALUES_A_SAMPLE
            for part in (output, target)
        )
        fits = is_small and len(output) == len(target)
        return (output.clone(), target.clone()) if fits else (None, None)

    def update(self, output: Tensor | None, target: Tensor | None) -> None:
        if self._pairs is not None and output is not None and target is not None:
            self._values += output.numel() + target.numel()
            first = self._pairs[0] if self._pairs else (output, target)
            stacks = [part.shape[1:] for part in first] == [output.shape[1:], target.shape[1:]]
            if stacks and self._values <= _MOST_VALUES:
                self._pairs.append((output, target))
                return
        self._pairs = None

    def compute(self) -> Any:
        if not self._pairs:
            return {}
        parts = zip(*self._pairs, strict=True)
        return self._function(
            *(torch.cat([batch.to(self._device) for batch in part]) for part in parts)
        )

    def state_dict(self) -> dict[str, Any]:
        pairs = None if self._pairs is None else [list(pair) for pair in self._pairs]
        return {"pairs": pairs, "values": self._values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pairs, self._values = state["pairs"], state["values"]
        self._pairs = None if pairs is None else [(output, target) for output, target in pairs]
