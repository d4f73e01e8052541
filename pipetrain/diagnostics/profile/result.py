"""What a profile found, as numbers and as words."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

_MAX_OPERATORS = 8


class Operator(TypedDict):
    """An operator's calls and seconds per step, without the time of operators that it calls."""

    name: str
    calls: float
    seconds: float


@dataclass(frozen=True)
class Profile:
    """`--json` prints it, so the field names are public. All times are for one step."""

    first_step: int
    last_step: int
    seconds: float
    seconds_before: float | None
    """The median of the warm-up steps, which ran without the profiler."""
    stages: dict[str, float]
    operators: list[Operator]
    trace: Path | None
    notes: list[str]

    def __str__(self) -> str:
        first, last = self.first_step, self.last_step
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        before = f", and {_ms(self.seconds_before)} ms before it" if self.seconds_before else ""
        slowest = max(self.stages, key=self.stages.__getitem__)
        stages = [(name, seconds, "") for name, seconds in self.stages.items() if seconds]
        operators = [
            (operator["name"], operator["seconds"], f"{operator['calls']:,.4g}")
            for operator in self.operators
        ]
        width = max(len(name) for name, _, _ in [*stages, *operators])

        def table(title: str, extra: str, rows: list[tuple[str, float, str]]) -> Iterator[str]:
            yield f"{title:<{width}}  {'ms a step':>9}  share  {extra}".rstrip()
            for name, seconds, calls in rows:
                share = seconds / self.seconds
                yield f"{name:<{width}}  {_ms(seconds):>9}  {share:>5.0%}  {calls:>5}".rstrip()
            yield ""

        lines = [
            f"Profile of {steps}: a step took {_ms(self.seconds)} ms with the profiler{before}.",
            f"The largest part was {slowest}, at {self.stages[slowest] / self.seconds:.0%}.",
            "",
            *table("Stage", "", stages),
            *table("Operator", "calls", operators),
            *self.notes,
        ]
        if self.trace is not None:
            lines += [
                f"The trace is {self.trace}",
                "Open it at ui.perfetto.dev or chrome://tracing.",
            ]
        return "\n".join(lines)


def slowest_operators(averages: Iterable[Any], steps: int, on_gpu: bool) -> list[Operator]:
    """From the profiler's `key_averages()`. With `on_gpu`, by the time of their kernels."""
    operators = [
        Operator(
            name=operator.key[:60],
            calls=operator.count / steps,
            seconds=(operator.self_device_time_total if on_gpu else operator.self_cpu_time_total)
            / (1e6 * steps),
        )
        for operator in averages
        if operator.device_type.name == "CPU" and not operator.is_user_annotation
    ]
    return sorted(operators, key=lambda operator: -operator["seconds"])[:_MAX_OPERATORS]


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.1 else 0}f}"
