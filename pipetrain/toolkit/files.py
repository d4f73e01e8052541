"""Writing files so that a reader, or a crash, never meets half of one, and caches between runs."""

import errno
import hashlib
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from pipetrain.api.errors import InputError
from pipetrain.toolkit.disk_errors import NO_ROOM, FileInUse, disk_fault, patiently
from pipetrain.toolkit.manifest import WHOLE_FOLDER, add_to_manifest
from pipetrain.toolkit.terminal import escape_controls

_PATIENCE_SECONDS = 2.0
_PROBE_BYTES = 1 << 16


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path`, synced to disk, if the block ends without an error."""
    # A fixed name, so that the next write clears what a killed one left behind.
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with _standing_for(path, temporary):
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
        with _standing_for(folder, scratch):
            scratch.mkdir()
            # Some libraries write files that only their owner may read. This has the usual mode.
            probe = scratch / "probe"
            probe.touch()
            usual = stat.S_IMODE(probe.stat().st_mode)
            probe.unlink()
            yield scratch
            files = sorted(scratch.iterdir())
            for old in (folder / file.name for file in files):
                if len(files) > 1 and old.is_file():
                    rename(old, old)  # They belong together, so none is replaced if one is in use.
        for file in files:
            if file.is_file() and stat.S_IMODE(file.stat().st_mode) != usual:
                with suppress(OSError):  # Some mounts have no modes to change.
                    file.chmod(usual)
            with _standing_for(folder / file.name, file):
                _sync_and_rename(file, folder / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _standing_for(path: Path, temporary: Path) -> Iterator[None]:
    """Make a disk's refusal an OSError that names `path`, whichever library met it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            is_ours = Path(str(error.filename)).is_relative_to(temporary)
            if is_ours or (error.filename is None and error.errno in NO_ROOM):
                raise type(error)(error.errno, error.strerror, str(path)) from error
            raise
        if code := _lack_of_room(error, temporary):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise


def _lack_of_room(error: Exception, temporary: Path) -> int | None:
    """Code in C and Rust reports a full disk in its own words, or only as a short write."""
    if (fault := disk_fault(error)) is not None and fault.errno in NO_ROOM:
        return fault.errno
    for code in NO_ROOM:
        if os.strerror(code) in str(error):
            return code
    try:
        for file in temporary.iterdir() if temporary.is_dir() else [temporary]:
            with file.open("ab") as probe:
                probe.write(os.urandom(_PROBE_BYTES))
    except OSError as refusal:
        return refusal.errno if refusal.errno in NO_ROOM else None
    return None


def rename(source: Path, path: Path, patience: float = _PATIENCE_SECONDS) -> None:
    """Raises FileInUse if another program holds either file for more seconds than `patience`."""
    try:
        patiently(lambda: source.replace(path), patience)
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
    with _where_supported():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync(file: IO[bytes]) -> None:
    with _where_supported():
        os.fsync(file.fileno())


@contextmanager
def _where_supported() -> Iterator[None]:
    """Some mounts refuse to sync, each with its own error. Only a loss of data is a failure."""
    try:
        yield
    except OSError as error:
        if error.errno in (*NO_ROOM, errno.EIO, errno.EROFS):
            raise


def file_stamp(file: Path) -> bytes:
    """16 bytes that change whenever the file is written, even if its size and date are put back."""
    status = file.stat()
    return _digest(os.fspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextmanager
def locked_cache(cache: Path | None, source: Path, *variant: object) -> Iterator[Path]:
    """A folder for what is derived from `source`, which no other process changes meanwhile."""
    import platformdirs
    from filelock import FileLock, Timeout

    name = f"{source.name[:40]}-{_digest(os.fspath(source), *variant).hex()[:16]}"
    folder = (cache or platformdirs.user_cache_path("pipetrain")) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock")
        try:
            held = lock.acquire(timeout=5)
        except Timeout:
            print(escape_controls(f"Waiting for another process to fill {folder}"), file=sys.stderr)
            held = lock.acquire()
        with held:
            add_to_manifest(folder, [WHOLE_FOLDER])  # It may lie in a folder of data.
            yield folder
    except OSError as error:
        raise InputError(
            f"the cache {folder} cannot be written: {error.strerror or error}; "
            "set `cache` to another folder",
            option="cache",
        ) from error


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()[:16]
