"""Hands every row to each reporter once, at its interval, and shields training from reporters."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from pipetrain.api import columns
from pipetrain.api.members import members_of
from pipetrain.api.protocols import ReporterMethods, Rows, SaverMethods, Summary
from pipetrain.api.span import Span
from pipetrain.records.record import TABLES, joined
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import not_training
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.state import RunState

Methods = TypeVar("Methods", ReporterMethods, SaverMethods)


@dataclass(eq=False)
class Observer(Generic[Methods]):
    """A reporter or a saver, with the rows that it has yet to see."""

    key: str
    component: Any
    methods: Methods
    every: Span
    waiting: list[Rows] = field(default_factory=list)

    @classmethod
    def all_of(
        cls, state: RunState, section: str, declaration: type[Methods], default: Span
    ) -> list["Observer[Methods]"]:
        observers = []
        for name, built in state.section(section).items():
            table, methods = state.plan.sections[section][name], members_of(built, declaration)
            candidates = (
                None if "every" in table.settings else methods.every,
                table.settings.get("every") or table.options.get("every"),
            )
            every = next((span for span in candidates if isinstance(span, Span)), default)
            observers.append(cls(f"{section}.{name}", built, methods, every))
        return observers

    def take_rows(self) -> Rows:
        rows = joined(self.waiting, TABLES["train"] if not self.waiting else ())
        self.waiting = []
        rows.flags.writeable = False
        return rows


@contextmanager
def observing(state: RunState) -> Iterator[None]:
    """Lets a reporter or saver draw random numbers and call the models and not affect the run."""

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
        self.active = Observer.all_of(state, "reporters", ReporterMethods, Span("1 second"))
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
                method = reporter.methods.report or reporter.component
                self._call(reporter, method, self._split, reporter.take_rows())

    def start(self, step: int) -> None:
        self._call_all(lambda methods: methods.start, step)

    def summary(self, split: str, summary: Summary) -> None:
        self._call_all(lambda methods: methods.summary, split, MappingProxyType(summary))

    def pause(self) -> None:
        self._call_all(lambda methods: methods.pause)

    def end(self, status: str) -> None:
        self._call_all(lambda methods: methods.end, status)

    def _call_all(self, select: Callable[[ReporterMethods], object], *arguments: Any) -> None:
        """Calls an optional method, once the rows that came before it are delivered."""
        self.deliver()
        for reporter in list(self.active):
            if (method := select(reporter.methods)) is not None:
                self._call(reporter, method, *arguments)

    def _call(self, reporter: Observer[ReporterMethods], method: Any, *arguments: Any) -> None:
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
