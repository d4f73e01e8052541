"""Decides whether best.pt still counts after a resume, and restores the file if it does.

The record and every checkpoint describe the best as in `records/weights.py`, plus its `saver`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.checkpoints import files as checkpoints
from pipetrain.checkpoints.best import file_of_step, read_best
from pipetrain.checkpoints.encoding import encode
from pipetrain.pipeline.changes import Change
from pipetrain.records.paths import (
    BEST_CHECKPOINT,
    CHECKPOINT_SUFFIX,
    damaged_path,
    former_best_path,
)
from pipetrain.records.record import Record
from pipetrain.records.weights import ATTRIBUTE, best_weights, changes_the_loss
from pipetrain.toolkit.files import rename
from pipetrain.training.saving.loss_code import loss_digests
from pipetrain.training.state import RunState

_NAME = Path(BEST_CHECKPOINT).name


def has_new_loss(state: RunState, saved: Mapping[str, Any], changes: Sequence[Change]) -> bool:
    """Whether the loss's options, or its code or a monitor's, differ from a checkpoint's."""
    if not Rule.BEST_RESETS_WITH_LOSS.applies(state.data.reading_version):
        return False
    # A live loss that is created again with the same options is the same loss.
    if any(changes_the_loss(change.key) and change.old != change.new for change in changes):
        return True
    earlier = saved.get("loss_code", {})
    return any(earlier.get(key, digest) != digest for key, digest in loss_digests(state).items())


@dataclass
class StartingBest:
    """The best that a resumed run starts with, and whether best.pt holds it."""

    best: dict[str, Any] = field(default_factory=dict)
    file_matches: bool = True
    source: Path | None = None
    """Another file with that checkpoint, from which best.pt can be copied."""

    def repair_file(self, folder: Path) -> None:
        """A best.pt that does not match is kept, under a name that nothing reads by default."""
        if self.file_matches:
            return
        path = folder / BEST_CHECKPOINT
        if path.exists():
            former = checkpoints.peek(path)
            kept = former_best_path(folder, former["step"]) if former else damaged_path(path)
            if self.source == kept:
                kept = damaged_path(path)
            for file in dict.fromkeys([path, checkpoints.newest(path)]):
                rename(file, kept)
        if self.source is not None:
            checkpoints.duplicate(self.source, path)


def starting_best(
    state: RunState, record: Record, saved: Mapping[str, Any], new_loss: bool, in_scratch: bool
) -> StartingBest:
    """Call this on rank 0, once the savers have their state from the checkpoint `saved`."""
    best, run_id = dict(saved.get("best", {})), record.attributes["run_id"]
    if not best:
        return StartingBest(file_matches=False)
    saver, step = state.section("savers").get(best["saver"]), best["step"]
    key = f"savers.{best['saver']}"
    if (
        new_loss
        or saver is None
        or _score_in(_state_of(state, key)) != _score_in(saved["components"].get(key))
    ):
        what = "loss" if new_loss else "monitor"
        state.log.say(f"The {what} has changed, so the best of step {step} no longer counts.")
        return StartingBest(file_matches=False)
    if in_scratch:  # A scratch copy has none of the run's earlier files.
        return StartingBest(best)
    try:
        if read_best(state.folder, best, run_id)["step"] == step:
            return StartingBest(best)
        problem = f"{state.folder / BEST_CHECKPOINT} is of a later step"
    except checkpoints.Damaged as error:
        problem = str(error)
    if source := file_of_step(state.folder, step, run_id):
        state.log.say(f"{problem}. It is made again from {source.name}.", "warning")
        return StartingBest(best, file_matches=False, source=source)
    if best == best_weights(record):
        raise InputError(
            f"{problem}, and it held the run's best weights, of step {step}. Put it back, or go "
            f"on without a best: --set {key}.monitor=[]"
        )
    # The run has gone back to before the step that replaced best.pt, and will reach it again.
    if _NAME in (saver_state := _state_of(state, key)):
        saver.load_state_dict({name: score for name, score in saver_state.items() if name != _NAME})
    state.log.say(f"The best of step {step} is gone, so the next one takes its place.", "warning")
    return StartingBest(file_matches=False)


def set_in(record: Record, best: Mapping[str, Any]) -> None:
    """Stores the best in the record. With none, the former best's per-sample table is dropped."""
    record.attributes[ATTRIBUTE] = dict(best)
    if not best:
        record.samples.pop("best/valid", None)


def _state_of(state: RunState, key: str) -> Any:
    saver = state.stateful().get(key)
    return {} if saver is None else encode(saver.state_dict(), key)


def _score_in(saver_state: Any) -> str:
    """The default saver keeps each best score, with its monitor, under its file's name."""
    is_by_file = isinstance(saver_state, Mapping) and any(map(_is_file_name, saver_state))
    return repr(saver_state.get(_NAME) if is_by_file else saver_state or {})


def _is_file_name(key: object) -> bool:
    return str(key).endswith(CHECKPOINT_SUFFIX)
