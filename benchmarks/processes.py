"""The CNN in one and two single-threaded processes, beside a hand-written DDP loop.

python benchmarks/processes.py DATA_ROOT [--repeats 60] [--processes 1 2]
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torchvision.datasets import FashionMNIST
from works import MEAN, STD, cnn, plain_cnn

import pipetrain

STEPS, WARM_UP, BATCH = 23, 3, 128


def by_hand(root: Path) -> float:
    """Tuned as pipetrain is: ready tensors, channels-last and a fused optimizer."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    data = FashionMNIST(root)
    images = (data.data[: STEPS * BATCH, None] / 255 - MEAN) / STD
    model = plain_cnn().to(memory_format=torch.channels_last)
    model = DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    rows = []
    for step, indices in enumerate(torch.randperm(len(images)).split(BATCH)):
        if step == WARM_UP:
            start = perf_counter()
        own = indices.chunk(size)[rank]
        optimizer.zero_grad()
        output = model(images[own].contiguous(memory_format=torch.channels_last))
        loss = cross_entropy(output, data.targets[own])
        loss.backward()
        optimizer.step()
        rows.append((loss.item(), (output.argmax(1) == data.targets[own]).float().mean().item()))
    return perf_counter() - start


def with_pipetrain(root: Path, out: Path) -> float:
    tables = {
        "run": {"length": f"{STEPS} steps", "device": "cpu"},
        "split": {"subset": STEPS * BATCH},
        "loss": {"use": "cross_entropy"},
    }
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        times = pipetrain.train(cnn(root).pipeline | tables, out=out).train["time"]
    return times.iloc[-1] - times.iloc[WARM_UP - 1]


def inside_job(root: Path, scratch: Path, repeats: int) -> None:
    results: dict[str, list[float]] = {"pipetrain": [], "by hand": []}
    for repeat in range(repeats):
        for name in sorted(results, reverse=repeat % 2 == 1):  # Each goes first half the time.
            out = scratch / str(repeat)
            results[name].append(by_hand(root) if name == "by hand" else with_pipetrain(root, out))
    if os.environ["RANK"] == "0":
        (scratch / "results.json").write_text(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="holds FashionMNIST/raw")
    parser.add_argument("--repeats", type=int, default=60)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scratch:
        inside_job(arguments.root, arguments.scratch, arguments.repeats)
        return
    print(f"{'':24}{'ms a step':>10}{'range':>18}{'speed-up':>10}")
    alone: dict[str, float] = {}
    for count in arguments.processes:
        with tempfile.TemporaryDirectory() as scratch:
            launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
            command = [*launcher, __file__, *sys.argv[1:], "--scratch", scratch]
            subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            results = json.loads(Path(scratch, "results.json").read_text())
        for name, seconds in results.items():
            times = [each / (STEPS - WARM_UP) * 1000 for each in seconds]
            speed_up = alone.setdefault(name, median(times)) / median(times)
            spread = f"{min(times):.1f} to {max(times):.1f}"
            print(f"{f'{name}, {count}':24}{median(times):10.1f}{spread:>18}{speed_up:10.2f}")
        # Neighbours in time share the machine's mood, so this is steadier than the medians.
        ratios = [ours / theirs for ours, theirs in zip(*results.values(), strict=True)]
        draws = random.Random(0)
        resampled = [median(draws.choices(ratios, k=len(ratios))) for _ in range(2000)]
        low, *_, high = quantiles(resampled, n=40)
        print(
            f"  pipetrain takes {median(ratios):.3f} times as long, as the median of the pairs "
            f"(95% interval {low:.3f} to {high:.3f}), and "
            f"{sum(results['pipetrain']) / sum(results['by hand']):.3f} in total"
        )


if __name__ == "__main__":
    main()
