"""Gets a run's state after any step, from a checkpoint or by training up to that step again."""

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
from pipetrain.diagnostics.replay.run_copy import Probe, RunCopy
from pipetrain.pipeline.load import dump
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records.log import Log
from pipetrain.records.paths import FORK_CHECKPOINT
from pipetrain.records.record import Record
from pipetrain.records.segments import Segment, segment_of
from pipetrain.training.saving import contents
from pipetrain.training.state import RunState

_MAX_STEPS_LISTED = 8


@dataclass(frozen=True)
class StepState:
    """What a checkpoint of one step holds."""

    saved: dict[str, Any]
    checkpoint: str | None = None
    """The name of the run's checkpoint of that step, if it kept one."""
    rebuilt: Record | None = None
    """Otherwise the record of the steps that were trained again."""


def state_after(
    run_copy: RunCopy, step: int, latest_start: int, overrides: Mapping[str, Any], log: Log
) -> StepState:
    """The state after `step`. Checkpoints later than `latest_start` are not used."""
    saved = run_copy.take_checkpoint(before=latest_start + 1)
    if saved is not None and saved["step"] == step:
        return StepState(saved, checkpoint=run_copy.checkpoint)
    del saved  # It may be large, and the session reads its own.
    last = _last_step_to_train(run_copy, step)
    probe = _SavesAt(step)

    def plan_for(segment: Segment) -> Plan:
        plan = run_copy.plan(segment, overrides, probe, savers=True)
        # A saver that is given a path would write outside the temporary folder.
        savers = {
            name: saver for name, saver in plan.sections["savers"].items() if not _has_path(saver)
        }
        plan = plan.with_sections(savers=savers)
        # Another thread count may change the weights by less than a loss would show.
        return replace(plan, run=replace(plan.run, threads=segment.attributes.get("threads")))

    segment, file = segment_of(run_copy.history, step), run_copy.folder / FORK_CHECKPOINT
    if step == 0:
        _save_start(run_copy.open(plan_for(segment)).state, file)
    else:
        log.say(f"Training steps {run_copy.start_step + 1} to {step} again, in a temporary folder.")
    rebuilt = Record()
    if last:
        try:
            session, rebuilt = run_copy.train(last, plan_for, save=last == step)
        except RunFailed as error:  # As when the weights are not finite by then.
            raise _refusal(run_copy, step, str(error).partition(". ")[0]) from None
        _confirm(run_copy, rebuilt, session.state, step, last)
        if step:
            log.say("Their losses equal the record's, bit for bit.")
    if not file.exists():
        raise _refusal(
            run_copy, step, "its loss was not finite, so there is no state to go on from"
        )
    saved = checkpoints.read(file)
    if saved["progress"]["batch"] and not run_copy.can_resume_from(saved):
        problem = (
            "the stream saves no position, so the fork would read it from its start again; give it "
            "state_dict and load_state_dict, or fork at the end of an epoch"
        )
        raise _refusal(run_copy, step, problem)
    return StepState(saved | {"pipeline": dump(segment.pipeline)}, rebuilt=rebuilt)


def _has_path(saver: Component) -> bool:
    return any(isinstance(value, Path) and value.is_absolute() for value in saver.options.values())


def _last_step_to_train(run_copy: RunCopy, step: int) -> int:
    """The next step, if it is on record, since only its loss confirms this step's update."""
    for segment in run_copy.history:
        is_retrained = segment is segment_of(run_copy.history, run_copy.start_step + 1) or (
            run_copy.start_step < segment.after < step
        )
        if step and is_retrained and (count := segment.attributes.get("processes", 1)) > 1:
            problem = f"it trained in {count} processes, and a rebuild in one would differ"
            raise _refusal(run_copy, step, problem)
    is_one_process = segment_of(run_copy.history, step + 1).attributes.get("processes", 1) == 1
    return step + 1 if is_one_process and step < len(run_copy.record.tables["train"]) else step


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
    """Writes the checkpoint of step 0, at which no saver is called."""
    saved = contents.capture(state, contents.rng_and_modes(state))
    checkpoints.write(file, saved | {"rows": {}, "rows_before_end": None})


def _confirm(run_copy: RunCopy, rebuilt: Record, state: RunState, step: int, last: int) -> None:
    differences = [
        confirm.first_difference(run_copy.record.tables[table], rebuilt.tables[table])
        for table in ("train", "summary/valid")
    ]
    trained = rebuilt.tables["train"]
    if len(trained) < last and np.isfinite(trained["loss"]).all():
        differences.append(len(trained) + 1)
    if steps := [found for found in differences if found is not None]:
        reasons = confirm.known_causes(run_copy, state) or [confirm.NOT_REPEATABLE]
        lines = [
            f"when it is trained again, it differs from its record at step {min(steps)}",
            *reasons,
        ]
        raise _refusal(run_copy, step, "\n- ".join(lines))


def _refusal(run_copy: RunCopy, step: int, problem: str) -> InputError:
    written = checkpoints_before(run_copy.record, len(run_copy.record.tables["train"]) + 1)
    kept = {saved_at for saved_at, name in written if (run_copy.source / name).exists()}
    nearest = sorted(sorted(kept, key=lambda saved_at: abs(saved_at - step))[:_MAX_STEPS_LISTED])
    steps = ", ".join(map(str, nearest))
    advice = f"\nThese steps have checkpoints, and need no rebuilding: {steps}." if kept else ""
    return InputError(f"{run_copy.source} cannot be forked at step {step}: {problem}.{advice}")
