"""A metric that a saver or schedule watches."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any

from pipetrain.api.errors import choices
from pipetrain.api.reading import Rule

_FORM = re.compile(r"(?:(min|max) +)?(?:(train|valid)\.)?([\w-]+)")


class Monitor:
    """`"accuracy"`, `"train.loss"` or `"max my_score"`: a value of each pass's summary.

    The split is `valid` unless stated. The host fills in the metric's own direction. `"loss"` is
    the whole loss that training minimises, and `"loss_NAME"` one of its terms.
    """

    def __init__(self, text: str) -> None:
        match = _FORM.fullmatch(text.strip())
        if match is None:
            raise ValueError(
                f'"{text}" names no metric; write it like "accuracy", "train.loss" or "max score"'
            )
        direction, split, self.name = match.groups()
        self.split: str = split or "valid"
        self.higher_is_better: bool | None = None if direction is None else direction == "max"
        self._text = match.group()

    def column(self, columns: Container[str]) -> str:
        """Which of a summary's `columns` this monitor watches."""
        is_total = self.name == "loss" and "loss_total" in columns and Rule.TOTAL_LOSS.applies()
        return "loss_total" if is_total else self.name

    def read(self, split: str, summary: Mapping[str, float]) -> float | None:
        """The watched value, or None if this summary is of another split."""
        return summary.get(self.column(summary)) if split == self.split else None

    def improves(self, value: float, best: float | None, by: float = 0.0) -> bool:
        """Whether `value` is finite and beats `best` by more than `by`."""
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        return value > best + by if self.higher_is_better else value < best - by

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Monitor({self._text!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def declared(text: str, info: Any) -> Monitor:
            monitor, known = cls(text), info.context["monitors"]
            if monitor.name not in known:
                raise ValueError(f'no metric is named "{monitor.name}"; {choices(known)}')
            return monitor

        return core_schema.with_info_after_validator_function(declared, core_schema.str_schema())
