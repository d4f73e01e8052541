"""Trains a run again as far as one step, in a scratch folder and through the ordinary loop."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.protocols import Rows, Snapshot
from pipetrain.api.span import Span
from pipetrain.api.view import RunView
from pipetrain.pipeline.load import dump, load_plan
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.stats.reader import read_record
from pipetrain.stats.record import Record
from pipetrain.training.attempt import Attempt
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.folder import PIPELINE_FILE
from pipetrain.training.log import Log
from pipetrain.training.progress import Progress
from pipetrain.training.resuming import checkpoints
from pipetrain.training.stops import Interrupted, Stops
from pipetrain.trials.replay.history import Stretch, checkpoints_before, stretches

# No table can have this name, so it is free in every pipeline.
_PROBE = "(replay)"


@dataclass(frozen=True)
class Rerun:
    run: Assembly
    """Its view has the step's batch and output. Its weights are those from before the step."""
    rows: Rows
    after: int
    checkpoint: str | None
    stretches: Sequence[Stretch]


def rerun(
    folder: Path, record: Record, step: int, overrides: Sequence[str], scratch: Path
) -> Rerun:
    """Where the run was resumed, so is this one, with the same changes."""
    if (folder / "code").is_dir():
        shutil.copytree(folder / "code", scratch / "code")
    history = [each for each in stretches(record) if each.after < step]
    resumed_at = {each.after for each in history}
    after, checkpoint = _take_checkpoint(folder, record, step, resumed_at, scratch)
    ends = [*(each.after for each in history[1:]), step]
    route = [(each, end) for each, end in zip(history, ends, strict=True) if end > after]
    Log().say(f"Training again from step {after + 1} to {step}, in a temporary folder.")
    so_far = None
    if checkpoint is not None:
        so_far = replace(record, attributes=record.attributes | {"resume_points": {}})
    for stretch, end in route:
        probe = _Probe(end, is_goal=end == step)
        plan = _plan(stretch, overrides, scratch, probe)
        attempt = Attempt(plan, scratch, Log(quiet=True), so_far)
        if attempt.run.data.fingerprint != record.attributes["data_fingerprint"]:
            raise InputError(f"the data has changed since {folder} was trained; put it back")
        _train(attempt, record)
        so_far = read_record(scratch)
        rows = so_far.tables["train"]
        if len(rows) < end:
            raise RunFailed(
                f"Step {step} cannot be rebuilt: the replay took another course than the record, "
                f"and ended after step {len(rows)}. `pipetrain verify` looks for the cause."
            )
    probe.restore_weights()
    return Rerun(attempt.run, rows, after, checkpoint, [each for each, _ in route])


def _take_checkpoint(
    folder: Path, record: Record, step: int, resumed_at: Collection[int], scratch: Path
) -> tuple[int, str | None]:
    """A copy is checked and used, since a live run may replace or prune the file at any moment."""
    copy = scratch / checkpoints.LAST
    copy.parent.mkdir()
    for at, name in checkpoints_before(record, step):
        with suppress(FileNotFoundError, checkpoints.Damaged):
            shutil.copyfile(folder / name, copy)
            saved = checkpoints.read(copy)
            if saved["step"] == at and (at in resumed_at or _holds_place_in_data(saved)):
                return at, name
    copy.unlink(missing_ok=True)
    return 0, None


def _holds_place_in_data(saved: Mapping[str, Any]) -> bool:
    """A stream with no state starts again on a resume, so it is resumed only where it first was."""
    is_stream = saved["data"]["sizes"]["train"] is None
    return not is_stream or saved["components"]["data:train"]["stream"] is not None


def _plan(stretch: Stretch, overrides: Sequence[str], scratch: Path, probe: "_Probe") -> Plan:
    tables = {
        name: table
        for name, table in stretch.pipeline.items()
        if table and name not in ("reporters", "savers")
    }
    (scratch / PIPELINE_FILE).write_text(dump(tables), encoding="utf-8")
    plan = load_plan(scratch / PIPELINE_FILE, overrides)

    def component(section: str) -> dict[str, Component]:
        key = f"{section}.{_PROBE}"
        return {_PROBE: Component(key, "replay", probe.attach, injected={"run": RunView})}

    sections = {
        "schedules": {**plan.sections["schedules"], **component("schedules")},
        "reporters": component("reporters") if probe.is_goal else {},
        "savers": component("savers"),
    }
    plan = replace(plan, sections={**plan.sections, **sections})
    if any(override.startswith("run.device") for override in overrides):
        return plan
    # The accelerator that trained it need not be here.
    device = "cpu" if stretch.attributes["device"] == "cpu" else "auto"
    return replace(plan, run=replace(plan.run, device=device))


def _train(attempt: Attempt, record: Record) -> None:
    attempt.stops = Stops(interactive=False)
    facts = attempt.run.facts
    facts.progress = _on_recorded_clock(facts.progress, record)
    try:
        attempt.train()
    except _Arrived:
        pass
    except RunFailed:
        # A loss that is not finite may be just what was asked for.
        if not attempt.run.recorders["train"].bad_loss:
            raise
    except Interrupted:
        raise KeyboardInterrupt from None


def _on_recorded_clock(progress: Progress, record: Record) -> Progress:
    """Lengths, schedules and validations that go by time then fall where they first did."""
    trained, valid = record.tables["train"]["time"], record.tables["valid"]
    validated = dict(zip(valid["step"].tolist(), valid["time"].tolist(), strict=True))

    class Recorded(Progress):
        @property
        def seconds(self) -> float:
            if self.validated_step == self.step and self.step in validated:
                return float(validated[self.step])
            return float(trained[self.step - 1]) if self.step else 0.0

        @seconds.setter
        def seconds(self, measured: float) -> None:
            pass

    return Recorded(**asdict(progress))


class _Arrived(BaseException):
    """Leaves the loop. The host would take an Exception for a reporter's fault, and go on."""


class _Probe:
    """A schedule, a reporter and a saver in one, which ends an attempt after step `end`."""

    def __init__(self, end: int, is_goal: bool) -> None:
        self.every = Span(f"{end} steps")
        self.is_goal = is_goal
        self._end = end
        self._weights: dict[nn.Module, dict[str, Tensor]] = {}

    def attach(self, run: RunView) -> "_Probe":
        self._run = run
        return self

    def before_step(self) -> None:
        if self.is_goal and self._run.step == self._end - 1:
            parts = (*self._run.models.values(), *self._run.losses.values())
            self._weights = {part: _weights(part) for part in parts if isinstance(part, nn.Module)}

    def report(self, split: str, rows: Rows) -> None:
        if self._run.step == self._end:
            raise _Arrived

    def save(self, snapshot: Snapshot, rows: Rows, summaries: Any) -> None:
        if self._run.step == self._end:
            snapshot.write(Path(checkpoints.LAST))
            raise _Arrived

    def restore_weights(self) -> None:
        for module, weights in self._weights.items():
            module.load_state_dict(weights, strict=False)


def _weights(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    return {
        key: value.detach().clone()
        for key, value in state.items()
        if isinstance(value, Tensor) and not is_lazy(value)
    }
