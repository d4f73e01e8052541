"""The training loop. It knows nothing of models: the step says what a batch does."""

from collections.abc import Iterator
from contextlib import closing
from time import perf_counter

import torch

from pipetrain.api.data import Batch
from pipetrain.api.errors import RunFailed
from pipetrain.api.span import Span
from pipetrain.stats.system import SystemSampler
from pipetrain.training import randomness, state
from pipetrain.training.assembly import Assembly
from pipetrain.training.progress import Timetable
from pipetrain.training.recorder import Recorder
from pipetrain.training.records import Records
from pipetrain.training.reporters import Reporters, observing
from pipetrain.training.savers import Savers
from pipetrain.training.schedules import evaluating
from pipetrain.training.stops import Interrupted, Stops

_FLUSH_SECONDS = 1.0
_ONE_STEP = Span("1 step")


class Loop:
    def __init__(
        self,
        run: Assembly,
        records: Records,
        reporters: Reporters,
        savers: Savers,
        stops: Stops,
        system: SystemSampler,
    ) -> None:
        self.run, self.records, self.reporters, self.savers = run, records, reporters, savers
        self.stops, self.system = stops, system
        self.progress, self.latest = run.facts.progress, run.facts.latest
        self.origin = perf_counter() - self.progress.seconds
        self.flush_at = self.progress.seconds + _FLUSH_SECONDS

    def train(self) -> None:
        run, progress, stops = self.run, self.progress, self.stops
        recorder = run.recorders["train"]
        timetable = Timetable(
            progress,
            {"end": run.plan.run.length, "validate": run.plan.run.validate_every}
            | {each: each.every for each in (*self.reporters.active, *self.savers.active)},
        )
        batches = run.feeds["train"].batches(progress.whole_epochs, progress.batch)
        with closing(batches), run.updater.collecting(recorder):
            if progress.validation == "due":  # The last attempt stopped part-way through it.
                self.attend(set(), ends_epoch=False)
            complete = self.is_complete()
            while not complete:
                ends_epoch = self.step(batches, recorder)
                if (
                    ends_epoch
                    or timetable.any_due()
                    or progress.seconds >= self.flush_at
                    or progress.stop_reason
                    or stops.signal
                ):
                    self.attend(timetable.take_due(), ends_epoch)
                    complete = self.is_complete()
        self.finish()

    def step(self, batches: Iterator[tuple[Batch, bool]], recorder: Recorder) -> bool:
        """One batch, one row. Nothing in here waits for the device or touches a file."""
        run, progress = self.run, self.progress
        epoch, number = progress.whole_epochs + 1, progress.batch + 1
        start = perf_counter()
        batch, ends_epoch = next(batches)
        fetched = perf_counter()
        rates = run.schedules.before_step()
        self.latest.batch, self.latest.output = batch, run.updater.process(batch, recorder)
        progress.advance(batch.size, ends_epoch, run.feeds["train"].epoch_batches)
        progress.stop_reason = run.schedules.after_step()
        end = perf_counter()
        progress.seconds = end - self.origin
        counters = (progress.step, epoch, number, batch.size, progress.samples)
        recorder.end_row((*counters, fetched - start, end - start, progress.seconds), rates)
        return ends_epoch

    def attend(self, due: set[object], ends_epoch: bool) -> None:
        """Everything between two steps. Savers come last, so a checkpoint leaves nothing undone."""
        progress = self.progress
        self.flush(self.run.recorders["train"])
        self.reporters.deliver(due)
        if ends_epoch:
            self.summarise("train")
            self.run.recorders["train"].new_pass()
        if "validate" in due and "valid" in self.run.feeds:
            progress.validation = "due"
        if progress.validation:
            self.validate()
        if not self.is_complete():
            self.savers.offer(due)
            self.obey_stops()

    def is_complete(self) -> bool:
        progress = self.progress
        return bool(progress.stop_reason) or progress.passed(self.run.plan.run.length) >= 1

    def finish(self) -> None:
        run, progress, savers = self.run, self.progress, self.savers
        if savers.rows_before_end is None:
            savers.rows_before_end = self.records.row_counts()
            if progress.stop_reason:
                run.facts.log.say(f"Stopping after step {progress.step}: {progress.stop_reason}")
                self.records.event("stop", reason=progress.stop_reason)
            if run.recorders["train"].batches:
                self.summarise("train", closing=True)
            if "valid" in run.feeds and progress.validated_step != progress.step:
                progress.validation = "final"
        if progress.validation:
            self.validate()
        savers.finish()
        if "test" in run.feeds:
            self.evaluate("test")

    def validate(self) -> None:
        progress = self.progress
        self.evaluate("valid")
        progress.validation, progress.validated_step = None, progress.step

    def evaluate(self, split: str) -> None:
        recorder = self.run.recorders[split]
        trained_on = (self.latest.batch, self.latest.output)
        while not self.evaluate_batches(recorder):
            self.obey_stops()
        if recorder.bad_loss:
            self.run.facts.log.say(f"The {split} loss is not finite at step {self.progress.step}.")
        self.summarise(split, closing=self.progress.validation != "due")
        recorder.new_pass()
        self.latest.batch, self.latest.output = trained_on

    def evaluate_batches(self, recorder: Recorder) -> bool:
        """The rest of a pass. Gives False if a signal cut it short."""
        run, progress, split, device = (
            self.run,
            self.progress,
            recorder.split,
            self.run.facts.device,
        )
        each_batch = [each for each in self.reporters.active if each.every == _ONE_STEP]
        each_flush = [each for each in self.reporters.active if each.every.unit == "seconds"]
        with (
            randomness.fenced(device),
            evaluating(run.facts.models, run.schedules.evaluation_weights()),
            run.updater.collecting(recorder),
            closing(run.feeds[split].batches(0, recorder.batches)) as batches,
        ):
            start = perf_counter()
            for number, (batch, ends_pass) in enumerate(batches, recorder.batches + 1):
                fetched = perf_counter()
                randomness.seed_globals(randomness.derive(run.plan.run.seed, split, number), device)
                self.latest.batch, self.latest.output = batch, run.updater.process(batch, recorder)
                end = perf_counter()
                progress.seconds = end - self.origin
                counters = (progress.step, progress.epoch, number, batch.size, 0)
                recorder.end_row((*counters, fetched - start, end - start, progress.seconds))
                on_the_second = progress.seconds >= self.flush_at
                if on_the_second or each_batch or ends_pass or self.stops.signal:
                    self.flush(recorder)
                    self.reporters.deliver(each_batch + each_flush if on_the_second else each_batch)
                    if self.stops.signal and not ends_pass:
                        return False
                start = perf_counter()
            self.reporters.deliver()
        return True

    def summarise(self, split: str, closing: bool = False) -> None:
        summary = self.records.summarise(self.run.recorders[split])
        self.reporters.summary(split, summary)
        self.savers.summary(split, summary)
        if not closing:
            reason = self.run.schedules.summary(split, summary)
            self.progress.stop_reason = self.progress.stop_reason or reason

    def flush(self, recorder: Recorder) -> None:
        """Turn what is buffered into rows. This is where the host waits for the device."""
        writer, progress, split = self.records.writer, self.progress, recorder.split
        rows = recorder.take()
        if rows is not None:
            writer.append(split, rows)
            self.reporters.queue(split, rows)
            if recorder.training:
                self.savers.queue(rows)
        if recorder.training and (bad := recorder.bad_loss):
            raise RunFailed(
                f"{bad.column} became {bad.value} at step {bad.step}. Earlier checkpoints are "
                "untouched; try a lower rate or run.clip_norm, or look at that step's samples."
            )
        if progress.seconds >= self.flush_at:
            self.flush_at = progress.seconds + _FLUSH_SECONDS
            self.sample_system()
            writer.flush()

    def sample_system(self) -> None:
        if (samples := self.system.take(self.progress.step, self.progress.seconds)) is not None:
            self.records.writer.append("system", samples)

    def obey_stops(self) -> None:
        if self.stops.can_ask:
            self.reporters.tell("pause")
            self.records.writer.flush()
            ambient = state.ambient(self.run)
            with observing(self.run), torch.enable_grad():
                self.stops.ask(self.run.view, lambda: self.savers.insist(ambient))
            self.origin = perf_counter() - self.progress.seconds
        if self.stops.signal:
            self.savers.insist()
            raise Interrupted(self.stops.signal)
