"""Checks that a pipeline works on a GPU, on a machine that need not have one."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch
from weakref import WeakSet

from pipetrain.api.span import Span
from pipetrain.build.stored_plan import Overrides
from pipetrain.diagnostics.short_plan import quiet_session
from pipetrain.records.reader import has_record, read_record
from pipetrain.testing.short_runs import (
    Pipeline,
    assert_no_faults,
    raise_reporter_errors,
    short_plan,
)
from pipetrain.testing.simulation.gpu import SimulatedGpu
from pipetrain.testing.simulation.runtime import installed
from pipetrain.training.loop import Loop

Kind = Literal["cuda", "mps"]

# For each run, its attempts as (on the GPU, last step). The stops fall inside an epoch.
_RUNS: list[list[tuple[bool, int | None]]] = [
    [(True, 6), (True, 10), (False, None)],
    [(False, 2), (True, None)],
]


@contextmanager
def simulated_gpu(
    kind: Kind = "cuda", *, memory: int = 2**34, allow_syncs: bool = False
) -> Iterator[Mapping[str, int]]:
    """Inside, torch has one GPU of `memory` bytes, and `device = "auto"` picks it.

    Mixing devices raises an error, as on a real one. On leaving, it fails if a run's step has made
    the host wait for a CUDA device. It gives the number of waits, by place and cause.
    """
    __tracebackhide__ = True
    if kind not in ("cuda", "mps"):
        raise ValueError(f'the kind of GPU is "cuda" or "mps", not {kind!r}')
    gpu = SimulatedGpu(kind, memory)
    with installed(gpu), _counting_syncs(gpu) if kind == "cuda" else nullcontext():
        yield gpu.syncs
    if not allow_syncs:
        faults = [f"{place} (in all, {count})" for place, count in gpu.syncs.items()]
        assert_no_faults("A step makes the host wait for the GPU", faults)


def check_device(
    pipeline: Pipeline, *, overrides: Overrides = (), kind: Kind = "cuda", allow_syncs: bool = False
) -> None:
    """It trains on a simulated GPU with no wait in a step, and resumes there and on the CPU."""
    __tracebackhide__ = True
    for attempts in _RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            origin = "the start"
            for on_gpu, until in attempts:
                device = kind if on_gpu else "cpu"
                with simulated_gpu(kind, allow_syncs=allow_syncs) if on_gpu else nullcontext():
                    try:
                        is_finished = _attempt(pipeline, overrides, Path(scratch), device, until)
                    except Exception as error:
                        raise AssertionError(f"On {device}, from {origin}: {error}") from error
                if is_finished:
                    break
                origin = f"a checkpoint made on {device}"


def _attempt(
    pipeline: Pipeline, overrides: Overrides, folder: Path, device: str, until: int | None
) -> bool:
    plan = short_plan(pipeline, overrides)
    compiled = plan.run.compile and device != "cpu"  # The CPU would really compile.
    plan = replace(plan, run=replace(plan.run, device=device, compile=compiled))
    session = quiet_session(plan, folder, read_record(folder) if has_record(folder) else None)
    session.train(until=Span(f"{until} steps") if until else None)
    raise_reporter_errors(session)
    return not session.stopped


@contextmanager
def _counting_syncs(gpu: SimulatedGpu) -> Iterator[None]:
    """A split's first batch may wait, to settle the task and to upload what is constant."""
    run_batch, started_splits = Loop._run_batch, WeakSet[Any]()

    def counted(loop: Loop, batches: Any, sink: Any, training: bool) -> Any:
        gpu.counts_syncs = sink.recorder in started_splits
        started_splits.add(sink.recorder)
        try:
            return run_batch(loop, batches, sink, training)
        finally:
            gpu.counts_syncs = False

    with patch.object(Loop, "_run_batch", counted):
        yield
