"""The training loop. It knows nothing of models: the pipeline's step says what a batch does."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Literal

import torch

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.span import Span
from pipetrain.api.step_hooks import LoopHooks
from pipetrain.build.progress import FlushClock, Timetable
from pipetrain.data.loading import stalls
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import evaluating, swapped_weights
from pipetrain.training.recording.recorder import Recorder, Row
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.reporting.reporters import Reporters, observing
from pipetrain.training.saving.checkpointer import Checkpointer
from pipetrain.training.saving.contents import rng_and_modes
from pipetrain.training.signals import Interrupted, Signals
from pipetrain.training.state import RunState
from pipetrain.training.step.update import PublishSink

_ONE_STEP = Span("1 step")


class NonFiniteLoss(RunFailed):
    """The training loss is NaN or infinite. Every rank sees this at the same flush."""


class Loop:
    """Runs batches, and decides when to flush, validate, report, save and stop."""

    def __init__(
        self,
        state: RunState,
        record: RecordWriter,
        reporters: Reporters,
        checkpointer: Checkpointer,
        signals: Signals,
        clock: FlushClock,
    ) -> None:
        self.state, self.record, self.reporters = state, record, reporters
        self.checkpointer, self.signals, self.clock = checkpointer, signals, clock
        # Only rank 0 has reporters, but every rank must flush at their intervals.
        self._reporting = state.strategy.from_rank0(
            {reporter.key: reporter.every for reporter in reporters.active}
        )
        self._can_give_up = {
            split: loader.can_drop_batch(state.strategy.world_size)
            for split, loader in state.loaders.items()
        }
        self._hooks = state.updater.step if isinstance(state.updater.step, LoopHooks) else None
        signals.watchdog.seconds = self._seconds_for_a_batch

    def train(self, until: Span, save: bool) -> Literal["finished", "paused"]:
        state, progress, settings = self.state, self.state.progress, self.state.plan.run
        own = {"end": settings.length, "pause": until, "validate": settings.validate_every}
        timetable = Timetable(progress, own | self._reporting | self.checkpointer.intervals)
        batches = state.loaders["train"].batches(progress.whole_epochs, progress.batch)
        sink = PublishSink(state.recorders["train"])
        state.strategy.sync_modules()
        self.clock.restart()
        with closing(batches), state.updater.collecting(sink):
            if progress.validation == "due":  # The run was stopped part-way through it.
                self._between_steps(timetable)
            while not self._is_complete() and progress.passed(until) < 1:
                try:
                    is_due = False
                    while not is_due:
                        needs_flush, ends_epoch = self._run_batch(batches, sink, training=True)
                        is_due = needs_flush or ends_epoch or timetable.any_due()
                except stalls.LoaderStalled:
                    self._give_up_on_batch(sink.recorder)
                    self._obey_signals()
                if not save and progress.passed(until) >= 1:
                    self.flush(sink.recorder)
                    return "paused"
                self._between_steps(timetable)
        if not self._is_complete():
            self.checkpointer.force_checkpoint()
            return "paused"
        self._finish()
        return "finished"

    def _run_batch(
        self, batches: Iterator[tuple[Batch, bool]], sink: PublishSink, training: bool
    ) -> tuple[bool, bool]:
        """One batch, one row, with no wait for the device, in training and evaluation alike.

        Says whether it is time to flush, and whether the batch was the last of its pass.
        """
        state, parts, recorder = self.state, self.state.parts, sink.recorder
        progress, strategy = parts.progress, parts.strategy
        seed, number = parts.plan.run.seed, recorder.batches + 1
        if (hooks := self._hooks) and number == 1:
            hooks.begin_pass(recorder.split)
        start = recorder.now()
        batch, is_last = next(batches)
        t_data = recorder.now() - start
        if hooks:
            hooks.begin_batch(recorder.split, is_last)

        if training:
            rates = state.schedules.before_step()
        else:
            rates = []
            rng.seed_globals(rng.derive(seed, recorder.split, number), parts.device)
        seed_key = (seed, progress.step if training else recorder.split, recorder.batches)
        size = strategy.begin_batch(batch, seed_key, t_data)
        parts.batch, parts.output = batch, state.updater.run_step(batch, sink, training)
        strategy.end_batch()
        stop_reason = None
        if recorder.tokens is not None:
            tokens = recorder.count_tokens(progress.whole_epochs if training else 0)
            progress.tokens = (progress.tokens or 0) + tokens * training
        if training:
            progress.advance(size, is_last, state.loaders["train"].epoch_batches)
            stop_reason = state.schedules.after_step() or (hooks.stop_reason() if hooks else None)

        end = recorder.now()
        counts = (progress.step, progress.epoch, number, size, progress.samples)
        recorder.end_row(
            Row(*counts, t_data, end - start, end - self.clock.origin, batch.size), rates
        )
        return self.clock.tick(end, stop_reason), is_last

    def _between_steps(self, timetable: Timetable) -> None:
        """Savers come last, so that a checkpoint leaves nothing of its step undone."""
        progress, recorder = self.state.progress, self.state.recorders["train"]
        self.flush(recorder)
        due = timetable.take_due()
        self.reporters.deliver(due)
        if "validate" in due and "valid" in self.state.loaders:
            progress.validation = "due"
        if self._hooks:  # Its epoch encloses the validation.
            self._validate_if_due()
        if recorder.batches and not progress.batch:
            self._summarise("train")
            recorder.new_pass()
        self._validate_if_due()
        if not self._is_complete():
            self.checkpointer.save_if_due(due)
            self._obey_signals()

    def _is_complete(self) -> bool:
        progress = self.state.progress
        return bool(progress.stop_reason) or progress.passed(self.state.plan.run.length) >= 1

    def _finish(self) -> None:
        """What only the end of a run has: a last summary and validation, and the test."""
        state, progress, checkpointer = self.state, self.state.progress, self.checkpointer
        is_first_try = checkpointer.rows_before_end is None
        if is_first_try:
            checkpointer.rows_before_end = self.record.row_counts()
            if progress.stop_reason:
                state.log.say(f"Stopping after step {progress.step}: {progress.stop_reason}")
                self.record.event("stop", reason=progress.stop_reason)
            if "valid" in state.loaders and progress.validated_step != progress.step:
                progress.validation = "final"
        # The run may have been stopped in the final validation, before or after this summary.
        needs_summary = is_first_try or (self._hooks and progress.validation)
        if self._hooks:
            self._validate_if_due()
        if needs_summary and state.recorders["train"].batches:
            self._summarise("train", closing=True)
        self._validate_if_due()
        if (end_training := state.updater.step_methods.end_training) is not None:
            end_training()
        checkpointer.save_at_end()
        with checkpointer.final_weights():
            if state.open_split("test"):
                self.evaluate("test")

    def _validate_if_due(self) -> None:
        progress = self.state.progress
        if progress.validation:
            self.evaluate("valid")
            progress.validation, progress.validated_step = None, progress.step

    def evaluate(self, split: str) -> None:
        state, recorder = self.state, self.state.recorders[split]
        trained_on = (state.parts.batch, state.parts.output)
        with state.in_stage(split):
            while not self._evaluate_batches(recorder):
                self._obey_signals()
            if recorder.bad_loss:
                state.log.say(f"The {split} loss is not finite at step {state.progress.step}.")
            self._summarise(split, closing=state.progress.validation != "due")
        recorder.new_pass()
        state.parts.batch, state.parts.output = trained_on

    def _evaluate_batches(self, recorder: Recorder) -> bool:
        """The rest of a pass. Gives False if a signal cut it short."""
        state, sink = self.state, PublishSink(recorder)
        # Steps stand still here, so only reporters that go by the clock or by the batch are due.
        timed = [key for key, every in self._reporting.items() if every.unit == "seconds"]
        each_batch = [key for key, every in self._reporting.items() if every == _ONE_STEP]
        with (
            self._evaluating(recorder.split),
            state.updater.collecting(sink),
            closing(state.loaders[recorder.split].batches(0, recorder.batches)) as batches,
        ):
            state.strategy.sync_modules()
            self.clock.new_pass()
            is_last = False
            while not is_last:
                try:
                    needs_flush, is_last = self._run_batch(batches, sink, training=False)
                except stalls.LoaderStalled:
                    self._give_up_on_batch(recorder)
                    return False
                if needs_flush or each_batch or is_last:
                    self.flush(recorder)
                    self.reporters.deliver(each_batch + timed if needs_flush else each_batch)
                    if self.clock.signal and not is_last:
                        return False
            self.reporters.deliver()
        self.clock.new_pass()
        return True

    @contextmanager
    def _evaluating(self, split: str) -> Iterator[None]:
        state = self.state
        averages = {} if self.checkpointer.holds_best else state.schedules.evaluation_weights()
        switch = swapped_weights if self._hooks and split != "train" else evaluating
        with rng.fork_rng(state.device), torch.no_grad(), switch(state.modules(), averages):
            yield

    def _summarise(self, split: str, closing: bool = False) -> None:
        """Schedules do not hear of a `closing` summary, which a longer run would not have had."""
        state, progress = self.state, self.state.progress
        end_pass = state.updater.step_methods.end_pass or (lambda split: None)
        with self._evaluating(split) if self._hooks and split != "train" else nullcontext():
            of_step = end_pass(split) or {}
        summary = self.record.summarise(state.recorders[split], of_step)
        state.require_monitored(split, summary)
        self.checkpointer.summary(split, summary)
        self.reporters.summary(split, summary)
        if not closing:
            reason = state.schedules.summary(split, summary)
            reason = reason or (self._hooks.stop_reason() if self._hooks else None)
            progress.stop_reason = progress.stop_reason or reason

    def flush(self, recorder: Recorder) -> None:
        """Turn what is buffered into rows. This is where the host waits for the device."""
        own = (recorder.local_sums(), self.clock.status(), self.state.task.take_contradiction())
        sums, statuses, contradictions = zip(*self.state.strategy.all_gather(own), strict=True)
        if any(contradictions):
            raise InputError(next(filter(None, contradictions)))
        self.clock.sync_ranks(statuses)
        if (rows := recorder.take_rows(sums)) is not None:
            self.record.writer.append(recorder.split, rows)
            self.reporters.queue(recorder.split, rows)
            if recorder.training:
                self.checkpointer.queue(rows)
        if recorder.training and (bad := recorder.bad_loss):
            raise NonFiniteLoss(
                f"{bad.column} became {bad.value} at step {bad.step}. Earlier checkpoints are "
                "untouched; try a lower rate or run.clip_norm, or look at that step's samples."
            )
        self.checkpointer.writer.check()
        if self.clock.is_time_to_write():
            self.record.flush()

    def _warn(self, message: str) -> None:
        self.state.log.say(message, "warning")
        self.record.event("note", message=message)

    def _seconds_for_a_batch(self) -> float:
        """After a stop signal."""
        can_save = self._can_give_up.get(self.state.stage)
        return stalls.SECONDS_BEFORE_SAVING if can_save else stalls.SECONDS_BEFORE_FAILING

    def _give_up_on_batch(self, recorder: Recorder) -> None:
        """Leaves the run ready to obey the signal, as it stood after its last batch."""
        split, seconds = recorder.split, self._seconds_for_a_batch()
        problem = f"The {split} loader gave no batch within {seconds:g} seconds of the stop signal"
        if not self._can_give_up[split]:
            raise RunFailed(
                f"{problem}, and the run cannot be saved without it. A resume goes on from the "
                "last checkpoint."
            ) from None
        self._warn(f"{problem}, so the run stops without it.")
        self.signals.interactive = False  # The loader is closed, so the menu could not continue.
        self.flush(recorder)

    def _obey_signals(self) -> None:
        if self.signals.can_ask:
            self.reporters.tell("pause")
            self.record.flush()
            before = rng_and_modes(self.state)
            with observing(self.state), torch.enable_grad():
                self.signals.ask(
                    self.state.view, lambda: self.checkpointer.force_checkpoint(before)
                )
            self.clock.restart()
        if self.clock.signal:
            self.checkpointer.force_checkpoint()
            raise Interrupted(self.clock.signal)
