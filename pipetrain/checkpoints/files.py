"""Checkpoint files: written atomically, and verified when they are read.

No two names share a file, so a program that edits one checkpoint changes no other. While another
program has a checkpoint open, which on Windows blocks a rename, the new one is staged beside it.
"""

import os
import pickle
import shutil
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO

import torch

from pipetrain.api.errors import InputError, choices
from pipetrain.checkpoints.copies import on_cpu
from pipetrain.checkpoints.encoding import FORMAT_VERSION
from pipetrain.records.paths import (
    CHECKPOINTS_FOLDER,
    checkpoint_files,
    checkpoint_path,
    checkpoints_with_staged_file,
    staged_path,
)
from pipetrain.toolkit import atomic_write
from pipetrain.toolkit.disk_errors import FileInUse, retry_while_in_use
from pipetrain.toolkit.files import rename

_BYTES_AT_ONCE = 64 << 20


class Damaged(InputError):
    """A file that cannot be trusted as a checkpoint."""


def write(path: Path, state: dict[str, Any], cancelled: Event | None = None) -> bool:
    """Returns False if another program has `path` open, so that the checkpoint is staged."""
    return _write_or_stage(path, partial(_save, on_cpu(state), cancelled or Event()))


def duplicate(source: Path, path: Path, cancelled: Event | None = None) -> bool:
    """As `write`, but copies a checkpoint that is on disk."""
    return _write_or_stage(path, partial(_copy, newest(source), cancelled or Event()))


def break_hard_links(folder: Path) -> None:
    """Earlier releases gave one file several names."""
    for path in checkpoint_files(folder):
        if path.is_file() and newest(path).stat().st_nlink > 1:
            duplicate(path, path)


def _write_or_stage(path: Path, make: Callable[[Path], None]) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A staged file counts as the newer, so if there is one, it must be the file to replace.
    if newest(path) == path:
        with suppress(FileInUse):
            make(path)
            return True
    make(staged_path(path))
    return _rename_staged(path)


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


def _copy(source: Path, cancelled: Event, path: Path) -> None:
    # The source is closed first, since it may be the file that is replaced.
    with atomic_write(path) as file, source.open("rb") as original:
        copied = _copy_in_kernel(original, file, cancelled)
        original.seek(copied)
        file.seek(copied)
        shutil.copyfileobj(original, _Cancellable(file, cancelled))


def _copy_in_kernel(original: BinaryIO, file: BinaryIO, cancelled: Event) -> int:
    """Returns the bytes copied. XFS, Btrfs and ZFS share blocks, and NFS copies on the server."""
    copied = 0
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # Not every disk, or build of Python, has it.
            while not cancelled.is_set() and (
                count := os.copy_file_range(original.fileno(), file.fileno(), _BYTES_AT_ONCE)
            ):
                copied += count
    return copied


def newest(path: Path) -> Path:
    """The file to read for a checkpoint: its staged replacement, if there is one."""
    return staged_path(path) if staged_path(path).exists() else path


def rename_staged(folder: Path) -> list[Path]:
    """Moves the run's staged checkpoints into place. Returns the files still in use."""
    return [path for path in checkpoints_with_staged_file(folder) if not _rename_staged(path)]


def _rename_staged(path: Path) -> bool:
    with suppress(FileInUse):
        rename(staged_path(path), path, patience=0)
        return True
    return False


def read(path: Path, only_small_values: bool = False) -> dict[str, Any]:
    """Loads and verifies a checkpoint. `only_small_values` skips the tensors, and is quick."""
    path = newest(path)
    try:
        # torch.load does not look at the checksums that torch.save writes.
        with retry_while_in_use(lambda: path.open("rb"), seconds=0.25) as file:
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
        if path.suffix in (".safetensors", ".onnx"):
            raise Damaged(f"{path} is not a pipetrain checkpoint") from None
        raise Damaged(f"{path} is damaged: {error}") from None
    if not isinstance(state, dict) or "models" not in state or "format_version" not in state:
        raise Damaged(f"{path} is not a pipetrain checkpoint")
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer pipetrain; upgrade to open it")
    return state


def peek(path: Path) -> dict[str, Any] | None:
    """Reads a checkpoint's small values. Returns None if the file is no checkpoint."""
    for quickly in (True, False):  # Not every kind of tensor can be left unloaded.
        with suppress(Damaged):
            return read(path, only_small_values=quickly)
    return None


def find(folder: Path, name: str | Path) -> Path:
    """Resolves `last`, `best`, another file name in the run's checkpoints, or a path."""
    for path in (checkpoint_path(folder, name), folder / CHECKPOINTS_FOLDER / name, Path(name)):
        if path.is_file():
            return path
    hint = choices(path.stem for path in checkpoint_files(folder))
    raise InputError(f'{folder} has no checkpoint "{name}"; {hint}')
