"""The training loop. It knows nothing of models: the step says what a batch does."""

from collections.abc import Iterator
from contextlib import closing

import torch

from pipetrain.api.data import Batch
from pipetrain.api.errors import RunFailed
from pipetrain.api.span import Span
from pipetrain.stats.system import SystemSampler
from pipetrain.training import randomness
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.modes import evaluating
from pipetrain.training.processes.world import whole_size
from pipetrain.training.progress import Timetable
from pipetrain.training.pulse import Pulse, SharedPulse
from pipetrain.training.recorder import Recorder
from pipetrain.training.records import Records
from pipetrain.training.reporters import Reporters, observing
from pipetrain.training.resuming import state
from pipetrain.training.savers import Savers
from pipetrain.training.stops import Interrupted, Stops

_ONE_STEP = Span("1 step")


class NonFinite(RunFailed):
    """Every process sees this at the same flush."""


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
        world = run.facts.world
        shared = world.size > 1
        self.pulse = (
            SharedPulse(self.progress, stops, world) if shared else Pulse(self.progress, stops)
        )
        # Only the leader has observers, but every process must pause at their intervals.
        own = {each.key: each.every for each in (*reporters.active, *savers.active)}
        self.intervals = world.gather(own)[0]

    def train(self) -> None:
        run, progress = self.run, self.progress
        recorder = run.recorders["train"]
        own = {"end": run.plan.run.length, "validate": run.plan.run.validate_every}
        timetable = Timetable(progress, own | self.intervals)
        batches = run.feeds["train"].batches(progress.whole_epochs, progress.batch)
        run.updater.align()
        self.pulse.restart_clock()
        with closing(batches), run.updater.collecting(recorder):
            if progress.validation == "due":  # The last attempt stopped part-way through it.
                self.attend(timetable)
            complete = self.is_complete()
            while not complete:
                if self.step(batches, recorder) or timetable.any_due():
                    self.attend(timetable)
                    complete = self.is_complete()
        self.finish()

    def step(self, batches: Iterator[tuple[Batch, bool]], recorder: Recorder) -> bool:
        """One batch, one row, with no wait for the device. Says whether to attend to anything."""
        run, progress = self.run, self.progress
        epoch, number = progress.whole_epochs + 1, progress.batch + 1
        start = recorder.now()
        batch, ends_epoch = next(batches)
        fetched = recorder.now()
        rates = run.schedules.before_step()
        self.latest.batch, self.latest.output = batch, run.updater.process(batch, recorder)
        size = whole_size(batch)
        progress.advance(size, ends_epoch, run.feeds["train"].epoch_batches)
        stop_reason = run.schedules.after_step()
        end = recorder.now()
        times = (fetched - start, end - start, end - self.pulse.origin)
        recorder.end_row((progress.step, epoch, number, size, progress.samples, *times), rates)
        return self.pulse.beat(end, stop_reason) or ends_epoch

    def attend(self, timetable: Timetable) -> None:
        """Everything between two steps. Savers come last, so a checkpoint leaves nothing undone."""
        progress, recorder = self.progress, self.run.recorders["train"]
        self.flush(recorder)
        due = timetable.take_due()
        self.reporters.deliver(due)
        if recorder.batches and not progress.batch:
            self.summarise("train")
            recorder.new_pass()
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
        run, progress, split = self.run, self.progress, recorder.split
        device = run.facts.device
        # Steps stand still here, so only reporters that go by the clock or by the batch are due.
        reporting = {key: every for key, every in self.intervals.items() if "reporters." in key}
        timed = [key for key, every in reporting.items() if every.unit == "seconds"]
        each_batch = [key for key, every in reporting.items() if every == _ONE_STEP]
        with (
            randomness.fenced(device),
            evaluating(run.modules(), run.schedules.evaluation_weights()),
            run.updater.collecting(recorder),
            closing(run.feeds[split].batches(0, recorder.batches)) as batches,
        ):
            run.updater.align()
            self.pulse.new_pass()
            ends_pass = False
            while not ends_pass:
                number, start = recorder.batches + 1, recorder.now()
                batch, ends_pass = next(batches)
                fetched = recorder.now()
                randomness.seed_globals(randomness.derive(run.plan.run.seed, split, number), device)
                self.latest.batch, self.latest.output = batch, run.updater.process(batch, recorder)
                end = recorder.now()
                times = (fetched - start, end - start, end - self.pulse.origin)
                counters = (progress.step, progress.epoch, number, whole_size(batch), 0)
                recorder.end_row((*counters, *times))
                beat = self.pulse.beat(end)
                if beat or each_batch or ends_pass:
                    self.flush(recorder)
                    self.reporters.deliver(each_batch + timed if beat else each_batch)
                    if self.pulse.signal and not ends_pass:
                        return False
            self.reporters.deliver()
        self.pulse.new_pass()
        return True

    def summarise(self, split: str, closing: bool = False) -> None:
        summary = self.records.summarise(self.run.recorders[split])
        self.run.builder.require_monitored(split, summary)
        self.reporters.summary(split, summary)
        self.savers.summary(split, summary)
        if not closing:
            reason = self.run.schedules.summary(split, summary)
            self.progress.stop_reason = self.progress.stop_reason or reason

    def flush(self, recorder: Recorder) -> None:
        """Turn what is buffered into rows. This is where the host waits for the device."""
        writer, split = self.records.writer, recorder.split
        rows = recorder.take(self.pulse.meet(recorder.own_sums()))
        if rows is not None:
            writer.append(split, rows)
            self.reporters.queue(split, rows)
            if recorder.training:
                self.savers.queue(rows)
        if recorder.training and (bad := recorder.bad_loss):
            raise NonFinite(
                f"{bad.column} became {bad.value} at step {bad.step}. Earlier checkpoints are "
                "untouched; try a lower rate or run.clip_norm, or look at that step's samples."
            )
        if self.pulse.take_second():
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
            self.pulse.restart_clock()
        if self.pulse.signal:
            self.savers.insist()
            raise Interrupted(self.pulse.signal)
