"""Hands every row to each reporter once, at its own interval, and keeps them from doing harm."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from pipetrain.api import columns
from pipetrain.api.protocols import Rows, Summary
from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Component
from pipetrain.records.record import TABLES, joined
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import not_training
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.state import RunState


@dataclass(eq=False)
class Observer:
    """A reporter or a saver, with the rows that it has yet to see."""

    key: str
    component: Any
    every: Span
    waiting: list[Rows] = field(default_factory=list)

    @classmethod
    def all_of(cls, state: RunState, section: str, default: Span) -> list["Observer"]:
        def interval(component: Component, built: Any) -> Span:
            stated = component.settings.get("every") or component.options.get("every")
            every = getattr(built, "every", None) if "every" not in component.settings else None
            return next((each for each in (every, stated) if isinstance(each, Span)), default)

        return [
            cls(f"{section}.{name}", built, interval(state.plan.sections[section][name], built))
            for name, built in state.section(section).items()
        ]

    def take(self) -> Rows:
        rows = joined(self.waiting, TABLES["train"] if not self.waiting else ())
        self.waiting = []
        rows.flags.writeable = False
        return rows


@contextmanager
def observing(state: RunState) -> Iterator[None]:
    """An observer may draw random numbers and call the models; training will not notice."""

    def timings_only(name: str, value: Any, kind: columns.Kind) -> None:
        if kind == "time":
            state.recorders["train"].publish(name, value, 1, kind)

    with (
        rng.fork_rng(state.device),
        columns.collecting(timings_only),
        not_training(state.modules()),
        state.strategy.hide_process_group(),
    ):
        yield


class Reporters:
    """Delivers rows and summaries. A reporter that raises is switched off."""

    def __init__(self, state: RunState, record: RecordWriter) -> None:
        self._state, self._record = state, record
        self.active = Observer.all_of(state, "reporters", Span("1 second"))
        self.failures: dict[str, Exception] = {}
        self._split = "train"

    def queue(self, split: str, rows: Rows) -> None:
        if split != self._split:
            self.deliver()
            self._split = split
        for reporter in self.active:
            reporter.waiting.append(rows)

    def deliver(self, due: Collection[str] | None = None) -> None:
        for reporter in list(self.active):
            if reporter.waiting and (due is None or reporter.key in due):
                method = getattr(reporter.component, "report", reporter.component)
                self._call(reporter, method, self._split, reporter.take())

    def summary(self, split: str, summary: Summary) -> None:
        self.tell("summary", split, MappingProxyType(summary))

    def tell(self, method: str, *arguments: Any) -> None:
        """Call one of the optional methods, once the rows that came before it are delivered."""
        self.deliver()
        for reporter in list(self.active):
            if hasattr(reporter.component, method):
                self._call(reporter, getattr(reporter.component, method), *arguments)

    def _call(self, reporter: Observer, method: Any, *arguments: Any) -> None:
        try:
            with observing(self._state):
                method(*arguments)
        except Exception as error:
            self.active.remove(reporter)
            self.failures[reporter.key] = error
            cause = f"{type(error).__name__}: {error}"
            self._state.log.say(
                f"{reporter.key} failed and is switched off; training goes on. {cause}",
                "error",
                exc_info=error,
            )
            self._record.event("reporter_failed", reporter=reporter.key, error=cause)
