"""The one way into the loop. `run`, `evaluate`, `verify`, `replay` and the test kit all use it."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.reading import reading_as
from pipetrain.api.span import Span
from pipetrain.build.builder import Builder
from pipetrain.build.data import build_data
from pipetrain.build.progress import FlushClock, Progress
from pipetrain.data.audit import audit, describe_late_split
from pipetrain.data.loading.stream_sync import StreamsDiffer
from pipetrain.data.same_data import compare_data
from pipetrain.data.split_digests import split_digests
from pipetrain.data.targets import chance_scores
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Plan
from pipetrain.records import run_folder
from pipetrain.records.log import Log
from pipetrain.records.origin import write_origin
from pipetrain.records.paths import LOG_FILE, PIPELINE_FILE
from pipetrain.records.record import Record
from pipetrain.records.splits import write_splits
from pipetrain.toolkit.disk_errors import find_disk_error
from pipetrain.torch_utils.modes import set_flags
from pipetrain.training.building.build_run import build_run
from pipetrain.training.error_notes import add_error_context
from pipetrain.training.lockstep_clock import LockstepClock
from pipetrain.training.loop import Loop, NonFiniteLoss
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.reporting.reporters import Reporters
from pipetrain.training.saving import contents, live_objects, pending, resume, warm_start
from pipetrain.training.saving.checkpointer import Checkpointer
from pipetrain.training.saving.set_aside import set_aside_checkpoints
from pipetrain.training.shared_cores import sharing_cores
from pipetrain.training.signals import Interrupted, Signals
from pipetrain.training.state import RunState

MakeClock = Callable[[Progress, Signals], FlushClock]


class Session:
    """Takes a built run from its starting point to a closed record, however it ends.

    `open` builds the run and leaves its record untouched. Then call `train` or `evaluate`, once.
    """

    def __init__(
        self, state: RunState, start: resume.StartingPoint, make_clock: MakeClock | None = None
    ) -> None:
        self.state, self._start = state, start
        self.stopped = False
        """Whether the run has saved and stopped before its end, at a pause or a signal."""
        self._signals = Signals(interactive=not state.log.quiet)
        self._record = RecordWriter(state)
        self.reporters = Reporters(state, self._record)
        self._checkpointer = Checkpointer(state, self._record, self.reporters, start)
        make_clock = make_clock or (LockstepClock if state.strategy.is_distributed else FlushClock)
        clock = make_clock(state.progress, self._signals)
        self._loop = Loop(
            state, self._record, self.reporters, self._checkpointer, self._signals, clock
        )
        state.task.on_settled = self._announce_task
        state.on_test_loaded = self._audit_test

    @classmethod
    def open(
        cls,
        plan: Plan,
        folder: Path,
        log: Log,
        record: Record | None = None,
        *,
        strategy: Strategy | None = None,
        make_clock: MakeClock | None = None,
        in_scratch: bool = False,
    ) -> "Session":
        """Builds a new run. Given a run's `record`, it restores that run's latest checkpoint."""
        strategy = strategy or Strategy()
        classes = (record.attributes["data"].get("classes") or None) if record else None
        with (
            _explaining_errors(strategy),
            reading_as(record.attributes if record else None),
            ExitStack() as stack,
        ):
            with strategy.fail_together():
                builder = Builder(strategy.local_plan(plan), folder, log, strategy)
                stack.enter_context(builder.switches.applied())
                parent = None if record else warm_start.Parent.open(plan)
                inherited = (
                    warm_start.inherited_on_resume(plan, folder, record)
                    if record
                    else warm_start.inherited_from_parent(plan, parent)
                )
            data = strategy.local_rank0_first(
                lambda: build_data(builder, classes, inherited=inherited)
            )
            compare_data(strategy, plan, data.prepared)
            if record:
                strategy.on_rank0(lambda: pending.complete_copies(folder, record))
            else:
                # Shown at once, since these notes may explain why a component is refused.
                for line in data.prepared.inherited_notes:
                    log.say(line)
            with strategy.fail_together():
                checkpoint = resume.find_checkpoint(builder, record) if record else None
                if checkpoint:
                    checkpoint.in_scratch = in_scratch
                state = build_run(builder, data)
                with _explaining_errors(strategy, state):
                    # State that cannot be saved is refused now, and not at the first checkpoint.
                    contents.capture(state, contents.rng_and_modes(state))
                    start = (
                        resume.from_record(state, checkpoint)
                        if checkpoint
                        else resume.from_scratch(state, parent)
                    )
        return cls(state, start, make_clock)

    def train(self, until: Span | None = None, *, save: bool = True) -> None:
        """Train to the end, or pause with a checkpoint once `until` has gone by since step 0.

        Without `save` it stops straight after that step, before any validation or checkpoint.
        After a signal it saves, and raises KeyboardInterrupt or SystemExit.
        """
        state, strategy = self.state, self.state.strategy
        with (
            _explaining_errors(strategy, state),
            reading_as({"reading_version": state.data.reading_version}),
            state.parts.switches.applied(state.modules().values()),
            self._signals.listening(),
            sharing_cores(),
        ):
            if self._start.splits is not None:
                write_splits(state.folder, self._start.splits)
                self._start.splits = None
            if strategy.is_rank0:
                self._record.open(state.folder, resume.with_current_code(state, self._start))
            try:
                if strategy.is_rank0:
                    self._prepare_folder()
                self._checkpointer.save_at_start()
                if strategy.is_rank0:
                    self._record.system.start()
                    self.reporters.start(state.progress.step)
                with self._checkpointer.writer.waiting_at_exit():
                    status = self._loop.train(until or Span("never"), save)
            except Interrupted as stop:
                self._close("interrupted", "stop", signal=stop.number)
                self.stopped = True
                strategy.barrier()
                if stop.number == signal.SIGINT:
                    raise KeyboardInterrupt from None
                raise SystemExit(128 + stop.number) from None
            except KeyboardInterrupt:
                self._close("interrupted", "stop", reason="a second Ctrl-C; nothing was saved")
                raise
            except BaseException as error:
                # Where all ranks fail, the others wait for rank 0 to close the record and say why.
                with strategy.fail_together() if self._is_on_all_ranks(error) else nullcontext():
                    self._fail(error)
                    raise
            else:
                self.stopped = status == "paused"
                self._close(status, "pause" if self.stopped else None, until=str(until))
                # The launcher ends the job once a rank exits, so all wait for the record to close.
                strategy.barrier()

    def evaluate(self, split: str, folder: Path) -> None:
        """Runs one pass over a split, and writes a separate record of it in `folder`."""
        with (
            _explaining_errors(self.state.strategy, self.state),
            reading_as({"reading_version": self.state.data.reading_version}),
            self.state.parts.switches.applied(),
            sharing_cores(),
        ):
            self._record.open(folder, self._start.record)
            status = "failed"
            try:
                self._loop.evaluate(split)
                status = "finished"
            finally:
                self.state.close_loaders()
                self._record.close(status)

    def _prepare_folder(self) -> None:
        state, start = self.state, self._start
        pipeline = start.record.attributes["pipeline"]
        run_folder.write(state.folder / PIPELINE_FILE, pipeline.encode())
        state.log.write_to(state.folder / LOG_FILE)
        for kind, detail in start.events:
            self._record.event(kind, **detail)
        self._record.flush()
        write_origin(state.folder, start.record.attributes)
        set_aside_checkpoints(state.folder, start.damaged, start.to_set_aside, state.log)
        start.best_file.repair_file(state.folder)

    def _announce_task(self) -> None:
        """Called after the first forward pass, and before any row is recorded."""
        task = self.state.task.stored()
        if self.state.strategy.is_rank0:
            task |= chance_scores(self.state.data, self.state.task.task)
        self._record.writer.set(task=task)
        for line in (f"Task: {task['description']}.", *task["assumed"]):
            self.state.log.say(line)

    def _audit_test(self) -> None:
        """Audits again once a lazy test split is loaded. Readers use the record's latest audit."""
        state, data = self.state, self.state.data
        report = audit(data, state.plan.split)
        self._record.event("audit", **report)
        description = self._start.record.attributes["data"] | {"sizes": report["sizes"]}
        self._record.writer.set(data=description, split_digests=split_digests(state.plan, data))
        for line in describe_late_split(report, "test"):
            state.log.say(line)

    def _is_on_all_ranks(self, error: BaseException) -> bool:
        saving_failed = self._checkpointer.joint_capture.has_failed_together
        return saving_failed or isinstance(error, NonFiniteLoss | StreamsDiffer)

    def _fail(self, error: BaseException) -> None:
        state, strategy = self.state, self.state.strategy
        add_error_context(state, error)
        cause = f"{type(error).__name__}: {error}"
        state.log.note("error", "error", exc_info=error)
        if strategy.explain(error):
            cause = f"another process was killed, or failed as {LOG_FILE} says"
        elif not strategy.is_rank0 and not self._is_on_all_ranks(error):
            # Rank 0 cannot know the cause, so this rank adds it to the log itself.
            log = Log()
            log.write_to(state.folder / LOG_FILE)
            log.note("error", "error", exc_info=error, process=strategy.rank)
        with suppress(OSError):
            self._close("failed", "failed", error=cause)

    def _close(self, status: str, event: str | None, **detail: object) -> None:
        state, record = self.state, self._record
        try:
            state.strategy.detach()
            state.close_loaders()
            # A live model gets back its modes and `requires_grad`. A resume sets them again.
            for name, model in state.models.items():
                set_flags(model, state.parts.initial_flags[name])
            options = live_objects.recorded_options(state, self._start.record.attributes)
            record.writer.set(progress=asdict(state.progress), live_optimizers=options)
            record.system.stop()
            # With several ranks a flush would wait for the others, which may be gone.
            if state.strategy.world_size == 1:
                for recorder in state.recorders.values():
                    # The error that stopped the run is the one to report, not a second from here.
                    with suppress(Exception):
                        self._loop.flush(recorder)
            record.sample_system()
            if event is not None:
                record.event(event, **detail)
            self.reporters.end(status)
        finally:
            state.log.note("end", status=status, step=state.progress.step)
            record.close(status)


@contextmanager
def _explaining_errors(strategy: Strategy, state: RunState | None = None) -> Iterator[None]:
    """Says so if an error means that another rank died, and else names the component at fault."""
    try:
        yield
    except (InputError, RunFailed):
        raise
    except Exception as error:
        if find_disk_error(error):  # Only the caller knows whether there is a run to resume.
            raise
        if cause := strategy.explain(error):
            raise RunFailed(f"{cause}. The run can be resumed.") from error
        if state is not None:
            add_error_context(state, error)
        raise
