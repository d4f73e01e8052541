"""`progress` outside a notebook: a live bar on a terminal, and plain lines when piped."""

import sys

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from pipetrain import ReporterMethods, Rows, RunView, Span, Summary
from pipetrain.builtin.core.reporters.progress_stats import ProgressStats, position, summary_line

_SECONDS_BETWEEN_LINES = 10
_SUMMARIES_BEFORE_THINNING = 100
_LONGEST_NAME = 22


def _printable(text: str) -> str:
    """A name may hold anything, and a pipe on Windows takes only its own code page."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    printable = "".join(char if char.isprintable() else "?" for char in text)
    return printable.encode(encoding, "replace").decode(encoding)


class _Display(ReporterMethods):
    """What the bar and the plain lines share: printing the summary of each pass."""

    reads_checkpoints = False

    def __init__(self, run: RunView, every: Span) -> None:
        self.every = every
        self._run, self._stats = run, ProgressStats(run)
        self._name = _printable(run.name)
        self._summaries_shown = 0
        self._started = run.time
        self._pending: dict[str, str] = {}

    def start(self, step: int) -> None:
        self._started = self._run.time

    def summary(self, split: str, summary: Summary) -> None:
        """Very short passes would flood the output, so after the first lines most are skipped."""
        self._pending.pop(split, None)
        self._pending[split] = _printable(summary_line(split, summary))
        allowance = (self._run.time - self._started) / _SECONDS_BETWEEN_LINES * 2
        if self._summaries_shown < _SUMMARIES_BEFORE_THINNING + allowance or split == "test":
            self._show_summaries()

    def end(self, status: str) -> None:
        self._show_summaries()

    def _show_summaries(self) -> None:
        for line in self._pending.values():
            self._print(line)
        self._summaries_shown += len(self._pending)
        self._pending.clear()

    def _print(self, line: str) -> None:
        print(f"{self._name}  {line}", flush=True)


class Lines(_Display):
    """Prints a line of progress now and then, for a log file or a pipe."""

    def __init__(self, run: RunView, every: Span | None) -> None:
        super().__init__(run, every or Span("1 second"))
        self._gap = _SECONDS_BETWEEN_LINES if every is None else 0
        self._next_line = 0.0

    def report(self, split: str, rows: Rows) -> None:
        if split != "train" or not len(rows):
            return
        run, stats = self._run, self._stats
        stats.add(rows)
        if run.time >= self._next_line:
            self._next_line = run.time + self._gap
            where = position(rows["epoch"][-1], rows["step"][-1])
            self._print(f"{stats.done:<5.0%}  {where}  {stats.describe()}  {stats.time_left()}")


class Bar(_Display):
    """Draws a live progress bar on a terminal."""

    def __init__(self, run: RunView, every: Span | None) -> None:
        super().__init__(run, every or Span("0.5 seconds"))
        self._console = Console()
        self._live: Live | None = None

    def report(self, split: str, rows: Rows) -> None:
        if split != "train" or not len(rows):
            return
        self._stats.add(rows)
        if self._live is None:
            # Drawn from here and not by a thread, which would compete with training.
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(self._render(), refresh=True)

    def summary(self, split: str, summary: Summary) -> None:
        if split != "train" or "valid" not in self._run.data.sizes:
            super().summary(split, summary)

    def pause(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def end(self, status: str) -> None:
        self.pause()
        super().end(status)

    def _render(self) -> Group:
        run, stats = self._run, self._stats
        heading = Table.grid(
            Column(max_width=_LONGEST_NAME, no_wrap=True),
            Column(no_wrap=True),
            Column(ratio=1),
            Column(no_wrap=True),
            padding=(0, 2),
            expand=True,
        )
        heading.add_row(
            Text(self._name, style="bold"),
            position(run.epoch, run.step),
            ProgressBar(total=1.0, completed=stats.done),
            f"{stats.done:.0%}  {stats.time_left()}",
        )
        return Group(heading, Text(stats.describe(), no_wrap=True, overflow="ellipsis"))

    def _print(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)
