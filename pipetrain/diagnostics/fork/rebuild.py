"""A run's whole state after any one of its steps: a checkpoint that it kept, or one made again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.protocols import Rows, Snapshot
from pipetrain.api.span import Span
from pipetrain.checkpoints import files as checkpoints
from pipetrain.diagnostics.replay import confirm
from pipetrain.diagnostics.replay.history import checkpoints_before
from pipetrain.diagnostics.replay.scratch import Probe, Scratch
from pipetrain.pipeline.load import dump
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records.log import Log
from pipetrain.records.paths import FORK_CHECKPOINT
from pipetrain.records.record import Record
from pipetrain.records.stretches import Stretch, stretch_of
from pipetrain.training.saving import contents
from pipetrain.training.state import RunState

_MOST_STEPS_NAMED = 8


@dataclass(frozen=True)
class State:
    """What a checkpoint of one step holds."""

    saved: dict[str, Any]
    written: str | None = None
    """The run's own file, if it kept one of that step."""
    rebuilt: Record | None = None
    """Otherwise the record of the steps that were trained again."""


def state_after(
    scratch: Scratch, step: int, since: int, overrides: Mapping[str, Any], log: Log
) -> State:
    """It starts from no checkpoint later than step `since`."""
    saved = scratch.take_checkpoint(before=since + 1)
    if saved is not None and saved["step"] == step:
        return State(saved, written=scratch.checkpoint)
    del saved  # It may be large, and the session reads its own.
    last = _step_to_confirm_by(scratch, step)
    probe = _SavesAt(step)

    def plan_for(stretch: Stretch) -> Plan:
        plan = scratch.plan(stretch, overrides, probe, savers=True)
        # One that is given a path would write outside the temporary folder.
        savers = {name: it for name, it in plan.sections["savers"].items() if not _has_path(it)}
        plan = plan.with_sections(savers=savers)
        # Another count may round the weights otherwise, and too slightly for a loss to show it.
        return replace(plan, run=replace(plan.run, threads=stretch.attributes.get("threads")))

    stretch, file = stretch_of(scratch.history, step), scratch.folder / FORK_CHECKPOINT
    if step == 0:
        _save_start(scratch.open(plan_for(stretch)).state, file)
    else:
        log.say(f"Training steps {scratch.after + 1} to {step} again, in a temporary folder.")
    rebuilt = Record()
    if last:
        try:
            session, rebuilt = scratch.train(last, plan_for, save=last == step)
        except RunFailed as error:  # As when the weights are not finite by then.
            raise _refusal(scratch, step, str(error).partition(". ")[0]) from None
        _confirm(scratch, rebuilt, session.state, step, last)
        if step:
            log.say("Their losses equal the record's, bit for bit.")
    if not file.exists():
        raise _refusal(scratch, step, "its loss was not finite, so there is no state to go on from")
    saved = checkpoints.read(file)
    if saved["progress"]["batch"] and not scratch.can_go_on_from(saved):
        problem = (
            "the stream saves no position, so the fork would read it from its start again; give it "
            "state_dict and load_state_dict, or fork at the end of an epoch"
        )
        raise _refusal(scratch, step, problem)
    return State(saved | {"pipeline": dump(stretch.pipeline)}, rebuilt=rebuilt)


def _has_path(saver: Component) -> bool:
    return any(isinstance(each, Path) and each.is_absolute() for each in saver.options.values())


def _step_to_confirm_by(scratch: Scratch, step: int) -> int:
    """The next, if it is on record, since only its loss shows what the step did to the weights."""
    for stretch in scratch.history:
        is_on_the_way = stretch is stretch_of(scratch.history, scratch.after + 1) or (
            scratch.after < stretch.after < step
        )
        if step and is_on_the_way and (count := stretch.attributes.get("processes", 1)) > 1:
            problem = f"it trained in {count} processes, and a rebuild in one would differ"
            raise _refusal(scratch, step, problem)
    is_alone = stretch_of(scratch.history, step + 1).attributes.get("processes", 1) == 1
    return step + 1 if is_alone and step < len(scratch.record.tables["train"]) else step


class _SavesAt(Probe):
    """Writes a checkpoint of one step, once its validation is done."""

    def __init__(self, step: int) -> None:
        self._step = step
        self.every = Span(f"{step} steps" if step else "never")

    def save(self, snapshot: Snapshot, rows: Rows, summaries: Any) -> None:
        super().save(snapshot, rows, summaries)
        if self.run.step == self._step:
            snapshot.write(Path(FORK_CHECKPOINT), resume_point=False)


def _save_start(state: RunState, file: Path) -> None:
    """No saver is called before step 1."""
    saved = contents.capture(state, contents.rng_and_modes(state))
    checkpoints.write(file, saved | {"rows": {}, "rows_before_end": None})


def _confirm(scratch: Scratch, rebuilt: Record, state: RunState, step: int, last: int) -> None:
    differences = [
        confirm.first_difference(scratch.record.tables[table], rebuilt.tables[table])
        for table in ("train", "summary/valid")
    ]
    trained = rebuilt.tables["train"]
    if len(trained) < last and np.isfinite(trained["loss"]).all():
        differences.append(len(trained) + 1)
    if steps := [each for each in differences if each is not None]:
        reasons = confirm.known_causes(scratch, state) or [confirm.NOT_REPEATABLE]
        lines = [
            f"when it is trained again, it differs from its record at step {min(steps)}",
            *reasons,
        ]
        raise _refusal(scratch, step, "\n- ".join(lines))


def _refusal(scratch: Scratch, step: int, problem: str) -> InputError:
    written = checkpoints_before(scratch.record, len(scratch.record.tables["train"]) + 1)
    kept = {at for at, name in written if (scratch.source / name).exists()}
    nearest = sorted(sorted(kept, key=lambda at: abs(at - step))[:_MOST_STEPS_NAMED])
    steps = ", ".join(map(str, nearest))
    advice = f"\nThese steps have checkpoints, and need no rebuilding: {steps}." if kept else ""
    return InputError(f"{scratch.source} cannot be forked at step {step}: {problem}.{advice}")
