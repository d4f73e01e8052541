"""The job of test_data_in_a_job.py: three processes train each case in turn."""

import itertools
import json
import multiprocessing
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

import pipetrain
from pipetrain.data.loading import stalls
from pipetrain.distributed import process_group
from pipetrain.distributed.ddp import PeerFailed, choose_strategy

RANK = int(os.environ.get("RANK", "0"))
# In batches of 7 the ranks take 3, 2 and 2. Rank 0's shard ends first, on a short batch.
UNEVEN = (4, 11, 8)


def sample(number):
    x = torch.randn(4, generator=torch.Generator().manual_seed(number))
    return x, int(x[:3].argmax())


def shard(sizes, rank):
    return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))


class Numbered:
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return map(sample, self.numbers)


class Divided(Numbered):
    def __init__(self, sizes):
        self.sizes, self.numbers = sizes, range(sum(sizes))

    def set_shard(self, rank, world_size):
        self.numbers = shard(self.sizes, rank)

    def __iter__(self):
        for sample in super().__iter__():
            pipetrain.publish("read", 1, reduce="sum")
            yield sample


class Saving(Divided):
    position, hangs_at = 0, None

    def __iter__(self):
        while self.position < len(self.numbers):
            number, self.position = self.numbers[self.position], self.position + 1
            if number == self.hangs_at and Path("hung/stats.h5").exists():
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(1000)
            yield sample(number)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Items:
    """Rank 1's worker hangs on one sample."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        is_armed = torch.utils.data.get_worker_info() and not Path("worker_hung").exists()
        if is_armed and (RANK, index) == (1, 10):
            Path("worker_hung").touch()
            os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
            time.sleep(1000)
        return sample(index)


class Undivided(Numbered):
    def set_shard(self, rank, world_size):
        pass


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Normed(nn.Sequential):
    def __init__(self, flavour: str):
        norm = {"plain": nn.BatchNorm2d, "activated": Activated, "torch": nn.SyncBatchNorm}[flavour]
        super().__init__(nn.Unflatten(1, (2, 2, 1)), norm(2), nn.Flatten(), nn.Linear(4, 3))


def pipeline(train, valid=None, **tables):
    return {
        "drop": ["reporters.progress"],
        "run": {"length": "2 epochs", "device": "cpu"},
        "data": {"use": lambda: {"train": train(), "valid": valid and valid()}},
        "loader": {"batch_size": 7, "workers": 0},
        "model": {"use": "torch.nn:Linear", "in_features": 4, "out_features": 3},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.1, "momentum": 0.9},
    } | tables


def divided(kind=Divided, sizes=UNEVEN, **tables):
    return pipeline(lambda: kind(sizes), lambda: kind(sizes), **tables)


def normed(flavour):
    run = {"device": "cpu", "sync_batch_norm": True}
    model = {"use": Normed, "flavour": flavour}
    return pipeline(lambda: list(Numbered(range(16))), run=run, model=model)


def hanging():
    stream = Saving(UNEVEN)
    stream.hangs_at = shard(UNEVEN, 1)[7]
    return stream


def labelled(classes):
    return pipeline(None, data=pipetrain.Data(list(Numbered(range(9))), classes=classes))


def cases():
    return {
        "divided": divided(),
        "empty_shard": divided(sizes=(0, 5, 0)),
        "in_workers": divided(loader={"batch_size": 7, "workers": 1, "micro_batch_size": 2}),
        "saving": divided(Saving),
        "own_statistics": divided(sizes=(3, 6, 2), model={"use": Normed, "flavour": "plain"}),
        "small_batch": divided(loader={"batch_size": 2}),
        "undivided": pipeline(lambda: Undivided(range(12)), loader={"batch_size": 6}),
        "same": pipeline(lambda: Numbered(range(16))),
        "other_samples": pipeline(lambda: Numbered(range(RANK, 42, 3))),
        "other_lengths": pipeline(lambda: Numbered(range(14 + 7 * RANK))),
        "other_valid": pipeline(lambda: Numbered(range(9)), lambda: Numbered(range(3 + RANK))),
        "other_sizes": pipeline(lambda: list(Numbered(range(14 + 7 * RANK)))),
        "other_values": pipeline(lambda: list(Numbered(range(RANK, 42, 3)))),
        "other_classes": labelled("abc" if RANK else "cba"),
        "activated": normed("activated"),
        "torch": normed("torch"),
    }


class KillsLauncher:
    launcher = psutil.Process().parent()

    def after_step(self):
        if RANK == 0 and not Path("killed").exists():
            Path("killed").touch()
            self.launcher.kill()


def main():
    refusals = {}
    for name, case in cases().items():
        try:
            pipetrain.train(case, out=name)
        except (pipetrain.InputError, PeerFailed) as error:
            refusals[name] = str(error)
    if RANK == 0:
        Path("refusals.json").write_text(json.dumps(refusals))

    for step in itertools.count(1):
        run = pipetrain.train(divided(Saving), out="paused", resume=True, until=f"{step} steps")
        if run.status == "finished":
            break

    stalls.SECONDS_BEFORE_SAVING = 0.05
    try:
        pipetrain.train(pipeline(hanging, lambda: Saving(UNEVEN)), out="hung")
    except SystemExit:
        pipetrain.train(pipeline(*[lambda: Saving(UNEVEN)] * 2), out="hung", resume=True)
    items = pipeline(Items, loader={"batch_size": 7, "workers": 1, "shuffle": False})
    try:
        pipetrain.train(items, out="hung_worker")
    except SystemExit:
        pipetrain.train(items, out="hung_worker", resume=True)
    pipetrain.train(items, out="items")
    stalls.SECONDS_BEFORE_SAVING = 3

    # The group that a GPU's sparse gradients would take.
    process_group.for_sparse_gradients(torch.device("cuda")).barrier().wait()

    # gloo's 30 minutes, scaled down, while the first process builds its data.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1))
    choose_strategy().local_rank0_first(lambda: time.sleep(0.5 * (RANK == 0)))
    dist.distributed_c10d._set_pg_timeout(timedelta(minutes=30))

    endless = {"run": {"length": "99 hours", "device": "cpu"}, "schedule": {"use": KillsLauncher}}
    pipetrain.train(divided(**endless), out="orphaned")


if __name__ == "__main__":
    main()
