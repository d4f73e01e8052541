"""All the runs and sweeps that a page may ask about. Nothing else is ever opened."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import TypeVar

from pipetrain.api.errors import InputError
from pipetrain.dashboard.discovery import MOST_FOLDERS, Finder
from pipetrain.dashboard.entry import Entry
from pipetrain.records.paths import SWEEP_FILE, TAGS_FILE
from pipetrain.records.sweep import SweepState, read_sweep
from pipetrain.records.tags import TagsAndNote, read_tags

T = TypeVar("T")

_SECONDS_A_REFRESH = 1.5


class Unknown(InputError):
    """The page has asked about something that is not in the library."""


@dataclass(eq=False)
class SweepEntry:
    """A sweep with its runs, or else with the `problem` that keeps it from being read."""

    key: str
    path: Path
    sweep_state: SweepState | None = None
    marks: TagsAndNote = field(default_factory=TagsAndNote)
    problem: str | None = None
    runs: list[Entry] = field(default_factory=list)
    version: int = 0
    _stamp: object = None

    def refresh(self, follows_links: bool) -> None:
        files = [self.path / SWEEP_FILE, self.path / TAGS_FILE]
        before = (self.sweep_state, self.marks, self.problem)
        try:
            if not follows_links and any(map(Path.is_symlink, files)):
                raise InputError(f"{self.path} holds a link, and the dashboard follows none")
            stamp = [(it.stat().st_mtime_ns, it.stat().st_ino) for it in files if it.exists()]
            # A running sweep's file does not change when it is killed.
            if stamp != self._stamp or (self.sweep_state and self.sweep_state.status == "running"):
                self.sweep_state, self.marks = read_sweep(self.path), read_tags(self.path)
                self.problem, self._stamp = None, stamp
        except (InputError, OSError) as error:
            self.sweep_state, self.problem, self._stamp = None, str(error), None
        self.version += before != (self.sweep_state, self.marks, self.problem)

    def hide_tests(self) -> None:
        """Only the winner has test scores, so that nobody chooses among trials by them."""
        trials = self.sweep_state.trials if self.sweep_state else []
        winners = [it for it in trials if self.sweep_state and it.number == self.sweep_state.winner]
        shown = {run.name for trial in winners for run in trial.runs}
        for entry in self.runs:
            entry.hides_test = entry.path.name not in shown


class Library:
    """Of the runs under `root`, or with None of just those that are put into it."""

    def __init__(self, root: Path | None) -> None:
        self.root = root
        self.runs: dict[str, Entry] = {}
        self.sweeps: dict[str, SweepEntry] = {}
        self.notes: list[str] = []
        self._finder = None if root is None else Finder(root)
        self._lock = Lock()

    def refresh(self, sweep: str | None = None) -> list[Entry]:
        """Gives that sweep's runs, or else those of no sweep. Some may still wait to be read."""
        with self._lock:
            self._discover()
            for each in self.sweeps.values():
                each.refresh(follows_links=self.root is None)
                each.hide_tests()
            in_sweeps = {entry.key for each in self.sweeps.values() for entry in each.runs}
            alone = [entry for key, entry in self.runs.items() if key not in in_sweeps]
            entries = alone if sweep is None else self.sweep(sweep).runs
        deadline = time.monotonic() + _SECONDS_A_REFRESH
        for entry in entries:
            if entry.version or self.root is None or time.monotonic() < deadline:
                entry.refresh()
        return entries

    def _discover(self) -> None:
        if self._finder is None or (root := self.root) is None:
            return
        found = self._finder.find()
        self.runs = {
            key: self.runs.get(key) or Entry(key, root / key, follows_links=False)
            for key, kind in found.items()
            if kind == "run"
        }
        self.sweeps = {
            key: self.sweeps.get(key) or SweepEntry(key, root / key)
            for key, kind in found.items()
            if kind == "sweep"
        }
        members: dict[str, list[Entry]] = {key: [] for key in self.sweeps}
        for key, entry in self.runs.items() if members else ():
            members.get(str(PurePosixPath(key).parent.parent), []).append(entry)
        for key, each in self.sweeps.items():
            each.runs = members[key]
        too_many = f"Only the first {MOST_FOLDERS:,} folders were searched; name a narrower one."
        self.notes = [too_many] * self._finder.is_cut_short

    def run(self, key: str) -> Entry:
        """Up to date, and readable."""
        if key not in self.runs:
            self.refresh()
        entry = _known(self.runs, key, "run")
        entry.refresh()
        if entry.problem is not None:
            raise InputError(entry.problem)
        return entry

    def sweep(self, key: str) -> SweepEntry:
        return _known(self.sweeps, key, "sweep")

    def sweep_of(self, entry: Entry) -> SweepEntry | None:
        return next((each for each in self.sweeps.values() if entry in each.runs), None)


def _known(entries: Mapping[str, T], key: str, kind: str) -> T:
    if key not in entries:
        raise Unknown(f'There is no {kind} "{key}" here.')
    return entries[key]
