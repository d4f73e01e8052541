"""Lists, reads and fingerprints the arrays in .npy, .npz and HDF5 files."""

import hashlib
import math
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from pipetrain import InputError
from pipetrain.builtin.shared import progress_bar
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.toolkit import (
    atomic_write,
    file_stamp,
    is_intact,
    list_data,
    locked_cache,
    store_checksum,
)

Reader = Callable[[np.ndarray | slice], np.ndarray]
"""Gives the rows asked for, in the order asked."""

_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
_BYTES_PER_READ = 2**25


@dataclass(frozen=True)
class StoredArray:
    """One array in a file: its shape and type, and the ways to read it. All can be pickled."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    whole: Callable[[], np.ndarray]
    reader: Callable[[], Reader]
    """Opens the array for reading a few rows at a time, in this process or a worker."""
    rows_per_chunk: int = 1

    def slices(self, title: str) -> Iterator[slice]:
        """All rows, a chunk at a time, under a progress bar."""
        count = self.shape[0]
        step = max(_BYTES_PER_READ * count // self.nbytes, 1)
        with progress_bar(f"{title} {self.name}", count) as advance:
            for start in range(0, count, step):
                yield slice(start, start + step)
                advance(min(step, count - start))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return str(self.file) if _is_npy(self.file) else f'"{self.name}" in {self.file}'


@contextmanager
def reading(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"{source} cannot be read: {error}", option="path") from error


def holds_arrays(path: Path) -> bool:
    if path.is_dir():
        return bool(_npy_files_in(path))
    return path.suffix.lower() in (".npz", ".h5", ".hdf5") or h5py.is_hdf5(path)


def list_arrays(path: Path, cache: Path | None) -> dict[str, Callable[[], StoredArray]]:
    """By name, a function that opens each array, so that an unused array may be damaged."""
    if not path.exists():
        raise InputError(f"{path} does not exist", option="path")
    with reading(path):
        if path.is_dir():
            return _npy_files(path, _npy_files_in(path))
        if _is_npy(path):
            return _npy_files(path.parent, sorted(filter(_is_npy, {path, *list_data(path.parent)})))
        if h5py.is_hdf5(path):
            return {name: partial(_open_hdf5, path, name) for name in _hdf5_names(path)}
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a whole .npy, .npz or HDF5 file", option="path")
        with zipfile.ZipFile(path) as archive:
            return {
                _member_name(member): partial(_open_npz, path, member, cache)
                for member in archive.infolist()
                if member.filename.endswith(".npy")
            }


def _is_npy(file: Path) -> bool:
    return file.suffix.lower() == ".npy" and not file.name.startswith(".")


def _npy_files_in(folder: Path) -> list[Path]:
    """The .npy files of a folder and of its direct subfolders."""
    found = list_data(folder)
    subfolders = (path for path in found if path.is_dir() and os.access(path, os.R_OK))
    inner = (file for subfolder in subfolders for file in list_data(subfolder))
    return sorted(filter(_is_npy, [*found, *inner]))


def _npy_files(folder: Path, files: list[Path]) -> dict[str, Callable[[], StoredArray]]:
    names = (file.relative_to(folder).with_suffix("").as_posix() for file in files)
    return {name: partial(_open_npy, file, name) for name, file in zip(names, files, strict=True)}


def _open_npy(file: Path, name: str) -> StoredArray:
    with reading(file):
        array = _mapped(file).array
    whole, reader = partial(_whole_npy, file), partial(_mapped_rows, file)
    return StoredArray(file, name, array.shape, array.dtype, whole, reader)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    formats = np.lib.format
    first_version = formats.read_magic(stream) == (1, 0)
    read = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds Python objects; save rows of one shape, as numbers or as str")
    return shape, fortran, dtype


def _mapped(file: Path, offset: int = 0) -> MappedArray:
    with file.open("rb") as stream:
        stream.seek(offset)
        shape, fortran, dtype = _header(stream)
        if stream.tell() + math.prod(shape) * dtype.itemsize > file.stat().st_size:
            raise ValueError("it is cut short")
        return MappedArray(file, dtype, shape, stream.tell(), "F" if fortran else "C")


def _mapped_rows(file: Path, offset: int = 0) -> Reader:
    return _mapped(file, offset).__getitem__


def _whole_npy(file: Path) -> np.ndarray:
    return _mapped(file).array.copy()


def _open_npz(file: Path, member: zipfile.ZipInfo, cache: Path | None) -> StoredArray:
    with _member_stream(file, member) as stream:
        shape, _, dtype = _header(stream)
    whole, reader = partial(_whole_member, file, member), partial(_member_rows, file, member, cache)
    return StoredArray(file, _member_name(member), shape, dtype, whole, reader)


def _member_name(member: zipfile.ZipInfo) -> str:
    return member.filename.removesuffix(".npy")


@contextmanager
def _member_stream(file: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    place = f'"{_member_name(member)}" in {file}'
    with reading(place), zipfile.ZipFile(file) as archive, archive.open(member) as stream:
        yield stream


def _whole_member(file: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with _member_stream(file, member) as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def _member_rows(file: Path, member: zipfile.ZipInfo, cache: Path | None) -> Reader:
    if member.compress_type == zipfile.ZIP_STORED:
        return _mapped_rows(file, _member_offset(member, file))
    name = _member_name(member)
    with (
        _member_stream(file, member) as stream,
        locked_cache(cache, file, name, "unpacked") as folder,
    ):
        return _mapped_rows(cached_npy(folder, file, partial(shutil.copyfileobj, stream)))


def _member_offset(member: zipfile.ZipInfo, file: Path) -> int:
    """A member's bytes follow 30 of header, which ends with the lengths of two more fields."""
    with file.open("rb") as stream:
        stream.seek(member.header_offset + 26)
        return member.header_offset + 30 + int(sum(struct.unpack("<HH", stream.read(4))))


def cached_npy(folder: Path, source: Path, write: Callable[[IO[bytes]], None]) -> Path:
    """The file in a locked cache that `write` makes from `source`, anew if that has changed."""
    file = folder / f"{file_stamp(source).hex()}.npy"
    if not is_intact(file):
        for stale in folder.glob("*.npy*"):
            with suppress(PermissionError):  # Windows keeps it while another run has it mapped.
                stale.unlink()
        with atomic_write(file) as out:
            write(out)
        store_checksum(file)
    return file


def _hdf5_names(path: Path) -> list[str]:
    links: list[str] = []
    with h5py.File(path, "r") as file:
        file.visit_links(links.append)
        return [name for name in links if isinstance(file.get(name), h5py.Dataset)]


def _open_hdf5(path: Path, name: str) -> StoredArray:
    with reading(path), h5py.File(path, "r") as file:
        array = file[name]
        rows_per_chunk = array.chunks[0] if array.compression else 1
        shape, dtype = array.shape or (), array.dtype
    whole, reader = partial(_hdf5_rows, path, name, slice(None)), partial(_hdf5_reader, path, name)
    return StoredArray(path, name, shape, dtype, whole, reader, rows_per_chunk)


def _hdf5_reader(path: Path, name: str) -> Reader:
    return partial(_hdf5_rows, path, name)


def _hdf5_rows(path: Path, name: str, rows: np.ndarray | slice) -> np.ndarray:
    # Opened for each read, so that there is never a handle for a worker to inherit.
    with reading(f'"{name}" in {path}'), h5py.File(path, "r") as file:
        if isinstance(rows, slice):
            return np.asarray(file[name][rows])
        ascending, order = np.unique(rows, return_inverse=True)
        return np.asarray(file[name][ascending][order])


def fingerprint(stored: StoredArray, read: Reader) -> str:
    """A digest of the whole array. The same pass refuses values that are not finite."""
    digest = hashlib.sha256(f"{stored.dtype} {stored.shape}".encode())
    for chunk in stored.slices("Checking"):
        rows = np.ascontiguousarray(read(chunk))
        if rows.dtype.kind == "f":
            _require_finite(stored, rows.reshape(len(rows), -1), chunk.start)
        digest.update(rows.data)
    return digest.hexdigest()


def cached_fingerprint(stored: StoredArray, read: Reader, cache: Path | None) -> str:
    """`fingerprint` for an array that stays on disk, cached until its file changes."""
    with locked_cache(cache, stored.file, stored.name, "checked") as folder:
        cached, current = folder / "fingerprint", file_stamp(stored.file).hex()
        digest, _, stamped = (cached.read_text() if is_intact(cached) else "").partition(" ")
        if stamped != current:
            digest = fingerprint(stored, read)
            cached.write_text(f"{digest} {current}")
            store_checksum(cached)
    return digest


def _require_finite(stored: StoredArray, rows: np.ndarray, start: int) -> None:
    with np.errstate(over="ignore"):
        finite = np.isfinite(rows.astype(np.float32, copy=False))
    if not finite.all():
        row, column = np.argwhere(~finite)[0]
        raise InputError(
            f"{stored} has {rows[row, column]} in row {start + row} (counting from 0), which is "
            "not a finite float32; fill in or remove such values",
            option="path",
        )
