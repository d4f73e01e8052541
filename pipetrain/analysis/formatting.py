"""Formats numbers, durations and lists for people, and any value for JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_LISTED = 5


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def memory(mib: float) -> str:
    return f"{mib:.0f} MiB" if mib < 2048 else f"{mib / 1024:.1f} GiB"


def printable(text: str) -> str:
    """Replaces control characters, which could steer a terminal or corrupt an SVG file."""
    return "".join(char if char.isprintable() else " " for char in text)


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_words(items: Sequence[object], last: str = "and") -> str:
    """As in "a, b and c", or for a long list "a, b, c, d, e and 7 more"."""
    words = list(map(str, items[:_MAX_LISTED]))
    if len(items) > _MAX_LISTED:
        words.append(f"{len(items) - _MAX_LISTED:,} more")
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def join_steps(steps: Sequence[int]) -> str:
    words = join_words(steps) if len(steps) > _MAX_LISTED else ", ".join(map(str, steps))
    return f"step {words}" if len(steps) == 1 else f"steps {words}"


def json_safe(value: Any) -> Any:
    """Converts NumPy's and torch's values to Python's, and NaN and infinities to None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, str | int) or not isinstance(value, Mapping):
        return value
    return {key: json_safe(item) for key, item in value.items()}
