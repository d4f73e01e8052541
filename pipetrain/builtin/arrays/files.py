"""The arrays in .npy, .npz and HDF5 files, listed without being read."""

import math
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from pipetrain import InputError
from pipetrain.builtin.caching import locked_cache, stamp

Array = np.ndarray[Any, Any]
Reader = Callable[[Array | slice], Array]
"""Gives the rows asked for, in the order asked."""

_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    whole: Callable[[], Array]
    reader: Callable[[], Reader]
    """Opens it for reading a few rows at a time, in this process or one forked from it."""
    rows_a_chunk: int = 1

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


def listed(path: Path, cache: Path | None) -> dict[str, Callable[[], Stored]]:
    """By name, what describes each array. One that is never asked for cannot stop the run."""
    if not path.exists():
        raise InputError(f"{path} does not exist", option="path")
    with reading(path):
        if path.is_dir():
            files = [each for each in sorted([*path.glob("*"), *path.glob("*/*")]) if _is_npy(each)]
            return _npy_files(path, files)
        if _is_npy(path):
            return _npy_files(path.parent, sorted(filter(_is_npy, path.parent.iterdir())))
        if h5py.is_hdf5(path):
            return {name: partial(_in_hdf5, path, name) for name in _hdf5_names(path)}
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a whole .npy, .npz or HDF5 file", option="path")
        with zipfile.ZipFile(path) as archive:
            return {
                member.filename.removesuffix(".npy"): partial(_in_npz, path, member, cache)
                for member in archive.infolist()
                if member.filename.endswith(".npy")
            }


def _is_npy(file: Path) -> bool:
    return file.suffix.lower() == ".npy" and not file.name.startswith(".")


def _npy_files(folder: Path, files: list[Path]) -> dict[str, Callable[[], Stored]]:
    names = (file.relative_to(folder).with_suffix("").as_posix() for file in files)
    return {name: partial(_in_npy, file, name) for name, file in zip(names, files, strict=True)}


def _in_npy(file: Path, name: str) -> Stored:
    with reading(file):
        array = _mapped(file)
    return Stored(file, name, array.shape, array.dtype, array.copy, lambda: array.__getitem__)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first_version = np.lib.format.read_magic(stream) == (1, 0)
    formats = np.lib.format
    read = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds Python objects; save rows of one shape, as numbers or as str")
    return shape, fortran, dtype


def _mapped(file: Path, offset: int = 0) -> Array:
    with file.open("rb") as stream:
        stream.seek(offset)
        shape, fortran, dtype = _header(stream)
        if stream.tell() + math.prod(shape) * dtype.itemsize > file.stat().st_size:
            raise ValueError("it is cut short")
        order: Any = "F" if fortran else "C"
        return np.asarray(np.memmap(file, dtype, "r", stream.tell(), shape, order))


def _in_npz(file: Path, member: zipfile.ZipInfo, cache: Path | None) -> Stored:
    name = member.filename.removesuffix(".npy")

    @contextmanager
    def opened() -> Iterator[IO[bytes]]:
        place = f'"{name}" in {file}'
        with reading(place), zipfile.ZipFile(file) as archive, archive.open(member) as stream:
            yield stream

    def whole() -> Array:
        with opened() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    def reader() -> Reader:
        if member.compress_type == zipfile.ZIP_STORED:
            return _mapped(file, _start_of(member, file)).__getitem__
        with opened() as stream, locked_cache(cache, file, name, "unpacked") as folder:
            return _mapped(_unpacked(stream, folder / f"{stamp(file).hex()}.npy")).__getitem__

    with opened() as stream:
        shape, _, dtype = _header(stream)
    return Stored(file, name, shape, dtype, whole, reader)


def _start_of(member: zipfile.ZipInfo, file: Path) -> int:
    """A member's bytes follow 30 of header, which ends with the lengths of two more fields."""
    with file.open("rb") as stream:
        stream.seek(member.header_offset + 26)
        return member.header_offset + 30 + int(sum(struct.unpack("<HH", stream.read(4))))


def _unpacked(stream: IO[bytes], file: Path) -> Path:
    if not file.exists():
        for stale in file.parent.glob("*.npy"):
            stale.unlink()
        draft = file.with_name("draft")
        with draft.open("wb") as out:
            shutil.copyfileobj(stream, out)
        draft.replace(file)
    return file


def _hdf5_names(path: Path) -> list[str]:
    links: list[str] = []
    with h5py.File(path, "r") as file:
        file.visit_links(links.append)
        return [name for name in links if isinstance(file.get(name), h5py.Dataset)]


def _in_hdf5(path: Path, name: str) -> Stored:
    read = partial(_hdf5_rows, path, name)
    with reading(path), h5py.File(path, "r") as file:
        array = file[name]
        rows_a_chunk = array.chunks[0] if array.compression else 1
        shape, dtype = array.shape or (), array.dtype
    return Stored(path, name, shape, dtype, lambda: read(slice(None)), lambda: read, rows_a_chunk)


def _hdf5_rows(path: Path, name: str, rows: Array | slice) -> Array:
    # Opened for each read, so that there is never a handle for a worker to inherit.
    with reading(f'"{name}" in {path}'), h5py.File(path, "r") as file:
        if isinstance(rows, slice):
            return np.asarray(file[name][rows])
        ascending, order = np.unique(rows, return_inverse=True)
        return np.asarray(file[name][ascending][order])
