"""The append-only file from which stats.h5 is published.

It holds a header and then frames, each with a checksum, so a torn last frame is simply not read.
A *revision* is a position in a run's history: the header's base plus a byte offset in the journal.
A new journal, written for each attempt and to compact the old one, starts above every earlier
revision. stats.h5 notes the revision that it has reached, which tells a reader what it lacks.
"""

import json
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.protocols import Rows
from pipetrain.records.record import Record, columns_of, joined, row_type

_MAGIC = b"pipetrain-log-1\n"
_HEADER = struct.Struct("<16sQ")  # magic, base revision
_PREFIX = struct.Struct("<IQI")  # length of the label, length of the payload, CRC of both
_ROWS_PER_FRAME = 1 << 16
_BYTES_PER_MERGED_FRAME = 1 << 17


class Frame(NamedTuple):
    """One addition: a table's rows, an event, some attributes, or a whole array with its step."""

    kind: Literal["rows", "event", "attributes", "array", "samples"]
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
        elif self.kind == "samples":
            record.samples[self.key] = self.value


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


def samples_frame(key: str, step: int, rows: Rows) -> bytes:
    fields = [(name, rows[name].dtype.str, rows[name].shape[1:]) for name in columns_of(rows)]
    return _frame(["samples", key, [step, fields]], rows.tobytes())


def record_frames(record: Record) -> Iterator[bytes]:
    yield attributes_frame(record.attributes)
    for table, rows in record.tables.items():
        for start in range(0, max(len(rows), 1), _ROWS_PER_FRAME):
            yield rows_frame(table, rows[start : start + _ROWS_PER_FRAME])
    yield from map(event_frame, record.events)
    for key, (step, array) in record.arrays.items():
        yield array_frame(key, step, array)
    for key, (step, rows) in record.samples.items():
        yield samples_frame(key, step, rows)


def parts(record: Record) -> Iterator[Frame]:
    yield Frame("attributes", "", record.attributes)
    yield from (Frame("rows", table, rows) for table, rows in record.tables.items())
    yield from (Frame("event", "", event) for event in record.events)
    yield from (Frame("array", key, stored) for key, stored in record.arrays.items())
    yield from (Frame("samples", key, stored) for key, stored in record.samples.items())


def compacted(old: Iterable[Frame]) -> Iterator[bytes]:
    """The same record without the values that were replaced, and with its rows in large frames."""
    rest = Record()
    blocks: dict[str, list[Rows]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for frame in old:
        frame.apply(rest)
        if frame.kind == "rows":
            blocks[frame.key].append(frame.value)
            sizes[frame.key] += frame.value.nbytes
            if sizes[frame.key] >= _BYTES_PER_MERGED_FRAME:
                del sizes[frame.key]
                yield rows_frame(frame.key, joined(blocks.pop(frame.key)))
    rest.tables = {table: joined(rows) for table, rows in blocks.items()}
    yield from record_frames(rest)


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


def whole_frames(file: BinaryIO, end: int) -> Iterator[Frame]:
    """Every frame. Raises if they stop short of `end`, the offset that the writer has reached."""
    span = revisions(file)
    reached = _HEADER.size
    for frame in frames(file):
        reached = file.tell()
        yield frame
    if not span or reached < end:
        raise OSError(f"the journal is damaged: it ends after {reached} of {end} bytes")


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
    if kind == "samples":
        step, fields = layout
        dtype = [(name, base, tuple(shape)) for name, base, shape in fields]
        return Frame(kind, key, (step, np.frombuffer(payload, dtype)))
    return Frame(kind, key, json.loads(payload))


@lru_cache(maxsize=64)  # Nearly every frame repeats an earlier one's label.
def _read_label(label: bytes) -> tuple[Any, str, Any]:
    kind, key, layout = json.loads(label)
    return kind, key, row_type(layout) if kind == "rows" else layout


def _json(value: Any) -> bytes:
    return json.dumps(value, default=_to_builtin).encode()


def _to_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
