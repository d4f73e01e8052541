"""What the data factories that keep files between runs have in common."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from pipetrain import InputError

DIGEST_BYTES = 16


def digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()[:DIGEST_BYTES]


def stamp(file: Path) -> bytes:
    """Changes whenever the file is written, even if its size and date are then put back."""
    status = file.stat()
    return digest(os.fspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextmanager
def locked_cache(cache: Path | None, source: Path, *variant: object) -> Iterator[Path]:
    """A folder for what is derived from `source`, which no other process changes meanwhile."""
    name = f"{source.name[:40]}-{digest(os.fspath(source), *variant).hex()[:16]}"
    folder = (cache or platformdirs.user_cache_path("pipetrain")) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock")
        try:
            lock.acquire(timeout=5)
        except Timeout:
            Console(stderr=True).out(f"Waiting for another process to fill {folder}")
            lock.acquire()
        try:
            yield folder
        finally:
            lock.release()
    except OSError as error:
        raise InputError(
            f"the cache {folder} cannot be written: {error.strerror or error}; "
            "set `cache` to another folder",
            option="cache",
        ) from error


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances it. It shows on a terminal only."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(title, total=total)
        yield lambda count: progress.advance(task, count)
