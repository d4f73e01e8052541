"""The append-only file from which stats.h5 is published.

It holds a header and then frames, each with a checksum, so a torn last frame is simply not read.
A *revision* is a place in a run's history: the header's base plus a byte offset in the journal.
Each attempt starts above every earlier revision. stats.h5 notes the revision that it has reached,
which tells a reader which frames it lacks.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.protocols import Rows
from pipetrain.stats.record import Record, columns_of, joined, row_type

_MAGIC = b"pipetrain-log-1\n"
_HEADER = struct.Struct("<16sQ")  # magic, base revision
_PREFIX = struct.Struct("<IQI")  # length of the label, length of the payload, CRC of both
_ROWS_A_FRAME = 1 << 16


class Frame(NamedTuple):
    """One addition: a table's rows, an event, some attributes, or an array with its step."""

    kind: Literal["rows", "event", "attributes", "array"]
    key: str
    value: Any

    def apply(self, record: Record) -> None:
        """Add anything but rows, which are better joined many blocks at a time."""
        if self.kind == "event":
            record.events.append(self.value)
        elif self.kind == "attributes":
            record.attributes.update(self.value)
        elif self.kind == "array":
            record.arrays[self.key] = self.value


def header(base: int) -> bytes:
    return _HEADER.pack(_MAGIC, base)


def rows_frame(table: str, rows: Rows) -> bytes:
    stored = joined([rows])
    return _frame(["rows", table, columns_of(stored)], stored.tobytes())


def event_frame(event: Mapping[str, Any]) -> bytes:
    return _frame(["event", "", None], _json(event))


def attributes_frame(attributes: Mapping[str, Any]) -> bytes:
    return _frame(["attributes", "", None], _json(attributes))


def array_frame(key: str, step: int, array: NDArray[Any]) -> bytes:
    return _frame(["array", key, [step, array.dtype.str, array.shape]], array.tobytes())


def record_frames(record: Record) -> Iterator[bytes]:
    yield attributes_frame(record.attributes)
    for table, rows in record.tables.items():
        for start in range(0, max(len(rows), 1), _ROWS_A_FRAME):
            yield rows_frame(table, rows[start : start + _ROWS_A_FRAME])
    yield from map(event_frame, record.events)
    for key, (step, array) in record.arrays.items():
        yield array_frame(key, step, array)


def revisions(file: BinaryIO) -> range:
    """The revisions that this journal spans: none, if it is not a journal."""
    file.seek(0)
    data = file.read(_HEADER.size)
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        return range(0)
    _, base = _HEADER.unpack(data)
    return range(base, base + file.seek(0, os.SEEK_END))


def frames(file: BinaryIO, after: int = 0) -> Iterator[Frame]:
    """The frames later than the revision `after`, up to the first that is torn or damaged."""
    span = revisions(file)
    position = max(after - span.start, _HEADER.size)
    file.seek(position)
    while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
        label_size, payload_size, checksum = _PREFIX.unpack(prefix)
        position += _PREFIX.size + label_size + payload_size
        if label_size == 0 or position > len(span):  # A power cut can leave zeros.
            return
        label, payload = file.read(label_size), file.read(payload_size)
        if zlib.crc32(payload, zlib.crc32(label)) != checksum:
            return
        yield _decode(label, payload)


def _frame(label: list[Any], payload: bytes) -> bytes:
    text = _json(label)
    checksum = zlib.crc32(payload, zlib.crc32(text))
    return _PREFIX.pack(len(text), len(payload), checksum) + text + payload


def _decode(label: bytes, payload: bytes) -> Frame:
    kind, key, layout = _read_label(label)
    if kind == "rows":
        return Frame(kind, key, np.frombuffer(payload, layout))
    if kind == "array":
        step, dtype, shape = layout
        return Frame(kind, key, (step, np.frombuffer(payload, dtype).reshape(shape).copy()))
    return Frame(kind, key, json.loads(payload))


@lru_cache(maxsize=64)  # Nearly every frame repeats an earlier one's label.
def _read_label(label: bytes) -> tuple[Any, str, Any]:
    kind, key, layout = json.loads(label)
    return kind, key, row_type(layout) if kind == "rows" else layout


def _json(value: Any) -> bytes:
    return json.dumps(value, default=_plain).encode()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
