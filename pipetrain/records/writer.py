"""Writing a record that no crash can corrupt.

Additions go to the journal. stats.h5 is never changed: it is built anew and renamed into place.
Windows refuses that while a reader has the file open, and the journal then stays ahead of it.
"""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.records import hdf5, journal
from pipetrain.records.paths import JOURNAL_FILE, STATS_FILE
from pipetrain.records.process import this_process
from pipetrain.records.reader import latest_revision, read_record
from pipetrain.records.record import FORMAT_VERSION, TABLES, Record, columns_of
from pipetrain.toolkit import atomic_write
from pipetrain.toolkit.disk_errors import FileInUse, retry_while_in_use
from pipetrain.toolkit.files import sync

_MIN_SECONDS_BETWEEN_PUBLISHES = 5.0
_SHARE_FOR_PUBLISHING = 0.004
_SLACK_BYTES = 1 << 20
# HDF5 describes a table's columns in at most 64 KiB, at a cost for each beyond its name.
_DESCRIPTION_BYTES, _BYTES_PER_COLUMN = 65_000, 60


class Writer:
    """Appends to a run's record, starting from `record`. The caller holds the folder's lock."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder = folder
        self.is_published = False
        """Whether stats.h5 could be replaced the last time that it was due."""
        self._stats_path = folder / STATS_FILE
        self._journal_path = folder / JOURNAL_FILE
        self._journal_lock = Lock()
        self._waiting: deque[bytes] = deque()
        self._waiting_arrays: dict[str, bytes] = {}
        self.counts = dict.fromkeys(TABLES, 0)
        """The rows of each table, those not yet flushed included."""
        self._columns = {name: dict.fromkeys(columns) for name, columns in TABLES.items()}
        for table, rows in record.tables.items():
            self._count(table, rows)

        writer_attributes = {
            "format_version": FORMAT_VERSION,
            "status": "running",
            "process": this_process(),
        }
        frames = journal.record_frames(
            replace(record, attributes=record.attributes | writer_attributes)
        )
        self._write_journal(latest_revision(folder) + 1, frames)
        self._base, self._compaction_due = 0, 0.0
        self._open_journal()
        try:
            self._publish()
        except BaseException:
            self._journal.close()
            raise

    def append(self, table: str, rows: Rows) -> None:
        frame = journal.rows_frame(table, rows)
        self._count(table, rows)
        self._waiting.append(frame)

    def event(self, kind: str, step: int, time: float, **detail: Any) -> None:
        event = {"step": step, "time": time, "kind": kind, "detail": detail}
        self._waiting.append(journal.event_frame(event))

    def set(self, **attributes: Any) -> None:
        self._waiting.append(journal.attributes_frame(attributes))

    def put_array(self, key: str, step: int, array: ArrayLike) -> None:
        """Store an array of numbers, in place of any earlier one under this key."""
        self._waiting_arrays[key] = journal.array_frame(key, step, np.asarray(array))

    def put_samples(self, key: str, step: int, rows: Rows) -> None:
        """Store a table under /samples, in place of any earlier one under this key."""
        self._waiting_arrays[f"/samples/{key}"] = journal.samples_frame(key, step, rows)

    def write_now(self, events: Iterable[Mapping[str, Any]], **attributes: Any) -> None:
        """Writes just these to the journal at once. It is the only thread-safe method."""
        with self._journal_lock:
            for frame in (*map(journal.event_frame, events), journal.attributes_frame(attributes)):
                self._write(frame)

    def flush(self) -> None:
        """Make everything so far safe from a kill, and publish stats.h5 if that is due."""
        with self._journal_lock:
            self._write_waiting()
            if self._end > self._max_bytes and monotonic() >= self._compaction_due:
                self._compact()
            if monotonic() >= self._publish_due:
                self._publish()

    def sync(self) -> None:
        """Make everything so far safe from a power cut."""
        self.flush()
        sync(self._journal)

    def close(self, status: str) -> None:
        """Publish with a final status. If that cannot be done, the run has failed.

        The error is then raised, unless the status was "failed" and so has an error already.
        """
        if self._journal.closed:
            return
        with self._journal_lock, self._journal:
            try:
                self._write_waiting()
                # The status goes to the journal only if publishing fails. Otherwise a kill
                # could leave a finished run with a stale stats.h5.
                self._publish(status=status)
                if not self.is_published:
                    self._write(journal.attributes_frame({"status": status}))
                    sync(self._journal)
                    return
            except OSError:
                with suppress(OSError):
                    self._write(journal.attributes_frame({"status": "failed"}))
                if status != "failed":
                    raise
                return
        _remove(self._journal_path)

    def _count(self, table: str, rows: Rows) -> None:
        columns = self._columns[table] | dict.fromkeys(columns_of(rows))
        if sum(len(name.encode()) + _BYTES_PER_COLUMN for name in columns) > _DESCRIPTION_BYTES:
            raise InputError(
                f"/{table} would have {len(columns)} columns, and HDF5 holds about 800 with "
                "short names; record fewer values"
            )
        self._columns[table] = columns
        self.counts[table] += len(rows)

    def _write_waiting(self) -> None:
        self._waiting.extend(self._waiting_arrays.values())
        self._waiting_arrays.clear()
        while self._waiting:
            self._write(self._waiting[0])
            self._waiting.popleft()

    def _write(self, frame: bytes) -> None:
        # Seek first, to overwrite what an earlier, failed write may have left.
        self._journal.seek(self._end)
        rest = memoryview(frame)
        while rest:
            rest = rest[self._journal.write(rest) :]
        self._end += len(frame)

    def _write_journal(self, base: int, frames: Iterable[bytes]) -> None:
        with atomic_write(self._journal_path) as file:
            file.write(journal.header(base))
            file.writelines(frames)

    def _open_journal(self) -> None:
        self._journal = self._journal_path.open("r+b", buffering=0)
        span = journal.revisions(self._journal)
        if span.start != self._base:
            self._base, self._end = span.start, len(span)
            # Compacting once it has doubled keeps the cost in proportion to what is written.
            self._max_bytes = 2 * self._end + _SLACK_BYTES

    def _compact(self) -> None:
        started = monotonic()
        try:
            self._journal.close()  # Windows would not replace it otherwise.
            with closing(self._frames()) as frames:
                self._write_journal(self._base + self._end + 1, journal.compacted(frames))
        except FileInUse:
            self._compaction_due = _next_due(started)
        finally:
            self._open_journal()

    def _publish(self, **attributes: Any) -> None:
        started = monotonic()
        shapes = {name: (self.counts[name], self._columns[name]) for name in TABLES}
        attributes["revision"] = self._base + self._end
        self.is_published = False
        with suppress(FileInUse):
            with closing(self._frames()) as frames, atomic_write(self._stats_path) as file:
                hdf5.write(file, frames, shapes, attributes)
            self.is_published = True
        self._publish_due = _next_due(started)

    def _frames(self) -> Generator[journal.Frame]:
        """The file is closed after the last, in time for it to be replaced."""
        with self._journal_path.open("rb") as file:
            yield from journal.whole_frames(file, self._end)


def publish_journal(folder: Path) -> bool:
    """Bring an ended run's stats.h5 up to date with any journal. False if it is in use."""
    journal_path = folder / JOURNAL_FILE
    if not journal_path.exists():
        return True
    record = read_record(folder)
    shapes = {name: (len(rows), columns_of(rows)) for name, rows in record.tables.items()}
    writer_attributes = {"revision": latest_revision(folder)}
    try:
        with atomic_write(folder / STATS_FILE) as file:
            hdf5.write(file, journal.parts(record), shapes, writer_attributes)
    except FileInUse:
        return False
    _remove(journal_path)
    return True


def _remove(journal_path: Path) -> None:
    with suppress(PermissionError):  # A reader has it open. stats.h5 has all that it holds.
        retry_while_in_use(journal_path.unlink, seconds=1)


def _next_due(started: float) -> float:
    """When a job that began at `started`, and has just ended, may be done again."""
    ended = monotonic()
    return ended + max(_MIN_SECONDS_BETWEEN_PUBLISHES, (ended - started) / _SHARE_FOR_PUBLISHING)
