"""The CNN in one and two single-threaded processes, beside a hand-written DDP loop.

python benchmarks/processes.py DATA_ROOT [--turns 200] [--processes 1 2]

A shared machine's speed drifts within seconds, by more than the difference to be measured. So the
two take turns of a few steps, in the same processes.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torchvision.datasets import FashionMNIST
from works import MEAN, STD, cnn, plain_cnn

import pipetrain

TURN_STEPS, WARM_UP_TURNS, BATCH = 4, 3, 128


def by_hand(root: Path) -> Iterator[tuple[float, float]]:
    """Each step's loss and accuracy. It has ready tensors, channels-last and a fused optimizer."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    data = FashionMNIST(root)
    images = (data.data[:, None] / 255 - MEAN) / STD
    model = plain_cnn().to(memory_format=torch.channels_last)
    model = DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    generator = torch.Generator().manual_seed(0)
    while True:
        for indices in torch.randperm(len(images), generator=generator).split(BATCH):
            own = indices.chunk(size)[rank]
            optimizer.zero_grad()
            output = model(images[own].contiguous(memory_format=torch.channels_last))
            loss = cross_entropy(output, data.targets[own])
            loss.backward()
            optimizer.step()
            yield loss.item(), (output.argmax(1) == data.targets[own]).float().mean().item()


class Turns:
    """A schedule that lends the run's processes to the hand-written loop.

    All the time between its turns is pipetrain's: loading, records, reports and checkpoints too.
    """

    def __init__(self, root: Path) -> None:
        self.seconds: list[tuple[float, float]] = []
        self._other, self._steps, self._start = by_hand(root), 0, perf_counter()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps % TURN_STEPS == 0:
            start, middle = self._start, perf_counter()
            list(islice(self._other, TURN_STEPS))
            self._start = perf_counter()
            self.seconds.append((middle - start, self._start - middle))


def inside_job(root: Path, scratch: Path, count: int) -> None:
    turns = Turns(root)
    tables = {
        "run": {"length": f"{(WARM_UP_TURNS + count) * TURN_STEPS} steps", "device": "cpu"},
        "split": {},
        "loss": {"use": "cross_entropy"},
        "schedule": turns,
    }
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        pipetrain.train(cnn(root).pipeline | tables, out=scratch / "run")
    if os.environ["RANK"] == "0":
        (scratch / "seconds.json").write_text(json.dumps(turns.seconds[WARM_UP_TURNS:]))


def ratio_with_interval(seconds: np.ndarray) -> str:
    """The ratio of the totals, so that rare costs such as a checkpoint count in full."""
    resampled = np.random.default_rng(0).choice(seconds, (2000, len(seconds))).sum(1)
    low, high = np.quantile(resampled[:, 0] / resampled[:, 1], [0.025, 0.975])
    return f"{seconds[:, 0].sum() / seconds[:, 1].sum():.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="holds FashionMNIST/raw")
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scratch:
        inside_job(arguments.root, arguments.scratch, arguments.turns)
        return
    print("processes  pipetrain, ms a step  by hand, ms a step  ratio (95% interval)")
    for count in arguments.processes:
        with tempfile.TemporaryDirectory() as scratch:
            launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
            command = [*launcher, __file__, *sys.argv[1:], "--scratch", scratch]
            subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            seconds = np.array(json.loads(Path(scratch, "seconds.json").read_text()))
        pipetrain_ms, by_hand_ms = seconds.mean(0) / TURN_STEPS * 1000
        print(f"{count:9}{pipetrain_ms:22.1f}{by_hand_ms:20.1f}  {ratio_with_interval(seconds)}")


if __name__ == "__main__":
    main()
