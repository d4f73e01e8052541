"""Keeping the best score, for savers and schedules."""

from collections.abc import Iterable, Mapping

from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import Summary


class Best:
    """The best `value` that a monitored metric has had, or None before the first."""

    def __init__(self, monitor: Monitor, min_delta: float = 0.0) -> None:
        self.monitor, self._min_delta = monitor, min_delta
        self.value: float | None = None

    def update(self, summaries: Iterable[tuple[str, Summary]]) -> bool:
        """Takes in (split, summary) pairs, and says whether any of them set a new best."""
        improved = False
        for split, summary in summaries:
            value = self.monitor.read(split, summary)
            if value is not None and self.monitor.improves(value, self.value, self._min_delta):
                self.value, improved = float(value), True
        return improved

    @property
    def key(self) -> str:
        """Names the metric in the state, as in "min valid.loss"."""
        monitor = self.monitor
        return f"{'max' if monitor.higher_is_better else 'min'} {monitor.split}.{monitor.name}"

    def state_dict(self) -> dict[str, float | None]:
        return {self.key: self.value}

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        # A resume may watch another metric, which the old best says nothing about.
        self.value = state.get(self.key)
