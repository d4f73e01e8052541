"""pipetrain beside a hand-written loop, Ignite and Lightning, interleaved and repeated.

pip install pytorch-ignite lightning
python benchmarks/peers.py DATA_ROOT [--works linear mlp augmented cnn] [--repeats 3]
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import Any

import contestants
import torch
from torch.utils.data import DataLoader
from works import WORKS, Work

PEERS = {
    "by hand": contestants.by_hand,
    "Ignite": contestants.ignite,
    "Lightning": contestants.lightning,
}
TRIAL_BATCHES = 30


def loader(work: Work, workers: int) -> DataLoader[Any]:
    return DataLoader(work.dataset, work.batch_size, shuffle=True, num_workers=workers)


def best_worker_count(work: Work) -> int:
    def trial(workers: int) -> float:
        batches = iter(loader(work, workers))
        next(batches)
        start = perf_counter()
        contestants.by_hand(work, itertools.islice(batches, TRIAL_BATCHES))
        return perf_counter() - start

    return min(work.worker_counts, key=trial)


def measure(name: str, work: Work, repeats: int, with_loaders: bool) -> None:
    ready = list(loader(work, 0))
    contestants.floor(work, ready[:TRIAL_BATCHES])
    workers = best_worker_count(work) if with_loaders else 0
    entries: dict[str, Callable[[], contestants.Result]] = {
        "floor": partial(contestants.floor, work, ready),
        "pipetrain": partial(contestants.with_pipetrain, work),
    }
    for peer, train in PEERS.items():
        entries[f"{peer}, ready tensors"] = partial(train, work, ready)
    if with_loaders:
        for peer, train in PEERS.items():
            entry = f"{peer}, DataLoader, {workers} workers"
            entries[entry] = partial(train, work, loader(work, workers))
    if workers:
        entries["by hand, DataLoader, 0 workers"] = partial(
            contestants.by_hand, work, loader(work, 0)
        )

    results: dict[str, list[contestants.Result]] = {entry: [] for entry in entries}
    for repeat in range(repeats):
        for entry, train_once in entries.items():
            torch.manual_seed(repeat)
            results[entry].append(train_once())

    print(f"\n{name}: {len(ready)} steps, {torch.get_num_threads()} threads, {repeats} repeats")
    print(f"{'':36}{'seconds':>8}{'range':>16}{'x floor':>9}{'accuracy':>10}")
    floor = median(seconds for seconds, _ in results["floor"])
    for entry, runs in results.items():
        times = [seconds for seconds, _ in runs]
        last = [score for _, scores in runs for score in scores[-len(ready) // 4 :]]
        accuracy = f"{fmean(last):.3f}" if last else ""
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(
            f"{entry:36}{median(times):8.2f}{spread:>16}{median(times) / floor:9.2f}{accuracy:>10}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="holds FashionMNIST/raw")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-loaders", action="store_true", help="leave out the slow DataLoaders")
    arguments = parser.parse_args()
    for name in arguments.works:
        measure(name, WORKS[name](arguments.root), arguments.repeats, not arguments.no_loaders)


if __name__ == "__main__":
    main()
