"""Keeps torch's threads from spinning on cores that other work needs.

Between operators OpenMP's threads spin, which is fastest on free cores. On shared cores a thread
spins through its turn while the one that it waits for has none, and training is many times slower.

GNU OpenMP, which torch has on Linux, reads its wait policy only once. But it hardly spins while it
manages more threads than there are cores. So for as long as cores are short, we give it some extra
threads that only sleep. The number that compute stays the same, and so does every bit.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipetrain.records.cpu_contention import CpuWaitMeter

# Shares of the time spent waiting for a core. The gap keeps the policy from flapping.
_SLEEP_ABOVE_PERCENT, _SPIN_BELOW_PERCENT = 15, 8
# The more threads there are, the longer it takes to sample them.
_PAUSE_SECONDS, _PAUSE_SECONDS_A_THREAD = 0.2, 0.02
_VALUES_FOR_SEVERAL_THREADS = 2**16


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Does nothing if the user has chosen a wait policy."""
    threads, waits = torch.get_num_threads(), CpuWaitMeter()
    is_chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if threads == 1 or is_chosen or waits.percent() is None:
        yield
        return
    ending = threading.Event()
    watcher = threading.Thread(
        target=_watch, args=(waits, threads, ending), name="pipetrain-cores", daemon=True
    )
    watcher.start()
    try:
        yield
    finally:
        ending.set()
        watcher.join()


def _watch(waits: CpuWaitMeter, threads: int, ending: threading.Event) -> None:
    pause = max(_PAUSE_SECONDS, _PAUSE_SECONDS_A_THREAD * threads)
    while not ending.wait(pause):
        if (waits.percent() or 0) > _SLEEP_ABOVE_PERCENT:
            with _without_spinning(threads):
                while not ending.wait(pause) and (waits.percent() or 0) > _SPIN_BELOW_PERCENT:
                    pass


@contextmanager
def _without_spinning(threads: int) -> Iterator[None]:
    done = threading.Event()

    def hold_a_pool() -> None:
        # A thread's first parallel operator makes a pool of `threads - 1`, which ends with it.
        torch.zeros(_VALUES_FOR_SEVERAL_THREADS, device="cpu").add_(1)
        done.wait()

    spare_cores = max(len(os.sched_getaffinity(0)) - threads, 0)
    holders = [
        threading.Thread(target=hold_a_pool, name="pipetrain-asleep", daemon=True)
        for _ in range(math.ceil((spare_cores + 1) / (threads - 1)))
    ]
    for holder in holders:
        holder.start()
    try:
        yield
    finally:
        done.set()
        for holder in holders:
            holder.join()
