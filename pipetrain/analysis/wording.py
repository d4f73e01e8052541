"""Numbers and names as people read them."""

from collections.abc import Sequence

_MOST_STEPS_LISTED = 5


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 1:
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


def steps_listed(steps: Sequence[int]) -> str:
    listed = ", ".join(map(str, steps[:_MOST_STEPS_LISTED]))
    if len(steps) > _MOST_STEPS_LISTED:
        listed += f" and {len(steps) - _MOST_STEPS_LISTED:,} more"
    return f"step {listed}" if len(steps) == 1 else f"steps {listed}"
