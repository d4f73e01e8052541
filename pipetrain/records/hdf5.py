"""The layout of stats.h5.

h5py is always given a Python file object. With a path, a full disk can crash the interpreter,
and HDF5's own locks would get between readers and the writer.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import h5py
import numpy as np

from pipetrain.api.protocols import Rows
from pipetrain.records.journal import Frame
from pipetrain.records.record import Record, columns_of, joined, row_type

# What h5py raises, depending on where a file is damaged.
DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)

_TEXT = h5py.string_dtype()
_EVENT = np.dtype([("step", "<i8"), ("time", "<f8"), ("kind", _TEXT), ("detail", _TEXT)])
_BUFFER_BYTES = 1 << 21
_VERSIONS = ("earliest", "v110")


def write(
    file: BinaryIO,
    frames: Iterable[Frame],
    shapes: Mapping[str, tuple[int, Iterable[str]]],
    attributes: Mapping[str, Any],
) -> None:
    """Stream frames into a new file. `shapes` has each table's row count and columns."""
    rest = Record()
    with new_file(file) as root:
        tables = {
            name: _TableWriter(root.create_dataset(name, (count,), row_type(columns)))
            for name, (count, columns) in shapes.items()
        }
        for frame in frames:
            if frame.kind == "rows":
                tables[frame.key].add(frame.value)
            frame.apply(rest)
        for table in tables.values():
            table.finish()
        root["events"] = np.array([_event_row(event) for event in rest.events], _EVENT)
        arrays, samples = root.create_group("arrays"), root.create_group("samples")
        for key, (step, array) in rest.arrays.items():
            # In HDF5 a slash makes a group, so "a/b" could not lie beside "a".
            split, slash, name = key.partition("/")
            path = split + slash + name.replace("%", "%25").replace("/", "%2F")
            attrs = {"step": step} if path == key else {"step": step, "key": key}
            arrays.create_dataset(path, data=array).attrs.update(attrs)
        for key, (step, array) in rest.samples.items():
            samples.create_dataset(key, data=array).attrs["step"] = step
        _write_attributes(root, {**rest.attributes, **attributes})


@contextmanager
def new_file(file: BinaryIO) -> Iterator[Any]:
    with _DeferredErrors(file) as guarded, h5py.File(guarded, "w", libver=_VERSIONS) as root:
        yield root


def read_attributes(file: BinaryIO) -> dict[str, Any]:
    with h5py.File(file, "r") as root:
        attributes = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in root.attrs.items()
        }
    for name in json.loads(attributes.pop("json_attributes", "[]")):
        attributes[name] = json.loads(attributes[name])
    return attributes


def read(file: BinaryIO, tables: Iterable[str], with_samples: bool) -> Record:
    record = Record(read_attributes(file))
    with h5py.File(file, "r") as root:
        record.tables = {name: require_internal(root[name])[:] for name in tables}
        record.events = [
            {"step": step, "time": time, "kind": kind.decode(), "detail": json.loads(detail)}
            for step, time, kind, detail in require_internal(root["events"])[:].tolist()
        ]
        record.arrays = _arrays_in(root["arrays"])
        if with_samples and "samples" in root:
            record.samples = _arrays_in(root["samples"])
    return record


def require_internal(dataset: Any) -> Any:
    """Refuses an external or virtual dataset, which could expose the bytes of any other file."""
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} lies in another file")
    return dataset


def _arrays_in(group: Any) -> dict[str, tuple[int, Any]]:
    arrays = {}

    def keep(path: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[item.attrs.get("key", path)] = (
                int(item.attrs["step"]),
                require_internal(item)[...],
            )

    group.visititems(keep)
    return arrays


class _DeferredErrors:
    """A file wrapper that holds back its first error until HDF5 has finished.

    HDF5 keeps calling a file that has failed, which garbles the error and leaves it half open.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: OSError | None = None

    def __enter__(self) -> "_DeferredErrors":
        return self

    def __exit__(self, *raised: object) -> None:
        if self._error is not None:
            raise self._error

    def readinto(self, buffer: memoryview) -> Any:
        # HDF5 expects zeros for what cannot be read, and would follow leftover bytes as addresses.
        buffer[:] = bytes(len(buffer))
        return self._call(self._file.readinto, buffer)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._file, name))

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self._error is None:
            try:
                return method(*arguments)
            except OSError as error:
                self._error = error
        return 0


class _TableWriter:
    """Fills a dataset in large writes, because each call to h5py is slow."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._row_bytes = dataset.dtype.itemsize
        self._blocks: list[Rows] = []
        self._written = self._waiting = 0

    def add(self, rows: Rows) -> None:
        self._blocks.append(rows)
        self._waiting += len(rows)
        if self._waiting * self._row_bytes >= _BUFFER_BYTES:
            self._write()

    def finish(self) -> None:
        self._write()
        if self._written != len(self._dataset):
            raise OSError(f"the journal is damaged: it has lost rows of {self._dataset.name}")

    def _write(self) -> None:
        if self._waiting:
            rows = joined(self._blocks, columns_of(self._dataset))
            self._dataset[self._written : self._written + len(rows)] = rows
        self._written += self._waiting
        self._blocks, self._waiting = [], 0


def _event_row(event: Mapping[str, Any]) -> tuple[int, float, str, str]:
    return event["step"], event["time"], event["kind"], json.dumps(event["detail"])


def _write_attributes(root: Any, attributes: Mapping[str, Any]) -> None:
    as_json = [name for name, value in attributes.items() if not _is_native(value)]
    for name, value in attributes.items():
        root.attrs[name] = json.dumps(value) if name in as_json else value
    root.attrs["json_attributes"] = json.dumps(as_json)


def _is_native(value: Any) -> bool:
    if isinstance(value, str):
        # HDF5 text holds neither NUL nor the surrogates of an undecodable file name.
        return "\0" not in value and value.encode(errors="replace").decode() == value
    return type(value) is float or (type(value) is int and abs(value) < 2**63)
