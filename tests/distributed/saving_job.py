"""The job of test_saving_in_a_job.py: savers of every kind, under a strategy that must gather."""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import pipetrain
from pipetrain.distributed import process_group
from pipetrain.distributed.ddp import DDPStrategy
from pipetrain.torch_utils import nested
from pipetrain.training import launch

RANK = int(os.environ["RANK"])


class GatheringStrategy(DDPStrategy):
    """Each rank gives every other value, so a tensor is whole only if both ranks take part."""

    def gather_state(self, local):
        assert dist.is_initialized()
        whole = nested.map_tensors(self._gather, local)
        gathers.append(sorted(local))
        return whole

    def _gather(self, tensor):
        shard = tensor.clone(memory_format=torch.contiguous_format)
        shard.view(-1)[self.rank :: 2] = 0
        dist.all_reduce(shard)
        return shard


def data():
    def points(size):
        x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))

    return {"train": points(40), "valid": points(12), "test": points(9)}


class Worsening:
    """A metric that makes the first validation the best."""

    higher_is_better = False

    def __init__(self, run: pipetrain.RunView):
        self.run = run

    def __call__(self, output, target):
        return self.run.step


class Saver:
    def __init__(self, run: pipetrain.RunView, does: str):
        self.run, self.does, self.every = run, does, pipetrain.Span("2 steps")

    def save(self, snapshot, rows, summaries):
        path = self.run.folder / f"own-{self.run.step}.pt"
        if self.does == "twice":
            snapshot.write(path, resume_point=False)
            snapshot.write(path.with_suffix(".again"), resume_point=False)
            torch.save(snapshot.weights(), path.with_suffix(".weights"))
        elif self.does == "raise":
            raise ValueError("the saver has a fault")
        elif self.does == "write_and_raise":
            snapshot.write(path)
            raise ValueError("the saver has a fault")
        elif self.does == "catch":
            try:
                snapshot.write(path)
            except pipetrain.RunFailed:
                path.with_suffix(".refused").touch()
        elif self.does == "keep":
            self.kept = snapshot

    def save_weights(self, weights):
        torch.save(weights, self.run.folder / "final.weights")


class LateUser:
    """A reporter that uses the snapshot that a saver has kept."""

    def __init__(self, run: pipetrain.RunView, saver):
        self.run, self.saver = run, saver

    def report(self, split, rows):
        pass

    def end(self, status):
        torch.save(self.saver.kept.weights(), self.run.folder / "late.weights")


class FaultyState:
    def __init__(self, run: pipetrain.RunView, rank: int):
        self.run, self.rank = run, rank

    def after_step(self):
        pass

    def state_dict(self):
        if self.run.step == 2 and self.rank == RANK:
            raise ValueError("the state has a fault")
        return {}

    def load_state_dict(self, state):
        pass


class Signalling:
    def __init__(self, run: pipetrain.RunView):
        self.run = run

    def summary(self, split, summary):
        if self.run.step == 3 and RANK == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def saver(does):
    return {"savers.own": {"use": Saver, "does": does}}


NO_SAVER = {"drop": ["reporters.progress", "savers.checkpoint"]}
CASES = {
    "default": {"savers.checkpoint.every": "2 steps", "savers.checkpoint.keep": "all"},
    "twice": saver("twice") | {"savers.checkpoint.monitor": []},
    "nothing": saver("nothing") | NO_SAVER,
    "earlier_best": saver("nothing") | {"savers.checkpoint.monitor": "worsening"},
    "paused": NO_SAVER,
    "signalled": {"schedules.signal.use": Signalling},
    "live": NO_SAVER,
    "batch_norm": NO_SAVER,
    "raise": saver("raise"),
    "write_and_raise": saver("write_and_raise"),
    "faulty_0": saver("twice") | {"schedules.faulty": {"use": FaultyState, "rank": 0}},
    "faulty_1": saver("twice") | {"schedules.faulty": {"use": FaultyState, "rank": 1}},
    "caught": saver("catch") | {"schedules.faulty": {"use": FaultyState, "rank": 1}},
    "late": saver("keep") | {"reporters.late": {"use": LateUser, "saver": {"ref": "savers.own"}}},
}
PIPELINE = {
    "drop": ["reporters.progress"],
    "run": {"length": "7 steps", "validate_every": "3 steps"},
    "data": {"use": data},
    "loader": {"batch_size": 8},
    "model": {"use": "mlp", "hidden": [8]},
    "loss": {"use": "cross_entropy"},
    "optimizer": {"use": "adam", "lr": 0.05},
    "schedules": {"ema": {"use": "ema"}},
    "metrics": {"worsening": {"use": Worsening}},
}

process_group.join()
outcomes = {}
for strategy in (DDPStrategy, GatheringStrategy):
    launch.choose_strategy = strategy
    for name, overrides in CASES.items():
        gathers, out = [], f"{strategy.__name__}/{name}"
        pipeline = PIPELINE | {"drop": overrides.get("drop", PIPELINE["drop"])}
        if name == "live":
            torch.manual_seed(0)
            pipeline["model"] = nn.Linear(4, 3)
        if name == "batch_norm":
            pipeline["model"] = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
        settings = {key: value for key, value in overrides.items() if key != "drop"}
        until = "4 steps" if name == "paused" else None
        try:
            ended = pipetrain.train(pipeline, out=out, overrides=settings, until=until).status
        except (Exception, SystemExit) as error:
            ended = f"{type(error).__name__}: {error}"
        outcomes[out] = {"ended": ended, "gathers": gathers}
        if name == "batch_norm":
            outcomes[out]["running_mean"] = pipeline["model"][0].running_mean.tolist()
        dist.barrier()
Path(f"rank{RANK}.json").write_text(json.dumps(outcomes), encoding="utf-8")
