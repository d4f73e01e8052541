"""Lengths and intervals: "200 steps", "5 epochs", "1e6 samples", "10 minutes", "never"."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from pipetrain.api.errors import suggest

Unit = Literal["steps", "epochs", "samples", "tokens", "seconds"]

_UNITS: dict[str, tuple[Unit, int]] = {
    **dict.fromkeys(("step", "steps", "iteration", "iterations", "batch", "batches"), ("steps", 1)),
    **dict.fromkeys(("epoch", "epochs"), ("epochs", 1)),
    **dict.fromkeys(("sample", "samples"), ("samples", 1)),
    **dict.fromkeys(("token", "tokens"), ("tokens", 1)),
    **dict.fromkeys(("s", "sec", "second", "seconds"), ("seconds", 1)),
    **dict.fromkeys(("min", "minute", "minutes"), ("seconds", 60)),
    **dict.fromkeys(("h", "hour", "hours"), ("seconds", 3600)),
    **dict.fromkeys(("day", "days"), ("seconds", 86400)),
}
_FORM = re.compile(r"((?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]+)")


@dataclass(frozen=True, init=False)
class Span:
    """An amount of training: `Span("5 epochs")`. Time is held in seconds; "never" is infinite."""

    count: float
    unit: Unit
    never: bool
    _text: str = field(compare=False)

    def __init__(self, text: str) -> None:
        text = " ".join(text.lower().split())
        count, unit = _parse(text)
        vars(self).update(count=count, unit=unit, never=count == math.inf, _text=text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Span({self._text!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            lambda value: cls(str(value)), json_schema_input_schema=core_schema.str_schema()
        )


def _parse(text: str) -> tuple[float, Unit]:
    if text == "never":
        return math.inf, "steps"
    if re.search(r"\d,\d", text):
        raise ValueError(f'the comma in "{text}" is ambiguous; write 1500 or 1.5')
    match = _FORM.fullmatch(text)
    if match is None:
        raise ValueError(
            f'"{text}" is not a span; write a number and a unit, as in "200 steps", "5 epochs", '
            '"1e6 samples" or "10 minutes", or "never"'
        )
    number, word = match.groups()
    if word not in _UNITS:
        raise ValueError(f'"{word}" is not a unit; {suggest(word, _UNITS)}')
    unit, factor = _UNITS[word]
    count = float(number.replace("_", "")) * factor
    if not 0 < count < math.inf:
        raise ValueError(f'"{text}" must be more than zero and finite; "never" turns it off')
    if unit in ("steps", "samples", "tokens") and not count.is_integer():
        raise ValueError(f'"{text}" is not a whole number of {unit}')
    return count, unit
