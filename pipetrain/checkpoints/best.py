"""Opens a run's default checkpoint: its best, or else its last."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.checkpoints import files as checkpoints
from pipetrain.records.log import Log
from pipetrain.records.paths import BEST_CHECKPOINT, LAST_CHECKPOINT, checkpoint_files
from pipetrain.records.reader import Unreadable, read_record
from pipetrain.records.weights import best_weights, selects_best


def open_checkpoint(folder: Path, name: str | Path | None) -> tuple[Path, dict[str, Any]]:
    """Without a `name`, the run's best checkpoint, or its last if it has no best."""
    best, run_id = _recorded_best(folder) if name is None else ({}, None)
    if best:
        try:
            return folder / BEST_CHECKPOINT, read_best(folder, best, run_id)
        except checkpoints.Damaged as error:
            if (name := file_of_step(folder, best["step"], run_id)) is None:
                # Earlier releases used last.pt, so their users may well have deleted the rest.
                if "saver" in best or (folder / BEST_CHECKPOINT).exists():
                    raise InputError(
                        f"{error}, and it held the run's best weights. Put it back, or name "
                        f"another checkpoint, such as {folder / LAST_CHECKPOINT}"
                    ) from None
                Log().say(f"{error}, so the last weights are used.", "warning")
    path = checkpoints.find(folder, name or "last")
    return path, checkpoints.read(path)


def _recorded_best(folder: Path) -> tuple[Mapping[str, Any], str | None]:
    """The run's best and its id: from the record or, if that is lost, from a checkpoint."""
    with suppress(Unreadable):
        record = read_record(folder, with_samples=False)
        return best_weights(record), record.attributes["run_id"]
    last = (
        checkpoints.peek(folder / LAST_CHECKPOINT)
        or checkpoints.peek(folder / BEST_CHECKPOINT)
        or {}
    )
    if not selects_best(last.get("pipeline", "")):
        return {}, None
    # A checkpoint of an earlier release has no "best", so any best.pt counts.
    fallback = {"step": 0} if (folder / BEST_CHECKPOINT).exists() else {}
    return last.get("best", fallback), last.get("run_id")


def read_best(folder: Path, best: Mapping[str, Any], run_id: str | None) -> dict[str, Any]:
    """Raises Damaged unless best.pt is the one that `best` describes, or a later best."""
    path = folder / BEST_CHECKPOINT
    if not path.is_file():
        raise checkpoints.Damaged(f"{path} is missing")
    saved = checkpoints.read(path)
    if saved.get("run_id") != run_id or saved["step"] < best["step"]:
        raise checkpoints.Damaged(f"{path} has been replaced by another checkpoint")
    return saved


def file_of_step(folder: Path, step: int, run_id: str | None) -> Path | None:
    for path in checkpoint_files(folder):
        found = checkpoints.peek(path)
        if found and (found.get("run_id"), found["step"]) == (run_id, step):
            with suppress(checkpoints.Damaged):
                checkpoints.read(path)
                return path
    return None
