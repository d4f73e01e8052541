"""Runs torch's profiler over a few steps of a run, without changing its results."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.util import register_after_fork
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity

from pipetrain.api.span import Span
from pipetrain.diagnostics.profile.result import Profile, slowest_operators
from pipetrain.diagnostics.profile.stages import LOADING, RECORDING, REST, Stages
from pipetrain.records.paths import PROFILES_FOLDER
from pipetrain.torch_utils import rng
from pipetrain.training.loop import Loop

_WARM_UP_STEPS, _STEPS = 5, 20
_CPU, _CUDA, _XPU = ProfilerActivity.CPU, ProfilerActivity.CUDA, ProfilerActivity.XPU


@contextmanager
def profiling(until: Span | None, report: Callable[[Profile], None]) -> Iterator[None]:
    """Profile the run that trains inside this block, and `report` as soon as that is done."""
    run_batch = Loop._run_batch
    profilers: list[Profiler] = []

    def run_and_profile(loop: Loop, batches: Any, sink: Any, training: bool) -> tuple[bool, bool]:
        if training and not profilers:
            profilers.append(Profiler(loop, until, report))
        if not training or loop.state.progress.step >= profilers[0].steps[-1]:
            return run_batch(loop, batches, sink, training)
        return profilers[0].step(lambda source: run_batch(loop, source, sink, True), batches)

    try:
        with patch.object(Loop, "_run_batch", run_and_profile):
            yield
        for profiler in profilers:
            profiler.finish()  # If the run ended before the last of its steps.
    finally:
        for profiler in profilers:
            profiler.stop()


class Profiler:
    """Collects during its `steps` alone, so validation and saving stay out of the trace."""

    def __init__(self, loop: Loop, until: Span | None, report: Callable[[Profile], None]) -> None:
        self._loop, self._state, self._report = loop, loop.state, report
        view = loop.state.view
        ends = [view.steps_in(span) for span in (view.length, until) if span is not None]
        remaining = min([end - view.step for end in ends if end] + [_WARM_UP_STEPS + _STEPS])
        self.steps = range(
            view.step + min(_WARM_UP_STEPS, remaining // 2) + 1, view.step + remaining + 1
        )
        self._stages = Stages(loop.state)
        self._warm_up_seconds: list[float] = []
        self._on_gpu = view.device.type == "cuda" and _CUDA in torch.profiler.supported_activities()
        self._profile: torch.profiler.profile | None = None
        self._undo = ExitStack()

    def step(self, run: Callable[[Any], tuple[bool, bool]], batches: Any) -> tuple[bool, bool]:
        """Takes the place of `Loop._run_batch`, and gives what that gives."""
        number, start = self._state.progress.step + 1, perf_counter()
        if number not in self.steps or not self._state.strategy.is_rank0:
            needs_flush, is_last = run(batches)
            self._warm_up_seconds.append(perf_counter() - start)
        else:
            if self._profile is None:
                self._start()
            timed_batches = iter(self._stages.timed(LOADING, batches.__next__), None)
            with self._stages.installed(), self._collecting(REST, f"step {number}"):
                needs_flush, is_last = run(timed_batches)
        # Most metrics are computed at a flush, so these steps get a flush before and after.
        return needs_flush or number in (self.steps[0] - 1, self.steps[-1]), is_last

    def _start(self) -> None:
        recorder = self._state.recorders["train"]
        local_sums = recorder.local_sums

        def profiled_local_sums() -> Any:
            with self._collecting(RECORDING):
                sums = local_sums()
            if self._state.progress.step == self.steps[-1]:
                self._loop.reporters.pause()
                self.finish()
            return sums

        self._loop.record.event("profile", first_step=self.steps[0], last_step=self.steps[-1])
        with self._excluded_from_run_time():
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it logs each start and stop.
            activities = [_CPU, _CUDA] if self._on_gpu else [_CPU]
            self._profile = torch.profiler.profile(activities=activities)
            self._undo.enter_context(self._profile)
            self._collect(False)
        # A loader's worker that is forked meanwhile would collect for as long as it lives.
        register_after_fork(self, lambda profiler: profiler._collect(False))
        self._undo.enter_context(patch.object(recorder, "local_sums", profiled_local_sums))

    def _collect(self, on: bool) -> None:
        if self._profile is not None:
            # With fewer than all three, torch prints a warning at each call.
            self._profile.toggle_collection_dynamic(on, [_CPU, _CUDA, _XPU])

    @contextmanager
    def _collecting(self, stage: str, label: str | None = None) -> Iterator[None]:
        self._collect(True)
        try:
            with self._stages.stage(stage, label):
                yield
        finally:
            self._collect(False)

    @contextmanager
    def _excluded_from_run_time(self) -> Iterator[None]:
        """Starting the profiler and reading its trace take seconds, which are not the run's."""
        start = perf_counter()
        with rng.fork_rng():  # Both import modules that may draw random numbers.
            yield
        self._loop.clock.origin += perf_counter() - start

    def stop(self) -> None:
        if self._on_gpu:
            # torch 2.11 drops every kernel's record if collection is off when the profiler stops.
            self._collect(True)
        self._undo.close()
        self._profile = None

    def finish(self) -> None:
        if (profile := self._profile) is None:
            return
        first, last = self.steps[0], self._state.progress.step
        count = last - first + 1
        stages = {name: seconds / count for name, seconds in self._stages.seconds.items()}
        warm = self._warm_up_seconds[1:]  # The first step includes start-up costs.
        with self._excluded_from_run_time():
            self.stop()
            averages = profile.key_averages()
            # CUPTI, which times the kernels, may be missing or lack permission.
            self._on_gpu &= any(operator.self_device_time_total for operator in averages)
            result = Profile(
                first_step=first,
                last_step=last,
                seconds=sum(stages.values()),
                seconds_before=statistics.median(warm) if warm else None,
                stages=stages,
                trace=self._write(profile, f"steps-{first}-{last}.json"),
                operators=slowest_operators(averages, count, self._on_gpu),
                notes=list(self._notes()),
            )
        self._report(result)

    def _write(self, profile: torch.profiler.profile, name: str) -> Path | None:
        path = self._state.folder / PROFILES_FOLDER / name
        try:
            path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                profile.export_chrome_trace(str(Path(scratch, name)))
                Path(scratch, name).replace(path)
        except (OSError, RuntimeError) as error:  # The run goes on without its trace.
            self._state.log.say(f"The trace could not be written to {path}: {error}", "warning")
            return None
        return path

    def _notes(self) -> Iterator[str]:
        state = self._state
        if not self._warm_up_seconds:
            yield "There was no step to warm up with, so these times include starting up."
        if state.plan.loader.augment and not self._stages.seconds["augmentation"]:
            yield "The loader's workers do the augmentation, and loading is the wait for them."
        if state.strategy.world_size > 1:
            yield "This is process 0. Its backward includes exchanging gradients with the others."
        if state.device.type != "cpu":
            operators = "the GPU's" if self._on_gpu else "the CPU's alone"
            yield f"Each stage waited for the GPU to finish. The operators' times are {operators}."
