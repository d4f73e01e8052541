"""Measures how long this process waits for a CPU core, and says when that slows a run."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from pipetrain.api.protocols import Rows
from pipetrain.records.record import columns_of, joined

COLUMN = "cpu_wait_percent"
_THREADS = Path("/proc/self/task")
_CONTENDED_PERCENT = 20
_WINDOW_SAMPLES = 100


class CpuWaitMeter:
    """Reads from Linux's scheduler how long each thread ran, and how long it waited to run."""

    def __init__(self) -> None:
        self._before = _schedstats()

    def percent(self) -> float | None:
        """Waiting as a share of running and waiting, since the last call. None except on Linux."""
        now = _schedstats()
        changes = [now[thread] - self._before[thread] for thread in now.keys() & self._before]
        self._before = now
        if not changes:
            return None
        ran, waited = np.sum(changes, axis=0)
        return float(100 * waited / max(ran + waited, 1))


def _schedstats() -> dict[str, np.ndarray]:
    """For each thread, the nanoseconds that it has run and waited."""
    threads = {}
    for file in _THREADS.glob("*/schedstat"):
        with suppress(OSError):  # Threads come and go.
            threads[file.parent.name] = np.array(file.read_bytes().split()[:2], np.int64)
    return threads


def contention(samples: Rows, threads: int) -> str | None:
    """A sentence on how long the system `samples` waited for a core, if that was notable."""
    if COLUMN not in columns_of(samples):
        return None
    seconds, percent = np.diff(samples["time"]).clip(0), samples[COLUMN][1:]
    is_contended = percent > _CONTENDED_PERCENT
    # One thread loses no more than its fair share, which only matters in a longer run.
    if seconds[is_contended].sum() < max(3 if threads > 1 else 30, seconds.sum() / 4):
        return None
    mean_percent = np.average(percent[is_contended], weights=seconds[is_contended])
    who = f"{threads} threads" if threads > 1 else "one thread"
    return (
        f"For {seconds[is_contended].sum():,.0f} of {seconds.sum():,.0f} seconds, the run's "
        f"{who} spent {mean_percent:.0f}% of the time "
        "waiting for a free core."
    )


def remedy(samples: Rows, threads: int) -> str:
    remedies = ["Stop other work on the machine"]
    if threads > 1:
        remedies.append(
            f"divide the cores among the jobs, as with --set run.threads={threads // 2}"
        )
    if (samples["workers_heap_mib"] > 0).any():
        remedies.append("lower loader.workers, since the workers need cores too")
    return f"{', or '.join(remedies)}."


class ContentionWatch:
    """Follows a run's latest system samples, and reports contention at most once."""

    def __init__(self) -> None:
        self._latest: list[Rows] = []
        self._has_reported = False

    def update(self, samples: Rows, threads: int) -> str | None:
        latest = joined([*self._latest, samples])[-_WINDOW_SAMPLES:]
        self._latest = [latest]
        if self._has_reported or not (evidence := contention(latest, threads)):
            return None
        self._has_reported = True
        return f"{evidence} {remedy(latest, threads)}"
