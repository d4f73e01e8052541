"""Writing a record that no crash can corrupt.

Additions go to the journal. stats.h5 is never changed: it is built anew and renamed into place.
"""

import os
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.stats import hdf5, journal
from pipetrain.stats.files import atomic
from pipetrain.stats.process import this_process
from pipetrain.stats.reader import latest_revision
from pipetrain.stats.record import (
    FORMAT_VERSION,
    JOURNAL_FILE,
    STATS_FILE,
    TABLES,
    Record,
    columns_of,
)

_LEAST_SECONDS_BETWEEN_PUBLISHES = 5.0
_SHARE_FOR_PUBLISHING = 0.004
# HDF5 describes a table's columns in at most 64 KiB, at a cost for each beyond its name.
_DESCRIPTION_BYTES, _BYTES_A_COLUMN = 65_000, 60


class Writer:
    """One attempt at a run, going on from `record`. The caller holds the folder's lock."""

    def __init__(self, folder: Path, record: Record) -> None:
        self._stats_path = folder / STATS_FILE
        self._journal_path = folder / JOURNAL_FILE
        self._base = latest_revision(folder) + 1
        self._waiting: deque[bytes] = deque()
        self._counts = dict.fromkeys(TABLES, 0)
        self._columns = {name: dict.fromkeys(columns) for name, columns in TABLES.items()}
        for table, rows in record.tables.items():
            self._count(table, rows)

        own = {"format_version": FORMAT_VERSION, "status": "running", "process": this_process()}
        with atomic(self._journal_path) as file:
            file.write(journal.header(self._base))
            for frame in journal.record_frames(replace(record, attributes=record.attributes | own)):
                file.write(frame)
            self._end = file.tell()
        self._publish()
        self._journal = self._journal_path.open("r+b", buffering=0)

    @property
    def counts(self) -> dict[str, int]:
        """The rows of each table, those not yet flushed included."""
        return dict(self._counts)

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
        self._waiting.append(journal.array_frame(key, step, np.asarray(array)))

    def flush(self) -> None:
        """Make everything so far safe from a kill, and publish stats.h5 if that is due."""
        self._write_waiting()
        if monotonic() >= self._publish_due:
            self._publish()

    def sync(self) -> None:
        """Make everything so far safe from a power cut."""
        self.flush()
        os.fsync(self._journal.fileno())

    def close(self, status: str) -> None:
        """Publish with a final status. If that cannot be done, the run has failed.

        The error is then raised, unless the status was "failed" and so has an error already.
        """
        if self._journal.closed:
            return
        with self._journal:
            try:
                self._write_waiting()
                # Only the published file may say "finished", for nothing publishes after that.
                self._publish(status=status)
            except OSError:
                with suppress(OSError):
                    self._write(journal.attributes_frame({"status": "failed"}))
                if status != "failed":
                    raise
                return
        self._journal_path.unlink()

    def _count(self, table: str, rows: Rows) -> None:
        columns = self._columns[table] | dict.fromkeys(columns_of(rows))
        if sum(len(name.encode()) + _BYTES_A_COLUMN for name in columns) > _DESCRIPTION_BYTES:
            raise InputError(
                f"/{table} would have {len(columns)} columns, and HDF5 holds about 800 with "
                "short names; record fewer values"
            )
        self._columns[table] = columns
        self._counts[table] += len(rows)

    def _write_waiting(self) -> None:
        while self._waiting:
            self._write(self._waiting[0])
            self._waiting.popleft()

    def _write(self, frame: bytes) -> None:
        # After a write that failed part of the way, the next one goes over what it left.
        self._journal.seek(self._end)
        rest = memoryview(frame)
        while rest:
            rest = rest[self._journal.write(rest) :]
        self._end += len(frame)

    def _publish(self, **attributes: Any) -> None:
        started = monotonic()
        shapes = {name: (self._counts[name], self._columns[name]) for name in TABLES}
        attributes["revision"] = self._base + self._end
        with self._journal_path.open("rb") as source, atomic(self._stats_path) as file:
            hdf5.write(file, journal.frames(source), shapes, attributes)
        ended = monotonic()
        pause = max(_LEAST_SECONDS_BETWEEN_PUBLISHES, (ended - started) / _SHARE_FOR_PUBLISHING)
        self._publish_due = ended + pause
