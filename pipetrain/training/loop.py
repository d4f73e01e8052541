"""The training loop. It knows nothing of models: the pipeline's step says what a batch does.

Batches run back to back, with no wait for the device, until something is due. Only then does the
loop flush the recorded values, and report, validate, save or stop.
"""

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
from pipetrain.training.recording.recorder import PublishSink, Recorder, Row
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.reporting.reporters import Reporters, observing
from pipetrain.training.saving.checkpointer import Checkpointer
from pipetrain.training.saving.contents import rng_and_modes
from pipetrain.training.signals import Interrupted, Signals
from pipetrain.training.state import RunState

Batches = Iterator[tuple[Batch, bool]]
"""Yields `(batch, is_last)`, where `is_last` marks the end of an epoch or an evaluation."""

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
        self._report_intervals = state.strategy.from_rank0(
            {reporter.key: reporter.every for reporter in reporters.active}
        )
        self._can_drop_batch = {
            split: loader.can_drop_batch(state.strategy.world_size)
            for split, loader in state.loaders.items()
        }
        self._hooks = state.updater.step if isinstance(state.updater.step, LoopHooks) else None
        """The step again, if it wants calls around each batch and pass, as Lightning's does."""
        signals.watchdog.seconds = self._stall_timeout

    def train(self, until: Span, save: bool) -> Literal["finished", "paused"]:
        """Trains to the end, or pauses at `until`. A pause writes a checkpoint only with `save`."""
        state, progress, settings = self.state, self.state.progress, self.state.plan.run
        spans = {"end": settings.length, "pause": until, "validate": settings.validate_every}
        timetable = Timetable(
            progress, spans | self._report_intervals | self.checkpointer.intervals
        )
        batches = state.loaders["train"].batches(progress.whole_epochs, progress.batch)
        sink = PublishSink(state.recorders["train"])
        state.strategy.sync_modules()
        self.clock.restart()

        with closing(batches), state.updater.collecting(sink):
            if progress.validation == "due":  # The run was stopped in a validation.
                self._between_steps(timetable)
            while not self._is_complete() and progress.passed(until) < 1:
                self._train_until_due(batches, sink, timetable)
                if not save and progress.passed(until) >= 1:
                    self.flush(sink.recorder)
                    return "paused"
                self._between_steps(timetable)

        if not self._is_complete():
            self.checkpointer.force_checkpoint()
            return "paused"
        self._finish()
        return "finished"

    def _train_until_due(self, batches: Batches, sink: PublishSink, timetable: Timetable) -> None:
        try:
            while True:
                needs_flush, ends_epoch = self._run_batch(batches, sink, training=True)
                if needs_flush or ends_epoch or timetable.any_due():
                    return
        except stalls.LoaderStalled:
            self._drop_stalled_batch(sink.recorder)
            self._obey_signals()

    def _run_batch(self, batches: Batches, sink: PublishSink, training: bool) -> tuple[bool, bool]:
        """Runs one batch of training or evaluation, and records it as one row.

        Returns whether it is time to flush, and whether the batch was the last of its pass.
        """
        state, parts, recorder, hooks = self.state, self.state.parts, sink.recorder, self._hooks
        progress, strategy, seed = parts.progress, parts.strategy, parts.plan.run.seed
        split, batch_number = recorder.split, recorder.batches + 1

        # Fetch the batch.
        if hooks and batch_number == 1:
            hooks.begin_pass(split)
        start = recorder.now()
        batch, is_last = next(batches)
        t_data = recorder.now() - start
        if hooks:
            hooks.begin_batch(split, is_last)

        # Run the step.
        if training:
            rates = state.schedules.before_step()
        else:  # Every evaluation draws the same random numbers, however long training has run.
            rates = []
            rng.seed_globals(rng.derive(seed, split, batch_number), parts.device)
        seed_key = (seed, progress.step if training else split, recorder.batches)
        global_size = strategy.begin_batch(batch, seed_key, t_data)
        parts.batch, parts.output = batch, state.updater.run_step(batch, sink, training)
        strategy.end_batch()

        # Advance the counters and the schedules.
        stop_reason = None
        if recorder.tokens is not None:
            tokens = recorder.count_tokens(progress.whole_epochs if training else 0)
            progress.tokens = (progress.tokens or 0) + (tokens if training else 0)
        if training:
            progress.advance(global_size, is_last, state.loaders["train"].epoch_batches)
            stop_reason = state.schedules.after_step() or (hooks.stop_reason() if hooks else None)

        # Record the row.
        end = recorder.now()
        counts = (progress.step, progress.epoch, batch_number, global_size, progress.samples)
        times = (t_data, end - start, end - self.clock.origin)
        recorder.end_row(Row(*counts, *times, batch.size), rates)
        return self.clock.tick(end, stop_reason), is_last

    def _between_steps(self, timetable: Timetable) -> None:
        """Does all that is due. Savers come last, so a checkpoint's step is complete."""
        progress, recorder = self.state.progress, self.state.recorders["train"]
        self.flush(recorder)
        due = timetable.take_due()
        self.reporters.deliver(due)
        if "validate" in due and "valid" in self.state.loaders:
            progress.validation = "due"
        if self._hooks:  # A step with hooks validates before it ends the epoch.
            self._validate_if_due()
        if recorder.batches and not progress.batch:  # An epoch has ended.
            self._summarise("train")
            recorder.new_pass()
        self._validate_if_due()
        if not self._is_complete():
            self.checkpointer.save_if_due(due)
            self._obey_signals()

    def flush(self, recorder: Recorder) -> None:
        """Turns the buffered tensors into rows. This is where the CPU waits for the device."""
        state = self.state
        local = (recorder.local_sums(), self.clock.status(), state.task.take_target_error())
        sums, statuses, target_errors = zip(*state.strategy.all_gather(local), strict=True)
        if any(target_errors):
            raise InputError(next(filter(None, target_errors)))
        self.clock.sync_ranks(statuses)
        if (rows := recorder.take_rows(sums)) is not None:
            self.record.writer.append(recorder.split, rows)
            self.reporters.queue(recorder.split, rows)
            if recorder.training:
                self.checkpointer.queue_rows(rows)
        if recorder.training and (loss := recorder.bad_loss):
            raise NonFiniteLoss(
                f"{loss.column} became {loss.value} at step {loss.step}. Earlier checkpoints are "
                "untouched; try a lower rate or run.clip_norm, or look at that step's samples."
            )
        self.checkpointer.writer.raise_if_failed()
        if self.clock.is_time_to_write():
            self.record.flush()

    def _is_complete(self) -> bool:
        progress = self.state.progress
        return bool(progress.stop_reason) or progress.passed(self.state.plan.run.length) >= 1

    def _finish(self) -> None:
        """Ends the run: a last summary and validation, the last checkpoint, and the test."""
        state, progress, checkpointer = self.state, self.state.progress, self.checkpointer
        is_first_attempt = checkpointer.rows_before_end is None
        if is_first_attempt:
            checkpointer.rows_before_end = self.record.row_counts()
            if progress.stop_reason:
                state.log.say(f"Stopping after step {progress.step}: {progress.stop_reason}")
                self.record.event("stop", reason=progress.stop_reason)
            if "valid" in state.loaders and progress.validated_step != progress.step:
                progress.validation = "final"
        # The run may have been stopped in the final validation, before or after this summary.
        needs_summary = is_first_attempt or (self._hooks and progress.validation)
        if self._hooks:
            self._validate_if_due()
        if needs_summary and state.recorders["train"].batches:
            self._summarise("train", is_final=True)
        self._validate_if_due()
        if (end_training := state.updater.step_methods.end_training) is not None:
            end_training()
        checkpointer.save_at_end()
        with checkpointer.final_weights():
            if state.open_split("test"):
                self.evaluate("test")

    # Evaluation.

    def _validate_if_due(self) -> None:
        progress = self.state.progress
        if progress.validation:
            self.evaluate("valid")
            progress.validation, progress.validated_step = None, progress.step

    def evaluate(self, split: str) -> None:
        state, recorder = self.state, self.state.recorders[split]
        training_batch_and_output = (state.parts.batch, state.parts.output)
        with state.in_stage(split):
            while not self._evaluate_batches(recorder):
                self._obey_signals()
            if recorder.bad_loss:
                state.log.say(f"The {split} loss is not finite at step {state.progress.step}.")
            self._summarise(split, is_final=state.progress.validation != "due")
        recorder.new_pass()
        state.parts.batch, state.parts.output = training_batch_and_output

    def _evaluate_batches(self, recorder: Recorder) -> bool:
        """Runs the rest of a pass. Returns False if a signal cut it short."""
        state, sink, intervals = self.state, PublishSink(recorder), self._report_intervals
        # The step count does not move here, so only reporters by the second or the batch are due.
        by_seconds = [key for key, every in intervals.items() if every.unit == "seconds"]
        by_batch = [key for key, every in intervals.items() if every == _ONE_STEP]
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
                    self._drop_stalled_batch(recorder)
                    return False
                if needs_flush or by_batch or is_last:
                    self.flush(recorder)
                    self.reporters.deliver(by_batch + by_seconds if needs_flush else by_batch)
                    if self.clock.signal and not is_last:
                        return False
            self.reporters.deliver()
        self.clock.new_pass()
        return True

    @contextmanager
    def _evaluating(self, split: str) -> Iterator[None]:
        """No gradients, any averaged weights, and no effect on training's random numbers."""
        state = self.state
        averages = {} if self.checkpointer.has_loaded_best else state.schedules.evaluation_weights()
        # A step with hooks switches the models to evaluation mode itself.
        switch = swapped_weights if self._hooks and split != "train" else evaluating
        with rng.fork_rng(state.device), torch.no_grad(), switch(state.modules(), averages):
            yield

    def _summarise(self, split: str, is_final: bool = False) -> None:
        """Ends a pass. Schedules get no final summary, since a longer run would not have it."""
        state, progress = self.state, self.state.progress
        end_pass = state.updater.step_methods.end_pass or (lambda split: None)
        with self._evaluating(split) if self._hooks and split != "train" else nullcontext():
            step_values = end_pass(split) or {}
        summary = self.record.summarise(state.recorders[split], step_values)
        state.require_monitored(split, summary)
        self.checkpointer.queue_summary(split, summary)
        self.reporters.summary(split, summary)
        if not is_final:
            reason = state.schedules.summary(split, summary)
            reason = reason or (self._hooks.stop_reason() if self._hooks else None)
            progress.stop_reason = progress.stop_reason or reason

    # Signals.

    def _obey_signals(self) -> None:
        if self.signals.can_show_menu:
            self.reporters.pause()
            self.record.flush()
            outside_menu = rng_and_modes(self.state)
            with observing(self.state), torch.enable_grad():
                self.signals.show_menu(
                    self.state.view, lambda: self.checkpointer.force_checkpoint(outside_menu)
                )
            self.clock.restart()
        if self.clock.signal:
            self.checkpointer.force_checkpoint()
            raise Interrupted(self.clock.signal)

    def _stall_timeout(self) -> float:
        """The seconds that a loader gets for its batch after a stop signal."""
        can_save = self._can_drop_batch.get(self.state.stage)
        return stalls.SECONDS_BEFORE_SAVING if can_save else stalls.SECONDS_BEFORE_FAILING

    def _drop_stalled_batch(self, recorder: Recorder) -> None:
        """Leaves the run as it was after its last batch, ready to be saved."""
        split, seconds = recorder.split, self._stall_timeout()
        problem = f"The {split} loader gave no batch within {seconds:g} seconds of the stop signal"
        if not self._can_drop_batch[split]:
            raise RunFailed(
                f"{problem}, and the run cannot be saved without it. A resume goes on from the "
                "last checkpoint."
            ) from None
        warning = f"{problem}, so the run stops without it."
        self.state.log.say(warning, "warning")
        self.record.event("note", message=warning)
        self.signals.interactive = False  # The loader is closed, so the menu could not continue.
        self.flush(recorder)
