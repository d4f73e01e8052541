"""Tracks the best value of a monitored metric, for savers and schedules."""

from collections.abc import Iterable, Mapping

from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import Summary
from pipetrain.api.reading import Rule
from pipetrain.api.restoring import loss_has_changed

_LOSS = Monitor("min loss")


class Best:
    """The best `value` that a monitored metric has had, or None before the first value.

    With `break_ties`, an equal value with a lower loss is a new best too. Accuracy on a small
    split soon stops rising, and the first weights to get there are the least trained.
    """

    def __init__(self, monitor: Monitor, min_delta: float = 0.0, break_ties: bool = False) -> None:
        self.monitor, self._min_delta = monitor, min_delta
        self._breaks_ties = (
            break_ties and monitor.name != "loss" and Rule.BEST_BREAKS_TIES.applies()
        )
        self.value: float | None = None
        self._loss: float | None = None

    def update(self, summaries: Iterable[tuple[str, Summary]]) -> bool:
        """Takes in (split, summary) pairs, and says whether any of them set a new best."""
        improved = False
        for split, summary in summaries:
            if (value := self.monitor.read(split, summary)) is None:
                continue
            loss = summary.get(_LOSS.column(summary)) if self._breaks_ties else None
            wins_tie = value == self.value and loss is not None and _LOSS.improves(loss, self._loss)
            if wins_tie or self.monitor.improves(value, self.value, self._min_delta):
                self.value, self._loss, improved = float(value), loss, True
        return improved

    @property
    def key(self) -> str:
        """Names the metric in the state, as in "min valid.loss"."""
        monitor = self.monitor
        return f"{'max' if monitor.higher_is_better else 'min'} {monitor.split}.{monitor.name}"

    def is_in(self, state: Mapping[str, object]) -> bool:
        """Whether a saved state is still valid: a resume may change the monitor, or the loss."""
        return self.key in state and not loss_has_changed()

    def state_dict(self) -> dict[str, float | None]:
        return {self.key: self.value} | ({} if self._loss is None else {"loss": self._loss})

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        state = state if self.is_in(state) else {}
        self.value, self._loss = state.get(self.key), state.get("loss")
