"""Moves aside the checkpoints that a resume cannot use and would otherwise overwrite."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.checkpoints import files as checkpoints
from pipetrain.records.log import Log
from pipetrain.records.paths import (
    LAST_CHECKPOINT,
    checkpoint_files,
    damaged_path,
    next_set_aside_folder,
    partial_checkpoint_files,
)
from pipetrain.records.record import Record
from pipetrain.toolkit.files import rename


def lacks_rows(record: Record, saved: dict[str, Any]) -> bool:
    """Whether the checkpoint is ahead of the record, as after the loss of its journal."""
    needed = saved["rows_before_end"] or saved["rows"]
    return any(len(record.tables[table]) < rows for table, rows in needed.items())


def checkpoints_to_set_aside(
    folder: Path, record: Record, step: int, damaged: Sequence[Path]
) -> list[Path]:
    """The valid checkpoints that training on from `step` may never reproduce."""
    points = record.attributes.get("resume_points", {})
    found = []
    for path in checkpoint_files(folder):
        name = path.relative_to(folder).as_posix()
        if path in damaged or (name != LAST_CHECKPOINT and points.get(name, step + 1) <= step):
            continue
        if (saved := checkpoints.peek(path)) is None:
            continue  # Another saver's file, perhaps, with weights alone.
        is_this_run = saved.get("run_id") == record.attributes["run_id"]
        if not is_this_run or (saved["step"] > step and (damaged or lacks_rows(record, saved))):
            found.append(path)
    return found


def with_hard_links(folder: Path, damaged: Sequence[Path]) -> list[Path]:
    """Adds the hard links to the damaged checkpoints, which earlier releases made."""
    files = [checkpoints.newest(path) for path in damaged]
    links = [
        path
        for path in checkpoint_files(folder)
        if path.exists() and any(map(checkpoints.newest(path).samefile, files))
    ]
    return list(dict.fromkeys([*damaged, *links]))


def set_aside_checkpoints(
    folder: Path, damaged: Sequence[Path], valid: Sequence[Path], log: Log
) -> None:
    for leftover in partial_checkpoint_files(folder):
        with suppress(PermissionError):  # Windows keeps a link while its file is open.
            leftover.unlink()
    for path in damaged:
        rename(checkpoints.newest(path), damaged_path(path))
    if valid:
        aside = next_set_aside_folder(folder)
        aside.mkdir()
        for path in valid:
            for file in {path, checkpoints.newest(path)}:
                rename(file, aside / file.name)
        names = ", ".join(path.name for path in valid)
        log.say(f"Moved {names} to {aside}, so that none is written over.", "warning")
    checkpoints.rename_staged(folder)
    checkpoints.break_hard_links(folder)
