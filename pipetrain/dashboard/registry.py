"""The runs and sweeps that the page may ask about. The dashboard opens nothing else."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import TypeVar

from pipetrain.api.errors import InputError
from pipetrain.dashboard.discovery import MAX_FOLDERS, FolderScanner
from pipetrain.dashboard.run_entry import RunEntry
from pipetrain.records.paths import SWEEP_FILE, TAGS_FILE
from pipetrain.records.sweep import SweepState, read_sweep
from pipetrain.records.tags import TagsAndNote, read_tags

T = TypeVar("T")

_SECONDS_PER_REFRESH = 1.5


class NotFound(InputError):
    """The page asked about something that is not in the registry."""


@dataclass(eq=False)
class SweepEntry:
    """A sweep with its runs, or else with the `problem` that keeps it from being read."""

    key: str
    path: Path
    sweep_state: SweepState | None = None
    tagged: TagsAndNote = field(default_factory=TagsAndNote)
    problem: str | None = None
    runs: list[RunEntry] = field(default_factory=list)
    version: int = 0
    _stamp: object = None

    def refresh(self, follows_links: bool) -> None:
        files = [self.path / SWEEP_FILE, self.path / TAGS_FILE]
        before = (self.sweep_state, self.tagged, self.problem)
        try:
            if not follows_links and any(map(Path.is_symlink, files)):
                raise InputError(f"{self.path} holds a link, and the dashboard follows none")
            stamp = [
                (file.stat().st_mtime_ns, file.stat().st_ino) for file in files if file.exists()
            ]
            # A running sweep's file does not change when it is killed.
            if stamp != self._stamp or (self.sweep_state and self.sweep_state.status == "running"):
                self.sweep_state, self.tagged = read_sweep(self.path), read_tags(self.path)
                self.problem, self._stamp = None, stamp
        except (InputError, OSError) as error:
            self.sweep_state, self.problem, self._stamp = None, str(error), None
        self.version += before != (self.sweep_state, self.tagged, self.problem)

    def hide_tests(self) -> None:
        """Only the winner has test scores, so that nobody chooses among trials by them."""
        state = self.sweep_state
        winners = [trial for trial in state.trials if trial.number == state.winner] if state else []
        shown = {run.name for trial in winners for run in trial.runs}
        for entry in self.runs:
            entry.hides_test = entry.path.name not in shown


class Registry:
    """Finds the runs under `root`. With no root, it holds only those that are added to it."""

    def __init__(self, root: Path | None) -> None:
        self.root = root
        self.runs: dict[str, RunEntry] = {}
        self.sweeps: dict[str, SweepEntry] = {}
        self.notes: list[str] = []
        self._scanner = None if root is None else FolderScanner(root)
        self._lock = Lock()

    def refresh(self, sweep_key: str | None = None) -> list[RunEntry]:
        """Updates and returns a sweep's runs, or those of no sweep. Some may not be read yet."""
        with self._lock:
            self._discover()
            for sweep in self.sweeps.values():
                sweep.refresh(follows_links=self.root is None)
                sweep.hide_tests()
            in_sweeps = {entry.key for sweep in self.sweeps.values() for entry in sweep.runs}
            alone = [entry for key, entry in self.runs.items() if key not in in_sweeps]
            entries = alone if sweep_key is None else self.sweep(sweep_key).runs
        deadline = time.monotonic() + _SECONDS_PER_REFRESH
        for entry in entries:
            if entry.version or self.root is None or time.monotonic() < deadline:
                entry.refresh()
        return entries

    def _discover(self) -> None:
        if self._scanner is None or (root := self.root) is None:
            return
        kinds = self._scanner.find()
        self.runs = {
            key: self.runs.get(key) or RunEntry(key, root / key, follows_links=False)
            for key, kind in kinds.items()
            if kind == "run"
        }
        self.sweeps = {
            key: self.sweeps.get(key) or SweepEntry(key, root / key)
            for key, kind in kinds.items()
            if kind == "sweep"
        }
        members: dict[str, list[RunEntry]] = {key: [] for key in self.sweeps}
        if members:
            for key, entry in self.runs.items():
                members.get(str(PurePosixPath(key).parent.parent), []).append(entry)
        for key, sweep in self.sweeps.items():
            sweep.runs = members[key]
        too_many = f"Only the first {MAX_FOLDERS:,} folders were searched; name a narrower one."
        self.notes = [too_many] if self._scanner.is_truncated else []

    def run(self, key: str) -> RunEntry:
        """The run, brought up to date. Raises if it is unknown or cannot be read."""
        if key not in self.runs:
            self.refresh()
        entry = _look_up(self.runs, key, "run")
        entry.refresh()
        if entry.problem is not None:
            raise InputError(entry.problem)
        return entry

    def sweep(self, key: str) -> SweepEntry:
        return _look_up(self.sweeps, key, "sweep")

    def sweep_of(self, entry: RunEntry) -> SweepEntry | None:
        return next((sweep for sweep in self.sweeps.values() if entry in sweep.runs), None)


def _look_up(entries: Mapping[str, T], key: str, kind: str) -> T:
    if key not in entries:
        raise NotFound(f'There is no {kind} "{key}" here.')
    return entries[key]
