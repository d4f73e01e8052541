"""Numbers and names as people read them."""

from collections.abc import Sequence

_MOST_LISTED = 5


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
    """Control characters in a name could steer a terminal, or spoil an SVG file."""
    return "".join(char if char.isprintable() else " " for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[object], last: str = "and") -> str:
    """As in "a, b and c", or for a long list "a, b, c, d, e and 7 more"."""
    words = list(map(str, items[:_MOST_LISTED]))
    if len(items) > _MOST_LISTED:
        words.append(f"{len(items) - _MOST_LISTED:,} more")
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def steps_listed(steps: Sequence[int]) -> str:
    words = listed(steps) if len(steps) > _MOST_LISTED else ", ".join(map(str, steps))
    return f"step {words}" if len(steps) == 1 else f"steps {words}"
