"""Checkpoint files: written whole or not at all, and checked before they are believed."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.errors import InputError, choices
from pipetrain.stats.files import atomic
from pipetrain.training.resuming.state import FORMAT_VERSION

FOLDER = "checkpoints"
LAST = f"{FOLDER}/last.pt"


class Damaged(InputError):
    pass


def write(path: Path, state: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            # When the disk fills, torch's clean-up raises an error of its own over the real one.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read(path: Path) -> dict[str, Any]:
    try:
        # torch.load does not look at the checksums that torch.save writes.
        with zipfile.ZipFile(path) as archive:
            if (member := archive.testzip()) is not None:
                raise Damaged(f"{path} is damaged: the checksum of {member} is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (Damaged, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError:
        raise Damaged(f"{path} is damaged, or holds objects that would run code to load") from None
    except Exception as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    if not isinstance(state, dict) or "models" not in state or "format_version" not in state:
        raise Damaged(f"{path} is not a pipetrain checkpoint")
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer pipetrain; upgrade to open it")
    return state


def find(folder: Path, name: str | Path) -> Path:
    """`last`, `best`, another file name in the run's checkpoints, or a path."""
    stored = folder / FOLDER
    for path in (stored / f"{name}.pt", stored / name, Path(name)):
        if path.is_file():
            return path
    hint = choices(path.stem for path in stored.glob("*.pt"))
    raise InputError(f'{folder} has no checkpoint "{name}"; {hint}')
