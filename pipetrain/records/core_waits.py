"""How long this process waits for a free core, and when that is worth telling the user."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from pipetrain.api.protocols import Rows
from pipetrain.records.record import columns_of, joined

COLUMN = "cpu_wait_percent"
_THREADS = Path("/proc/self/task")
_CONTENDED_PERCENT = 20
_SAMPLES_WATCHED = 100


class CoreWaits:
    """Reads Linux's account of how long each thread ran, and how long it waited for a core."""

    def __init__(self) -> None:
        self._before = _nanoseconds()

    def percent(self) -> float | None:
        """The waits' share of both since the last call. None on other systems."""
        now = _nanoseconds()
        changes = [now[thread] - self._before[thread] for thread in now.keys() & self._before]
        self._before = now
        if not changes:
            return None
        ran, waited = np.sum(changes, axis=0)
        return float(100 * waited / max(ran + waited, 1))


def _nanoseconds() -> dict[str, np.ndarray]:
    threads = {}
    for file in _THREADS.glob("*/schedstat"):
        with suppress(OSError):  # Threads come and go.
            threads[file.parent.name] = np.array(file.read_bytes().split()[:2], np.int64)
    return threads


def contention(samples: Rows, threads: int) -> str | None:
    """Describes how a run's system samples were short of cores, if they notably were."""
    if COLUMN not in columns_of(samples):
        return None
    seconds, percent = np.diff(samples["time"]).clip(0), samples[COLUMN][1:]
    short = percent > _CONTENDED_PERCENT
    # One thread loses no more than its fair share, so that is only worth a word in a longer run.
    if seconds[short].sum() < max(3 if threads > 1 else 30, seconds.sum() / 4):
        return None
    usual = np.average(percent[short], weights=seconds[short])
    return (
        f"For {seconds[short].sum():,.0f} of {seconds.sum():,.0f} seconds, the run's "
        f"{f'{threads} threads' if threads > 1 else 'one thread'} spent {usual:.0f}% of the time "
        "waiting for a free core."
    )


def remedy(samples: Rows, threads: int) -> str:
    steps = ["Stop other work on the machine"]
    if threads > 1:
        steps.append(f"divide the cores among the jobs, as with --set run.threads={threads // 2}")
    if (samples["workers_heap_mib"] > 0).any():
        steps.append("lower loader.workers, since the workers need cores too")
    return f"{', or '.join(steps)}."


class ContentionWatch:
    """Follows a run's latest system samples, to tell of contention once."""

    def __init__(self) -> None:
        self._latest: list[Rows] = []
        self._has_told = False

    def update(self, samples: Rows, threads: int) -> str | None:
        latest = joined([*self._latest, samples])[-_SAMPLES_WATCHED:]
        self._latest = [latest]
        if self._has_told or not (found := contention(latest, threads)):
            return None
        self._has_told = True
        return f"{found} {remedy(latest, threads)}"
