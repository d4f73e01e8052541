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
"""Reads the training rows from a start index up to a stop index."""

_SMALL_TABLES = [name for name in TABLES if name not in SPLITS]
_LATEST_ROWS = 64


class FollowedRecord:
    """`record` has no per-sample tables, and of the batches only the latest training rows."""

    def __init__(self, path: Path) -> None:
        self.files = reader.record_files(path)
        self.record, self.steps = Record(), 0
        self.generation = 0
        """Changes whenever rows that were read earlier may have been replaced, as by a resume."""
        self._source: object = None
        self._published: tuple[object, dict[str, Any]] = (None, {})
        self._revision = 0
        self._first_rows: list[int] = []
        self._revisions: list[int] = []

    @contextmanager
    def opened(self) -> Iterator[ReadRows]:
        """Updates `record`, and yields a reader of the same open file, even if that is replaced."""
        stats, *journals = self.files
        with ExitStack() as stack:
            journal_file = reader.open_journal(journals[0], stack) if journals else None
            try:
                if journal_file is not None and not self._is_superseded(journal_file):
                    yield self._follow(journal_file)
                else:
                    yield self._load(stack.enter_context(stats.open("rb")), stack)
            except InputError:
                raise
            except hdf5.DAMAGE as error:
                self._source = None
                raise reader.damaged(stats, error) from None

    def _is_superseded(self, journal_file: BinaryIO) -> bool:
        """Whether stats.h5 is ahead: a run that ends publishes before it removes its journal."""
        try:
            with self.files[0].open("rb") as file:
                if self._published[0] != (stamp := _file_stamp(file)):
                    self._published = stamp, hdf5.read_attributes(file)
            attributes = self._published[1]
            ahead: int = attributes["revision"] - journal.revisions(journal_file).stop
        except hdf5.DAMAGE:
            return False
        return ahead > 0 or (ahead == 0 and attributes.get("status") != "running")

    def _reset(self, source: object) -> None:
        self.record, self.steps, self._source = Record(), 0, source
        self._revision, self._first_rows, self._revisions = 0, [], []
        self.generation += 1

    def _load(self, file: BinaryIO, stack: ExitStack) -> ReadRows:
        train = hdf5.require_internal(stack.enter_context(h5py.File(file, "r"))["train"])
        if self._source != (stamp := _file_stamp(file)):
            self._reset(stamp)
            self.record, self.steps = hdf5.read(file, _SMALL_TABLES, False), len(train)
            reader.check_version(self.files[0], self.record.attributes.get("format_version"))
            self.record.attributes.pop("revision", None)
            self.record.tables["train"] = train[max(self.steps - _LATEST_ROWS, 0) :]
            reader.extend(self.record, ())
        return lambda start, stop: train[start:stop]

    def _follow(self, journal_file: BinaryIO) -> ReadRows:
        # The inode is needed too, since a new run in the same folder counts revisions from 1.
        if self._source != (
            source := (journal.revisions(journal_file).start, _file_stamp(journal_file)[0])
        ):
            self._reset(source)
        latest = [self.record.tables["train"]] if self.record.tables else []
        reader.extend(self.record, self._new_frames(journal_file, latest))
        self.record.tables["train"] = joined(latest, TABLES["train"])[-_LATEST_ROWS:].copy()
        reader.check_version(self.files[0], self.record.attributes.get("format_version"))
        return partial(self._read_journal, journal_file)

    def _new_frames(self, journal_file: BinaryIO, latest: list[Rows]) -> Iterator[journal.Frame]:
        """The unread frames but for batches. Training rows are indexed, and the `latest` kept."""
        base = journal.revisions(journal_file).start
        for frame in journal.frames(journal_file, after=self._revision):
            if frame.kind == "rows" and frame.key == "train" and len(frame.value):
                self._first_rows.append(self.steps)
                self._revisions.append(self._revision)
                self.steps += len(frame.value)
                latest[:] = [*latest[-_LATEST_ROWS:], frame.value[-_LATEST_ROWS:].copy()]
            elif frame.kind != "samples" and (frame.kind != "rows" or frame.key in _SMALL_TABLES):
                yield frame
            self._revision = base + journal_file.tell()

    def _read_journal(self, journal_file: BinaryIO, start: int, stop: int) -> Rows:
        blocks = []
        first = max(bisect.bisect_right(self._first_rows, start) - 1, 0)
        for index in range(first, bisect.bisect_left(self._first_rows, stop)):
            frame = next(journal.frames(journal_file, after=self._revisions[index]), None)
            if frame is None:
                raise OSError("the journal has lost rows")
            offset = self._first_rows[index]
            blocks.append(frame.value[max(start - offset, 0) : stop - offset])
        return joined(blocks, TABLES["train"])


def _file_stamp(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_mtime_ns, status.st_size
