"""Real jobs of several processes on loopback, against one process."""

import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
from pipeline_kit import command, write
from training_kit import (
    assert_same_run,
    checkpoint,
    events,
    hard_pipeline,
    start,
    steps_recorded,
    wait_until,
)

import pipetrain

CODE = """
import os, signal, time
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
import pipetrain

def data(as_items: bool = False, ignored: bool = False, masked: bool = False):
    def split(size, seed):
        x = torch.randn(size, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
        y = x.flatten(1)[:, :3].argmax(1)
        if ignored:
            y[torch.arange(size) % 3 == 1] = -100
        tensors = torch.utils.data.TensorDataset(x, y)
        return list(tensors) if as_items else tensors
    splits = {"train": split(41, 0), "valid": split(101, 1), "test": split(9, 2)}
    return pipetrain.Data(**splits, classes=["0", "1", "2"], preprocess=mask) if masked else splits

def mask(batch):
    batch.target[batch.input[:, 0, 3, 3] > 1] = -100
    return batch._replace(input=batch.input * 2)

class Net(nn.Sequential):
    def __init__(self, norm: bool = False, dropout: float = 0.0):
        super().__init__(
            nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4) if norm else nn.Identity(), nn.Tanh(),
            nn.Flatten(), nn.Dropout(dropout), nn.Linear(16, 3),
        )
        self.spare = nn.Parameter(torch.ones(1))
    def forward(self, x):
        pipetrain.publish("seen", len(x), reduce="sum")
        return super().forward(x)

class Experts(nn.Module):
    "The rare expert serves a few samples, so a step has it in one process, in both or in none."
    def __init__(self, checkpointed: bool = False, sparse: bool = False):
        super().__init__()
        self.first, self.rare, self.last = nn.Linear(16, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.table, self.never = nn.Embedding(2, 8, sparse=sparse), nn.Linear(1, 1)
        self.checkpointed = checkpointed
    def forward(self, x):
        hidden, chosen = self.first(x.flatten(1)), x.flatten(1).sum(1, keepdim=True) > 5
        if chosen.any():
            rare = (
                checkpoint(self.rare, hidden, use_reentrant=True)
                if self.checkpointed and self.training
                else self.rare(hidden)
            )
            hidden = hidden + chosen * (rare + self.table(chosen[:, 0].long()))
        return self.last(hidden.tanh())

class Lazy(nn.Sequential):
    def __init__(self):
        layers = [nn.LazyConv2d(4, 3, bias=False), nn.LazyBatchNorm2d(), nn.Flatten()]
        super().__init__(*layers, nn.LazyLinear(3))

def exchanges():
    return torch.distributed.group.WORLD._get_sequence_number_for_group()

class Counting(nn.Sequential):
    "Publishes how many collective calls have been made, in all and before its own last gradient."
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(16, 600), nn.Linear(600, 600), nn.Linear(600, 3))
        self.append(nn.Identity())[-1].never = nn.Parameter(torch.ones(1))
        self[1].weight.register_hook(lambda _: pipetrain.publish("midway", exchanges()))
    def forward(self, x):
        pipetrain.publish("exchanges", exchanges())
        return super().forward(x)

def dawdle(output, target):
    time.sleep(0.2 * (os.environ["RANK"] == "1"))
    return nn.functional.cross_entropy(output, target)

class Rivals:
    def __init__(self, run: pipetrain.RunView):
        self.run = run
    def __call__(self, batch, update):
        main, critic = self.run.models["main"], self.run.models["critic"]
        def objective(name, sign):
            def measure(part):
                output = main(part.input)
                loss = nn.functional.softplus(sign * critic(output)).mean()
                return pipetrain.Outcome({name: loss}, output)
            return measure
        update(objective("critic", 1), optimizers=["critic"])
        return update(objective("main", -1), optimizers=["main"])

class Replicas:
    "Fails the job unless every process has the same weights after every step."
    def __init__(self, run: pipetrain.RunView):
        self.run = run
    def after_step(self):
        if torch.distributed.is_initialized():
            models = nn.ModuleDict(self.run.models)
            own = nn.utils.parameters_to_vector(models.parameters()).detach()
            every = [own.clone() for _ in range(torch.distributed.get_world_size())]
            torch.distributed.all_gather(every, own)
            assert all(torch.equal(own, each) for each in every)

class Mishap:
    def __init__(self, run: pipetrain.RunView, step: int, what: str):
        self.run, self.step, self.what = run, step, what
    def after_step(self):
        happened = self.run.folder / "happened"
        if os.environ.get("RANK") == "1" and self.run.step == self.step and not happened.exists():
            happened.touch()
            if self.what == "stop":
                return "one rank has had enough"
            os.kill(os.getpid(), getattr(signal, self.what))
"""
# 41 samples in batches of 10 leave a last batch of one, which is fewer than the processes.
BASE = """
drop = ["reporters.progress"]
run = { length = "2 epochs", validate_every = "3 steps" }
data = { use = "./parts.py:data" }
loader = { batch_size = 10, augment = [{ use = "vision.flip" }] }
models.main = { use = "./parts.py:Net" }
loss = { use = "cross_entropy" }
optimizers.main = { use = "sgd", lr = 0.1, momentum = 0.9, weight_decay = 0.01 }
schedules.replicas = { use = "./parts.py:Replicas" }
savers.checkpoint = { every = "2 steps" }
"""
LIKE_ONE_PROCESS = {
    "plain": 'metrics.f1 = { use = "f1" }\nmetrics.auroc = { use = "auroc" }',
    "items": "data.as_items = true\nloader = { batch_size = 7, workers = 1 }",
    "micro": "data.ignored = true\nloader = { batch_size = 7, micro_batch_size = 3 }\n"
    'losses.extra = { use = "cross_entropy", label_smoothing = 0.5 }\nrun.clip_norm = 0.5',
    "ignored_items": "data = { ignored = true, as_items = true }\nloader.batch_size = 7\n"
    'losses.extra = { use = "cross_entropy", label_smoothing = 0.5 }',
    "masked": "data = { ignored = true, masked = true }",
    "experts": 'model.use = "./parts.py:Experts"',
    "micro_experts": 'model.use = "./parts.py:Experts"\nloader.micro_batch_size = 2',
    "checkpointed": 'model = { use = "./parts.py:Experts", checkpointed = true }',
    "sparse": 'model = { use = "./parts.py:Experts", sparse = true }\n'
    "optimizer = { momentum = 0, weight_decay = 0 }",
    "lazy": 'model.use = "./parts.py:Lazy"\nrun.sync_batch_norm = true',
    "frozen": 'schedules.freeze = { use = "freeze", patterns = ["0"], after = "2 steps", '
    'until = "6 steps" }\n'
    'schedules.ema = { use = "ema" }',
    "synced": "model.norm = true\nrun.sync_batch_norm = true",
    "rivals": 'drop = ["loss"]\nstep.use = "./parts.py:Rivals"\n'
    'models.critic = { use = "torch.nn:Linear", in_features = 3, out_features = 1 }\n'
    'optimizers.main.params = "main"\n'
    'optimizers.critic = { use = "sgd", lr = 0.1, params = "critic" }',
    "early": 'run.length = "99 epochs"\n'
    'schedule = { use = "early_stop", monitor = "loss", patience = 2, min_delta = 5 }',
}
NOISY = """
model = { norm = true, dropout = 0.3 }
run = { length = "60 epochs", validate_every = "20 epochs" }
savers.checkpoint.every = "40 steps"
"""
COUNTED = """
model.use = "./parts.py:Counting"
data.ignored = true
losses.extra = { use = "cross_entropy" }
run.validate_every = "1 epoch"
savers.checkpoint.every = "1 epoch"
drop = ["schedules.replicas"]
"""
OTHERS = {
    "counted": COUNTED,
    "counted_items": COUNTED + "data.as_items = true",
    "noisy": NOISY,
    "signalled": NOISY + 'schedule = { use = "./parts.py:Mishap", step = 7, what = "SIGUSR1" }',
    "killed": NOISY + 'schedule = { use = "./parts.py:Mishap", step = 95, what = "SIGKILL" }',
    "slow": 'loss.use = "./parts.py:dawdle"\nsplit.subset = 41\nrun.validate_every = "never"',
    "timed": 'run.length = "0.3 seconds"',
    "tired": 'run.length = "9999 epochs"\n'
    'schedule = { use = "./parts.py:Mishap", step = 4, what = "stop" }',
}
# Starting a job takes far longer than these runs do, so one job trains them all.
SCRIPT = """
import shutil, sys, os, torch, pipetrain
for name in sys.argv[1:]:
    try:
        pipetrain.train(f"{name}.toml", out=name)
    except SystemExit as stop:
        assert stop.code == 138
        if os.environ["RANK"] == "0":
            shutil.copytree(name, f"{name}-stopped")
        pipetrain.resume(name)
"""


def finish(process):
    try:
        output, _ = process.communicate(timeout=200)
    finally:
        process.terminate()
    return process.returncode, output


def torchrun(agents, *arguments, processes=2, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
    meeting.append("--local-addr=127.0.0.1")
    shape = [f"--nnodes={agents}", f"--nproc-per-node={processes // agents}"]
    started = [
        start(*meeting, *shape, *arguments, module="torch.distributed.run", **options)
        for _ in range(agents)
    ]
    statuses, outputs = zip(*map(finish, started), strict=True)
    assert not any(statuses), "\n".join(outputs)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write(folder / "parts.py", CODE)
    write(folder / "base.toml", BASE)
    write(folder / "job.py", SCRIPT)
    for name, text in (LIKE_ONE_PROCESS | OTHERS).items():
        write(folder / f"{name}.toml", f'extends = "base.toml"\n{text}\n')
    names = [*LIKE_ONE_PROCESS, *(name for name in OTHERS if name != "killed")]
    torchrun(1, "job.py", *names, cwd=folder)
    return folder


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_two_processes_record_what_one_does(folder, name):
    two = pipetrain.open_run(folder / name)
    assert_same_run(two, pipetrain.train(folder / f"{name}.toml"), tolerance=2e-5)
    assert two.attributes["processes"] == 2
    assert two.train[["t_rank0", "t_rank1"]].gt(0).all(axis=None)


def test_evaluation_counts_each_sample_once(folder):
    summary = pipetrain.open_run(folder / "plain").summary["valid"]
    assert set(summary["size"]) == set(summary["seen"]) == {101}


def test_a_step_exchanges_only_gradients_and_an_evaluation_batch_nothing(folder):
    whole, items = (pipetrain.open_run(folder / name) for name in ("counted", "counted_items"))
    buckets = 2
    assert whole.train["exchanges"].diff().min() == buckets
    # A process that reads only its own samples must ask how many targets the others ignore.
    assert items.train["exchanges"].diff().min() == buckets + 1
    assert whole.valid["exchanges"].diff().min() == items.valid["exchanges"].diff().min() == 0


def test_an_unused_parameter_does_not_hold_the_other_gradients_back(folder):
    train = pipetrain.open_run(folder / "counted").train
    assert set((train["midway"] - train["exchanges"])[1:]) == {1}


def test_three_processes_resume_exactly_although_the_order_of_their_sums_matters(folder):
    wide = 'model = { use = "mlp", hidden = [600, 600] }\nrun.length = "12 steps"\n'
    write(folder / "three.toml", f'extends = "base.toml"\n{wide}')
    mishap = 'schedule = { use = "./parts.py:Mishap", step = 2, what = "SIGUSR1" }'
    write(folder / "broken.toml", f'extends = "three.toml"\n{mishap}')
    torchrun(1, "job.py", "three", "broken", processes=3, cwd=folder)
    unbroken, broken = (pipetrain.open_run(folder / name) for name in ("three", "broken"))
    assert 2 <= len(pipetrain.open_run(folder / "broken-stopped").train) < 12
    assert_same_run(broken, unbroken)
    assert_same_run(unbroken, pipetrain.train(folder / "three.toml"), tolerance=1e-4)


def test_a_signal_to_one_rank_saves_once_and_the_resume_is_exact(folder):
    stopped = pipetrain.open_run(folder / "signalled-stopped")
    assert stopped.status == "interrupted"
    assert [each["reason"] for each in events(stopped, "checkpoint")].count("request") == 1
    assert checkpoint(stopped)["step"] == len(stopped.train) >= 7
    assert_same_run(pipetrain.open_run(folder / "signalled"), pipetrain.open_run(folder / "noisy"))


def test_show_names_a_straggler_and_only_a_straggler(folder, capsys):
    assert "Process 1 holds the others up" in command(capsys, "show", folder / "slow")[1]
    assert "holds the others up" not in command(capsys, "show", folder / "noisy")[1]


def test_a_run_goes_on_at_another_process_count(folder):
    run = pipetrain.resume(folder / "signalled-stopped")
    assert list(run.train["step"]) == list(range(1, 301))
    assert {"key": "processes", "old": 2, "new": 1} in events(run, "change")


def test_the_clock_or_one_ranks_stop_ends_all_ranks_together(folder):
    timed, tired = (pipetrain.open_run(folder / name) for name in ("timed", "tired"))
    assert timed.status == tired.status == "finished"
    assert events(tired, "stop") == [{"reason": "one rank has had enough"}]


def test_two_agents_restart_after_a_rank_dies_and_reach_the_same_result(folder):
    torchrun(
        2,
        "--max-restarts=2",
        "-m",
        "pipetrain",
        "run",
        folder / "killed.toml",
        "--out=run",
        "--resume",
    )
    run = pipetrain.open_run("run")
    assert len(events(run, "resume")) == 1
    assert_same_run(run, pipetrain.open_run(folder / "noisy"))


@pytest.mark.parametrize("victim", ["launcher", "rank"])
def test_nproc_passes_a_signal_on_and_explains_a_dead_rank(victim):
    slow = ["--set=model.pause=0.02", "--set=run.length=99999 steps"]
    process = start("run", hard_pipeline(), "--nproc", 2, "--out", "run", *slow)
    try:
        wait_until(lambda: process.poll() is not None or steps_recorded("run") > 0)
        ranks = {
            child.environ().get("RANK"): child.pid
            for child in psutil.Process(process.pid).children()
        }
        os.kill(
            *(
                (process.pid, signal.SIGTERM)
                if victim == "launcher"
                else (ranks["1"], signal.SIGKILL)
            )
        )
    finally:
        status, output = finish(process)
    expected = (143, "interrupted") if victim == "launcher" else (1, "failed")
    assert (status, pipetrain.open_run("run").status) == expected, output
    assert ("Stopped and saved" if victim == "launcher" else "Process 1 was killed") in output
    assert "Traceback" not in output
    assert "Warning" not in output
    assert not Path("runs").exists()
