"""A sweep's progress on stderr: a live leaderboard on a terminal, and otherwise plain lines."""

import time
from collections.abc import Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from pipetrain.analysis.formatting import duration, number, printable
from pipetrain.analysis.run.options import option_text
from pipetrain.records.sweep import SweepState, Trial, TrialRun

_MAX_TRIALS_SHOWN = 8
_REFRESH_SECONDS = 0.25


class Display:
    """Shows a sweep stage by stage. A stage is a set of jobs that are submitted together."""

    def __init__(self, sweep_state: SweepState) -> None:
        self._sweep_state = sweep_state
        self._console = Console(stderr=True)
        self._is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._live: Live | None = None
        self._done, self._count, self._has_shown_notes = 0, 0, False
        self._leader: Trial | None = None
        self._started_at, self._drawn_at = time.monotonic(), 0.0

    def start_stage(self, title: str, count: int) -> None:
        self._done, self._count = 0, count
        self._find_leader(self._sweep_state.trials)
        self.say(title)

    def trial_ended(self, trial: Trial) -> None:
        """All of the trial's runs in this stage have ended."""
        if self._leader is trial:
            self._find_leader(self._sweep_state.trials)
        else:
            self._find_leader([trial, self._leader or trial])

    def _find_leader(self, trials: Sequence[Trial]) -> None:
        best = min(trials, key=self._sweep_state.rank_key)
        self._leader = best if best.mean is not None else None

    def run_ended(self, trial: Trial, run: TrialRun) -> None:
        self._done += 1
        start = f"  {self._done}/{self._count}  {run.name}"
        if run.cause:
            self.say(f"{start} failed: {run.cause}")
        elif not self._is_live:
            lead = f"  (trial {self._leader.number} leads)" if self._leader else ""
            score = f"{self._sweep_state.monitor} {number(run.scores[-1])}"
            self.say(f"{start}  {score}  {_options_text(trial)}".rstrip() + lead)

    def show_notes(self, lines: Sequence[str]) -> None:
        """Show only the first run's notes, since the other runs' would be much the same."""
        if lines and not self._has_shown_notes:
            self._has_shown_notes = True
            for line in dict.fromkeys(lines):
                self.say(line)

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)

    def refresh(self) -> None:
        if not self._is_live or time.monotonic() - self._drawn_at < _REFRESH_SECONDS:
            return
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(self._render(), refresh=True)
        self._drawn_at = time.monotonic()

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()

    def _render(self) -> Group:
        heading = Table.grid(Column(ratio=1), Column(no_wrap=True), padding=(0, 2), expand=True)
        heading.add_row(
            ProgressBar(total=self._count, completed=self._done),
            f"{self._done} of {self._count} runs  {duration(time.monotonic() - self._started_at)}",
        )
        sweep_state = self._sweep_state
        titles = ("trial", sweep_state.monitor, "after")
        table = Table(
            *(Column(Text(title), no_wrap=True) for title in titles), box=None, expand=True
        )
        table.add_column("options", no_wrap=True, ratio=1)
        for trial in sweep_state.leaderboard()[:_MAX_TRIALS_SHOWN]:
            if trial.mean is not None:
                cells = (
                    str(trial.number),
                    number(trial.mean),
                    sweep_state.stage_of(trial),
                    _options_text(trial),
                )
                table.add_row(*map(Text, cells))
        return Group(heading, table)


def _options_text(trial: Trial) -> str:
    return printable(
        " ".join(f"{key}={option_text(value)}" for key, value in trial.options.items())
    )
