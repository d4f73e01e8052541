"""Follows a record as it grows, without holding its batches in memory."""

import bisect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import h5py

from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.records import hdf5, journal, reader
from pipetrain.records.record import SPLITS, TABLES, Record, joined

ReadRows = Callable[[int, int], Rows]
"""Gives the training rows from one place up to another, both counted from 0."""

_SMALL_TABLES = [name for name in TABLES if name not in SPLITS]
_LATEST_ROWS = 64


class FollowedRecord:
    """Its `record` has no samples, and of the batches only the latest few of training."""

    def __init__(self, path: Path) -> None:
        self.files = reader.record_files(path)
        self.record, self.steps = Record(), 0
        self.generation = 0
        """It changes when rows that were read before may have been replaced, as by a resume."""
        self._source: object = None
        self._published: tuple[object, dict[str, Any]] = (None, {})
        self._reached = 0
        self._first_rows: list[int] = []
        self._revisions: list[int] = []

    @contextmanager
    def opened(self) -> Iterator[ReadRows]:
        """Catch up. The rows are read from that same file, whatever happens to its name."""
        stats, *journals = self.files
        with ExitStack() as stack:
            log = reader.open_journal(journals[0], stack) if journals else None
            try:
                if log is not None and not self._is_superseded(log):
                    yield self._follow(log)
                else:
                    yield self._load(stack.enter_context(stats.open("rb")), stack)
            except InputError:
                raise
            except hdf5.DAMAGE as error:
                self._source = None
                raise reader.damaged(stats, error) from None

    def _is_superseded(self, log: BinaryIO) -> bool:
        """A journal has the whole record. But a run that ends publishes before it removes that."""
        try:
            with self.files[0].open("rb") as file:
                if self._published[0] != (stamp := _stamp(file)):
                    self._published = stamp, hdf5.read_attributes(file)
            attributes = self._published[1]
            ahead: int = attributes["revision"] - journal.revisions(log).stop
        except hdf5.DAMAGE:
            return False
        return ahead > 0 or (ahead == 0 and attributes.get("status") != "running")

    def _begin(self, source: object) -> None:
        self.record, self.steps, self._source = Record(), 0, source
        self._reached, self._first_rows, self._revisions = 0, [], []
        self.generation += 1

    def _load(self, file: BinaryIO, stack: ExitStack) -> ReadRows:
        train = hdf5.own(stack.enter_context(h5py.File(file, "r"))["train"])
        if self._source != (stamp := _stamp(file)):
            self._begin(stamp)
            self.record, self.steps = hdf5.read(file, _SMALL_TABLES, False), len(train)
            reader.check_version(self.files[0], self.record.attributes.get("format_version"))
            self.record.attributes.pop("revision", None)
            self.record.tables["train"] = train[max(self.steps - _LATEST_ROWS, 0) :]
            reader.extend(self.record, ())
        return lambda start, stop: train[start:stop]

    def _follow(self, log: BinaryIO) -> ReadRows:
        # The file's own number too, as a new run in the same folder counts from 1 again.
        if self._source != (source := (journal.revisions(log).start, _stamp(log)[0])):
            self._begin(source)
        latest = [self.record.tables["train"]] if self.record.tables else []
        reader.extend(self.record, self._new_frames(log, latest))
        self.record.tables["train"] = joined(latest, TABLES["train"])[-_LATEST_ROWS:].copy()
        reader.check_version(self.files[0], self.record.attributes.get("format_version"))
        return partial(self._read_journal, log)

    def _new_frames(self, log: BinaryIO, latest: list[Rows]) -> Iterator[journal.Frame]:
        """Of the training rows it only notes where they lie, and keeps the `latest`."""
        base = journal.revisions(log).start
        for frame in journal.frames(log, after=self._reached):
            if frame.kind == "rows" and frame.key == "train" and len(frame.value):
                self._first_rows.append(self.steps)
                self._revisions.append(self._reached)
                self.steps += len(frame.value)
                latest[:] = [*latest[-_LATEST_ROWS:], frame.value[-_LATEST_ROWS:].copy()]
            elif frame.kind != "samples" and (frame.kind != "rows" or frame.key in _SMALL_TABLES):
                yield frame
            self._reached = base + log.tell()

    def _read_journal(self, log: BinaryIO, start: int, stop: int) -> Rows:
        blocks = []
        first = max(bisect.bisect_right(self._first_rows, start) - 1, 0)
        for at in range(first, bisect.bisect_left(self._first_rows, stop)):
            frame = next(journal.frames(log, after=self._revisions[at]), None)
            if frame is None:
                raise OSError("the journal has lost rows")
            offset = self._first_rows[at]
            blocks.append(frame.value[max(start - offset, 0) : stop - offset])
        return joined(blocks, TABLES["train"])


def _stamp(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_mtime_ns, status.st_size
