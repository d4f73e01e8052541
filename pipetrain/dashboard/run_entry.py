"""The dashboard's cached view of one run, which is read again only when its files change."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import RLock

from pipetrain.analysis.findings import failures
from pipetrain.analysis.overview import Overview, overviews
from pipetrain.analysis.run.scores import scores
from pipetrain.analysis.run.weights import last_weights, selected_weights
from pipetrain.analysis.selection import hide_test, tags_or_error
from pipetrain.api.errors import InputError
from pipetrain.records.following import FollowedRecord, ReadRows
from pipetrain.records.paths import SPLITS_FILE, TAGS_FILE
from pipetrain.records.reader import read_record
from pipetrain.records.record import Record
from pipetrain.records.run import Run, is_being_written, record_of

# Findings need all of a run's rows in memory.
_MAX_STEPS_ANALYSED = 500_000
_MIN_SECONDS_BETWEEN_FINDINGS, _SHARE_OF_TIME = 3.0, 0.02


class RunEntry:
    """Has a `run` and an `overview`, or a `problem` if the run cannot be read."""

    run: Run
    """Its record holds only the latest batches."""
    overview: Overview

    def __init__(self, key: str, path: Path, follows_links: bool) -> None:
        self.key, self.path, self.followed = key, path, FollowedRecord(path)
        self.problem: str | None = None
        self.version = 0
        """0 until the run has been read. It changes whenever the run does."""
        self.hides_test = self.analyses_any_length = False
        self._follows_links, self._lock = follows_links, RLock()
        self._files = [
            *map(str, self.followed.files),
            f"{path}/{TAGS_FILE}",
            f"{path}/{SPLITS_FILE}",
        ]
        self._state: object = None
        self._analysed: tuple[object, Overview] | None = None
        self._next_analysis, self._has_stale_findings = 0.0, False

    @property
    def is_analysed(self) -> bool:
        return self.analyses_any_length or self.followed.steps <= _MAX_STEPS_ANALYSED

    def refresh(self) -> None:
        with self._lock:
            state = [*map(_stamp, self._files), self._status(), self.hides_test]
            if state == self._state and not (self._has_stale_findings and self._is_due()):
                return
            try:
                self._read()
                self.problem = None
            except Exception as error:  # One damaged run must not take down the others.
                is_expected = isinstance(error, InputError)
                self.problem = (
                    str(error) if is_expected else f"{self.path}: it cannot be read ({error!r})"
                )
            self._state = [*state[:-2], self._status(), self.hides_test]
            self.version = max(self.version + 1, time.time_ns() // 1000)

    @contextmanager
    def rows(self) -> Iterator[ReadRows]:
        with self._lock:
            self._refuse_links()
            with self.followed.opened() as read:
                yield read

    def read_anew(self, with_batches: bool) -> Record:
        """The record from disk: with all its batches, or else with its per-sample tables."""
        self._refuse_links()
        record = read_record(self.path, with_samples=not with_batches, with_batches=with_batches)
        if self.hides_test:
            hide_test(record)
        return record

    def _refuse_links(self) -> None:
        if self._follows_links:
            return
        for file in self._files:
            if Path(file).is_symlink():
                raise InputError(f"{file} is a link, and the dashboard follows none")

    def _status(self) -> str | None:
        record = self.followed.record
        status: str | None = record.attributes.get("status")
        is_dead = status == "running" and not is_being_written(record, self.followed.files)
        return "killed" if is_dead else status

    def _read(self) -> None:
        for _ in range(2):  # A run that seems dead may have ended normally just now.
            with self.rows():
                if (status := self._status()) != "killed":
                    break
        record = self.followed.record
        attributes = record.attributes | {"status": status}
        record = Record(attributes, dict(record.tables), list(record.events), dict(record.arrays))
        if self.hides_test:
            hide_test(record)
        run = Run(self.followed.files[0], record)
        self.run, self.overview = run, self._overview(run)

    def _is_due(self) -> bool:
        return time.monotonic() >= self._next_analysis

    def _overview(self, run: Run) -> Overview:
        """A live run's findings are recomputed only now and then, to leave the CPU to training."""
        record, steps, tagged = record_of(run), self.followed.steps, tags_or_error(run)
        phase = (run.status, self.followed.generation, self.hides_test, steps > 0)
        self._has_stale_findings = True
        if self._analysed is None or self._analysed[0] != phase or self._is_due():
            started = time.monotonic()
            self._analysed, self._has_stale_findings = (phase, self._analyse(run)), False
            pause = (time.monotonic() - started) / _SHARE_OF_TIME
            self._next_analysis = started + max(_MIN_SECONDS_BETWEEN_FINDINGS, pause)
        latest = record.tables["train"][-1:]
        return replace(
            self._analysed[1],
            name=self.key,
            steps=steps,
            epochs=int(latest["epoch"].max(initial=0)),
            samples=int(latest["samples"].max(initial=0)),
            seconds=max(self._analysed[1].seconds, float(latest["time"].max(initial=0))),
            metrics=scores(record),
            weights=selected_weights(record),
            last=last_weights(record),
            tags=tagged.tags,
            note=tagged.note,
        )

    def _analyse(self, run: Run) -> Overview:
        if self.is_analysed:
            record = self.read_anew(with_batches=True)
            record.attributes["status"] = run.status
            return overviews([Run(self.followed.files[0], record)])[0]
        [brief] = overviews([run])
        note = (
            f"A run of over {_MAX_STEPS_ANALYSED:,} steps is not analysed here. `pipetrain show` "
            "gives its findings and where its time went."
        )
        return replace(
            brief,
            findings=list(filter(None, [failures.failure(record_of(run))])),
            time_spent={},
            samples_per_second=None,
            notes=[*brief.notes, note],
        )


def _stamp(file: str) -> tuple[int, int, int] | None:
    try:
        status = os.lstat(file)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
