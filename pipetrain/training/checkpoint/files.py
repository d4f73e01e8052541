"""Checkpoint files: written whole or not at all, and checked before they are believed.

A file may have several names. So none is ever opened for writing: its name is given to a new one.
"""

import pickle
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO

import torch

from pipetrain.api.errors import InputError, choices
from pipetrain.toolkit import atomic_write
from pipetrain.toolkit.disk_errors import FileInUse, patiently
from pipetrain.toolkit.files import rename, sync_path
from pipetrain.training.checkpoint.contents import FORMAT_VERSION
from pipetrain.training.checkpoint.copies import on_cpu

FOLDER = "checkpoints"
LAST = f"{FOLDER}/last.pt"


class Damaged(InputError):
    """A file that cannot be trusted as a checkpoint."""


def write(path: Path, state: dict[str, Any], cancelled: Event | None = None) -> bool:
    """Gives False if another program has `path` open. The checkpoint then waits beside it."""
    return _place(path, partial(_save, on_cpu(state), cancelled or Event()))


def duplicate(source: Path, path: Path) -> bool:
    """As `write`, of a checkpoint that is on disk: a hard link to it, or else a copy."""
    return _place(path, partial(_link_or_copy, newest(source)))


def _place(path: Path, make: Callable[[Path], None]) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    # One that waits is always the newer, so it is the one to replace.
    if newest(path) == path:
        with suppress(FileInUse):
            make(path)
            return True
    make(_waiting(path))
    return _put_in_place(path)


def _save(state: dict[str, Any], cancelled: Event, path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(state, _Cancellable(file, cancelled))  # type: ignore[arg-type]


class _Cancellable:
    """A file that another thread can stop from being written any further."""

    def __init__(self, file: BinaryIO, cancelled: Event) -> None:
        self._file, self._cancelled, self.flush = file, cancelled, file.flush

    def write(self, content: bytes) -> int:
        if self._cancelled.is_set():
            raise InterruptedError("it was cancelled")
        return self._file.write(content)


def _link_or_copy(source: Path, path: Path) -> None:
    if not _link(source, path):
        with source.open("rb") as original, atomic_write(path) as file:
            shutil.copyfileobj(original, file)


def _link(source: Path, path: Path) -> bool:
    # Not the name that `atomic_write` uses, which would write through a link that a kill left.
    temporary = path.with_name(f".{path.name}.link")
    try:
        temporary.unlink(missing_ok=True)
        temporary.hardlink_to(source)
    except OSError:  # FAT and many network file systems have no hard links.
        return False
    try:
        rename(temporary, path)
    except FileInUse:  # On Windows it may be `source` that is open, and then a copy will do.
        return False
    finally:
        with suppress(OSError):
            temporary.unlink()
    sync_path(path.parent)
    return True


def _waiting(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def newest(path: Path) -> Path:
    return _waiting(path) if _waiting(path).exists() else path


def put_in_place(folder: Path) -> list[Path]:
    """Rename the run's waiting checkpoints. Gives the files that are still in use."""
    paths = [each.with_suffix("") for each in (folder / FOLDER).glob("*.pt.new")]
    return [path for path in paths if not _put_in_place(path)]


def _put_in_place(path: Path) -> bool:
    with suppress(FileInUse):
        rename(_waiting(path), path, patience=0)
        return True
    return False


def read(path: Path, only_small_values: bool = False) -> dict[str, Any]:
    """With `only_small_values` it is quick: the tensors are neither loaded nor checked."""
    path = newest(path)
    try:
        # torch.load does not look at the checksums that torch.save writes.
        with patiently(lambda: path.open("rb"), seconds=0.25) as file:
            with zipfile.ZipFile(file) as archive:
                if not only_small_values and (member := archive.testzip()) is not None:
                    raise Damaged(f"{path} is damaged: the checksum of {member} is wrong")
            file.seek(0)
            device = "meta" if only_small_values else "cpu"
            state = torch.load(file, map_location=device, weights_only=True)
    except (Damaged, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except pickle.UnpicklingError:
        raise Damaged(f"{path} is damaged, or holds objects that would run code to load") from None
    except Exception as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    if not isinstance(state, dict) or "models" not in state or "format_version" not in state:
        raise Damaged(f"{path} is not a pipetrain checkpoint")
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer pipetrain; upgrade to open it")
    return state


def peek(path: Path) -> dict[str, Any] | None:
    """For its small values. Gives None unless it is a checkpoint."""
    for quickly in (True, False):  # Not every kind of tensor can be left unloaded.
        with suppress(Damaged):
            return read(path, only_small_values=quickly)
    return None


def find(folder: Path, name: str | Path) -> Path:
    """`last`, `best`, another file name in the run's checkpoints, or a path."""
    stored = folder / FOLDER
    for path in (stored / f"{name}.pt", stored / name, Path(name)):
        if path.is_file():
            return path
    hint = choices(path.stem for path in stored.glob("*.pt"))
    raise InputError(f'{folder} has no checkpoint "{name}"; {hint}')
