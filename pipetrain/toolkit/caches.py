"""Caches that last between runs: their folders and locks, and checks for damage."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipetrain.api.errors import InputError
from pipetrain.toolkit.escaping import escape_controls
from pipetrain.toolkit.manifest import WHOLE_FOLDER, add_to_manifest, checksum

# Reading this much takes a fraction of a second.
_ALWAYS_READ_BYTES = 1 << 30


def store_checksum(file: Path) -> None:
    """Stores the checksum of a finished cache file, for `is_intact`."""
    _sidecar(file, "checksum").write_text(checksum(file))


def is_intact(file: Path, check: Callable[[], bool] | None = None) -> bool:
    """Whether a cache's file has its stored checksum, or passes `check` if that is given.

    A file over 1 GiB is read only if it has been written to since it last passed the check.
    """
    passed = _sidecar(file, "passed")
    try:
        stamp, is_large = file_stamp(file), file.stat().st_size > _ALWAYS_READ_BYTES
        if is_large and passed.exists() and passed.read_bytes() == stamp:
            return True
        if check is None:
            is_valid = _sidecar(file, "checksum").read_bytes() == checksum(file).encode()
        else:
            is_valid = check()
    except OSError:
        return False
    if not is_valid:
        print(
            escape_controls(f"The cache {file} is damaged, so it is made again."), file=sys.stderr
        )
    elif is_large:
        with suppress(OSError):
            passed.write_bytes(stamp)
    return is_valid


def _sidecar(file: Path, suffix: str) -> Path:
    return file.with_name(f"{file.name}.{suffix}")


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
            add_to_manifest(folder, [WHOLE_FOLDER])  # The cache may lie in a folder of data.
            yield folder
    except OSError as error:
        raise InputError(
            f"the cache {folder} cannot be written: {error.strerror or error}; "
            "set `cache` to another folder",
            option="cache",
        ) from error


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()[:16]
