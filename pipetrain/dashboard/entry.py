"""One run as the dashboard knows it: read again only when its files have changed."""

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
_MOST_STEPS_EXAMINED = 500_000
_LEAST_SECONDS_BETWEEN_FINDINGS, _SHARE_OF_TIME = 3.0, 0.02


class Entry:
    """If the run cannot be read it has a `problem`, and else a `run` and an `overview`."""

    run: Run
    """With only its latest batches."""
    overview: Overview

    def __init__(self, key: str, path: Path, follows_links: bool) -> None:
        self.key, self.path, self.followed = key, path, FollowedRecord(path)
        self.problem: str | None = None
        self.version = 0
        """It is 0 until the run has been read, and changes whenever the run does."""
        self.hides_test = self.examines_any_length = False
        self._follows_links, self._lock = follows_links, RLock()
        self._files = [
            *map(str, self.followed.files),
            f"{path}/{TAGS_FILE}",
            f"{path}/{SPLITS_FILE}",
        ]
        self._state: object = None
        self._examined: tuple[object, Overview] | None = None
        self._examine_at, self._is_behind = 0.0, False

    @property
    def is_examined(self) -> bool:
        return self.examines_any_length or self.followed.steps <= _MOST_STEPS_EXAMINED

    def refresh(self) -> None:
        with self._lock:
            state = [*map(_stamp, self._files), self._status(), self.hides_test]
            if state == self._state and not (self._is_behind and self._is_due()):
                return
            try:
                self._read()
                self.problem = None
            except Exception as error:  # Whatever is wrong with one run must spare the others.
                known = isinstance(error, InputError)
                self.problem = (
                    str(error) if known else f"{self.path}: it cannot be read ({error!r})"
                )
            self._state = [*state[:-2], self._status(), self.hides_test]
            self.version = max(self.version + 1, time.time_ns() // 1000)

    @contextmanager
    def rows(self) -> Iterator[ReadRows]:
        with self._lock:
            self._refuse_links()
            with self.followed.opened() as read:
                yield read

    def whole(self, with_batches: bool) -> Record:
        """Read anew: with all of its batches, or else with its samples."""
        self._refuse_links()
        record = read_record(self.path, with_samples=not with_batches, with_batches=with_batches)
        if self.hides_test:
            hide_test(record)
        return record

    def _refuse_links(self) -> None:
        for file in () if self._follows_links else self._files:
            if Path(file).is_symlink():
                raise InputError(f"{file} is a link, and the dashboard follows none")

    def _status(self) -> str | None:
        record = self.followed.record
        status: str | None = record.attributes.get("status")
        is_dead = status == "running" and not is_being_written(record, self.followed.files)
        return "killed" if is_dead else status

    def _read(self) -> None:
        for _ in range(2):  # A run that seems dead may have ended in good order just now.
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
        return time.monotonic() >= self._examine_at

    def _overview(self, run: Run) -> Overview:
        """A live run's findings are worked out only now and then, to leave it the cores."""
        record, steps, marks = record_of(run), self.followed.steps, tags_or_error(run)
        phase = (run.status, self.followed.generation, self.hides_test, steps > 0)
        self._is_behind = True
        if self._examined is None or self._examined[0] != phase or self._is_due():
            started = time.monotonic()
            self._examined, self._is_behind = (phase, self._examine(run)), False
            pause = (time.monotonic() - started) / _SHARE_OF_TIME
            self._examine_at = started + max(_LEAST_SECONDS_BETWEEN_FINDINGS, pause)
        latest = record.tables["train"][-1:]
        return replace(
            self._examined[1],
            name=self.key,
            steps=steps,
            epochs=int(latest["epoch"].max(initial=0)),
            samples=int(latest["samples"].max(initial=0)),
            seconds=max(self._examined[1].seconds, float(latest["time"].max(initial=0))),
            metrics=scores(record),
            weights=selected_weights(record),
            last=last_weights(record),
            tags=marks.tags,
            note=marks.note,
        )

    def _examine(self, run: Run) -> Overview:
        if self.is_examined:
            record = self.whole(with_batches=True)
            record.attributes["status"] = run.status
            return overviews([Run(self.followed.files[0], record)])[0]
        [brief] = overviews([run])
        note = (
            f"A run of over {_MOST_STEPS_EXAMINED:,} steps is not examined here. `pipetrain show` "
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
