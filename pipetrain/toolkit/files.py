"""Atomic writes, so that neither a reader nor a crash ever meets half a file."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from pipetrain.toolkit.disk_errors import DISK_FULL, FileInUse, find_disk_error, retry_while_in_use

_RETRY_SECONDS = 2.0
_PROBE_BYTES = 1 << 16


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path`, synced to disk, if the block ends without an error."""
    # A fixed name, so that the next write clears what a killed one left behind.
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with _errors_naming(path, temporary):
            with temporary.open("w+b") as file:
                yield file
            _sync_and_rename(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def atomic_files(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` if the block ends without an error."""
    # Not from tempfile: on Windows, files from its folders stay private wherever they are moved.
    scratch = folder / f".{uuid.uuid4().hex[:12]}.tmp"
    try:
        with _errors_naming(folder, scratch):
            scratch.mkdir()
            # Some libraries write files that only their owner may read. A probe shows the umask.
            probe = scratch / "probe"
            probe.touch()
            usual_mode = stat.S_IMODE(probe.stat().st_mode)
            probe.unlink()
            yield scratch
            files = sorted(scratch.iterdir())
            for old in (folder / file.name for file in files):
                if len(files) > 1 and old.is_file():
                    rename(old, old)  # Fails if the file is in use, before any is replaced.
        for file in files:
            if file.is_file() and stat.S_IMODE(file.stat().st_mode) != usual_mode:
                with suppress(OSError):  # Some mounts have no modes to change.
                    file.chmod(usual_mode)
            with _errors_naming(folder / file.name, file):
                _sync_and_rename(file, folder / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _errors_naming(path: Path, temporary: Path) -> Iterator[None]:
    """Turns a failed write to `temporary`, by any library, into an OSError that names `path`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            is_temporary = Path(str(error.filename)).is_relative_to(temporary)
            if is_temporary or (error.filename is None and error.errno in DISK_FULL):
                raise type(error)(error.errno, error.strerror, str(path)) from error
            raise
        if code := _disk_full_errno(error, temporary):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise


def _disk_full_errno(error: Exception, temporary: Path) -> int | None:
    """Code in C and Rust reports a full disk in its own words, or only as a short write."""
    if (fault := find_disk_error(error)) is not None and fault.errno in DISK_FULL:
        return fault.errno
    for code in DISK_FULL:
        if os.strerror(code) in str(error):
            return code
    try:
        for file in temporary.iterdir() if temporary.is_dir() else [temporary]:
            with file.open("ab") as probe:
                probe.write(os.urandom(_PROBE_BYTES))
    except OSError as probe_error:
        return probe_error.errno if probe_error.errno in DISK_FULL else None
    return None


def rename(source: Path, path: Path, patience: float = _RETRY_SECONDS) -> None:
    """Raises FileInUse if another program holds either file for more seconds than `patience`."""
    try:
        retry_while_in_use(lambda: source.replace(path), patience)
    except OSError as error:
        if not (isinstance(error, PermissionError) or error.errno == errno.EBUSY):
            raise
        cause = "it is open in another program, or protected"
        raise FileInUse(error.errno, cause, str(path)) from error


def _sync_and_rename(source: Path, path: Path) -> None:
    sync_path(source)
    rename(source, path)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    # Windows cannot open a folder, and syncs only what is open for writing.
    with _ignoring_unsupported_sync():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync(file: IO[bytes]) -> None:
    with _ignoring_unsupported_sync():
        os.fsync(file.fileno())


@contextmanager
def _ignoring_unsupported_sync() -> Iterator[None]:
    """Some mounts refuse to sync, with various errors. Only a loss of data is a failure."""
    try:
        yield
    except OSError as error:
        if error.errno in (*DISK_FULL, errno.EIO, errno.EROFS):
            raise
