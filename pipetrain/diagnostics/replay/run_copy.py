"""Trains a run again in a temporary folder and with the ordinary loop, for replays and forks."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows, Snapshot
from pipetrain.api.reading import reading_as
from pipetrain.api.span import Span
from pipetrain.api.view import RunView
from pipetrain.build.progress import FlushClock, Progress
from pipetrain.checkpoints import files as checkpoints
from pipetrain.diagnostics.replay.history import checkpoints_before
from pipetrain.diagnostics.short_plan import probe_table
from pipetrain.pipeline.load import dump, load_plan
from pipetrain.pipeline.overrides import Overrides
from pipetrain.pipeline.plan import Plan
from pipetrain.records import run_folder
from pipetrain.records.log import Log
from pipetrain.records.paths import (
    CHECKPOINTS_FOLDER,
    CODE_FOLDER,
    LAST_CHECKPOINT,
    PIPELINE_FILE,
    SPLITS_FILE,
)
from pipetrain.records.reader import read_record
from pipetrain.records.record import Record
from pipetrain.records.segments import Segment, training_segments
from pipetrain.torch_utils import rng
from pipetrain.training.loop import NonFiniteLoss
from pipetrain.training.session import Session
from pipetrain.training.signals import Signals


class Probe:
    """The base class of objects that watch the copy train, as both a schedule and a saver."""

    def attach(self, run: RunView) -> "Probe":
        self.run = run
        return self

    def before_step(self) -> None:
        pass

    def save(self, snapshot: Snapshot, rows: Rows, summaries: Any) -> None:
        if snapshot.reason == "end":  # The run was later made longer, and goes on from here.
            snapshot.write(Path(LAST_CHECKPOINT))


class RunCopy:
    """A temporary copy of the run in `source`, which is only ever read."""

    def __init__(self, source: Path, record: Record, folder: Path) -> None:
        self.source, self.record, self.folder = source, record, folder
        self.start_step = 0
        self.checkpoint: str | None = None
        """The source's file that the copy starts from, which is of step `start_step`."""
        self.retrained: list[Segment] = []
        """The parts of `history` that the copy has trained again."""
        self.history = training_segments(record)
        self._own_record: Record | None = None
        (folder / CHECKPOINTS_FOLDER).mkdir(parents=True)
        copy_code(source, folder)
        if (source / SPLITS_FILE).is_file():
            shutil.copyfile(source / SPLITS_FILE, folder / SPLITS_FILE)

    @classmethod
    @contextmanager
    def of(cls, source: Path, record: Record) -> Iterator["RunCopy"]:
        with tempfile.TemporaryDirectory(prefix="pipetrain-replay-") as parent, rng.fork_rng():
            yield cls(source, record, Path(parent, source.name))

    def take_checkpoint(self, before: int) -> dict[str, Any] | None:
        """Starts the copy from the latest valid checkpoint before that step, if any."""
        copy, record = self.folder / LAST_CHECKPOINT, self.record
        for step, name in checkpoints_before(record, before):
            saved = copy_checkpoint(self.source / name, copy, record, step)
            if saved is not None and self.can_resume_from(saved):
                self.start_step, self.checkpoint = step, name
                self._own_record = replace(
                    record, attributes=record.attributes | {"resume_points": {}}
                )
                return saved
        copy.unlink(missing_ok=True)
        return None

    def can_resume_from(self, saved: Mapping[str, Any]) -> bool:
        """A stateless stream restarts on a resume, so the copy resumes only where the run did."""
        if saved["data"]["sizes"]["train"] is not None:
            return True
        was_resumed = any(segment.after == saved["step"] for segment in self.history)
        return was_resumed or saved["components"]["data:train"]["stream"] is not None

    def plan(self, segment: Segment, overrides: Overrides, probe: Probe, savers: bool) -> Plan:
        """The segment's pipeline with the probe, no reporters, and savers only if `savers`."""
        left_out = ("reporters",) if savers else ("reporters", "savers")
        # The data is the same throughout, and the latest pipeline knows where it has moved to.
        pipeline = segment.pipeline | {"data": self.history[-1].pipeline["data"]}
        tables = {name: table for name, table in pipeline.items() if table and name not in left_out}
        file = self.folder / PIPELINE_FILE
        file.write_text(dump(tables), encoding="utf-8")
        plan = load_plan(file, overrides)
        plan = plan.with_sections(
            schedules={
                **plan.sections["schedules"],
                **probe_table("schedules", "replay", probe.attach),
            },
            reporters={},
            # The first saver is called last, so the probe's checkpoints have the others' new state.
            savers={
                **probe_table("savers", "replay", probe.attach),
                **(plan.sections["savers"] if savers else {}),
            },
        )
        if any(str(override).startswith("run.device") for override in overrides):
            return plan
        # This machine may lack the run's accelerator.
        device = "cpu" if segment.attributes["device"] == "cpu" else "auto"
        return replace(plan, run=replace(plan.run, device=device))

    def open(self, plan: Plan) -> Session:
        """A session that resumes the copy."""
        clock, attributes = partial(_RecordedClock, self.record), self.record.attributes
        with reading_as(attributes):
            session = Session.open(
                plan,
                self.folder,
                Log(quiet=True),
                self._own_record,
                make_clock=clock,
                in_scratch=True,
            )
        if session.state.data.fingerprint != attributes["data_fingerprint"]:
            raise InputError(f"the data has changed since {self.source} was trained; put it back")
        return session

    def train(
        self, step: int, plan_for: Callable[[Segment], Plan], save: bool
    ) -> tuple[Session, Record]:
        """Trains up to `step`, unless it ends sooner, and resumes wherever the run was resumed."""
        history = [segment for segment in self.history if segment.after < step]
        ends = [*(segment.after for segment in history[1:]), step]
        for segment, end in zip(history, ends, strict=True):
            if end <= self.start_step:
                continue
            session = self.open(plan_for(segment))
            # A loss that is not finite may be just what was asked for.
            with suppress(NonFiniteLoss):
                session.train(until=Span(f"{end} steps"), save=save or end < step)
            self.retrained.append(segment)
            self._own_record = record = read_record(self.folder)
            if len(record.tables["train"]) < end:
                break
        return session, record


def copy_code(source: Path, folder: Path) -> None:
    """File by file, since the copy of a read-only folder must not be read-only."""
    for file in (source / CODE_FOLDER).rglob("*"):
        if file.is_file():
            run_folder.write(folder / file.relative_to(source), file.read_bytes())


def copy_checkpoint(file: Path, copy: Path, record: Record, step: int) -> dict[str, Any] | None:
    """Copies a checkpoint, and gives its content if it is valid and of this run and step.

    The copy is what is checked, since a live run may replace or prune the file at any moment.
    """
    with suppress(FileNotFoundError, checkpoints.Damaged):
        shutil.copyfile(checkpoints.newest(file), copy)
        saved = checkpoints.read(copy)
        if (saved.get("run_id"), saved["step"]) == (record.attributes["run_id"], step):
            return saved
    return None


class _RecordedClock(FlushClock):
    """Replays the recorded times, so that intervals in seconds fall on the same steps."""

    def __init__(self, record: Record, progress: Progress, signals: Signals) -> None:
        super().__init__(progress, signals)
        self._trained, valid = record.tables["train"]["time"], record.tables["valid"]
        self._validated = dict(zip(valid["step"].tolist(), valid["time"].tolist(), strict=True))

    def tick(self, now: float, stop_reason: str | None) -> bool:
        progress = self._progress
        seconds = float(self._trained[progress.step - 1])
        if progress.validation:
            seconds = self._validated.get(progress.step, seconds)
        self.origin = 0.0
        return super().tick(seconds, stop_reason)
