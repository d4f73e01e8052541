"""The best value that a monitored metric has had."""

from collections.abc import Mapping

from pipetrain import Monitor


class Best:
    def __init__(self, monitor: Monitor, min_delta: float = 0.0) -> None:
        self.monitor = monitor
        self.value: float | None = None
        self._min_delta = min_delta

    def beaten_by(self, value: float) -> bool:
        """Whether `value` is a new best, in which case it is kept."""
        improves = self.monitor.improves(value, self.value, self._min_delta)
        if improves:
            self.value = float(value)
        return improves

    def state_dict(self) -> dict[str, float | None]:
        return {label(self.monitor): self.value}

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        # A resume may watch another metric, which the old best says nothing about.
        self.value = state.get(label(self.monitor))


def label(monitor: Monitor) -> str:
    return f"{'max' if monitor.higher_is_better else 'min'} {monitor.split}.{monitor.name}"
