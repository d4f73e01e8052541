"""Jobs of two processes, under imitations of NCCL's rules and of Windows' build of torch."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from pipeline_kit import write
from training_kit import (
    assert_same_run,
    events,
    hard_pipeline,
    start,
    steps_recorded,
    torchrun,
    wait_until,
)

import pipetrain
from pipetrain.cli.processes import _describe_signal_exit
from pipetrain.distributed import process_group
from pipetrain.distributed.ddp import DDPStrategy
from pipetrain.testing import simulated_gpu

PARTS = """
import os, torch
from torch import nn

def data():
    inputs = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    samples = list(zip(inputs, inputs[:, :3].argmax(1)))
    return {"train": samples, "valid": [(2 * x, y) for x, y in samples]}

class Net(nn.Linear):
    def __init__(self, fault: str = ""):
        super().__init__(4, 3)
        nn.utils.parametrizations.orthogonal(self, orthogonal_map="householder")
        own = float(os.environ.get("RANK", 0))
        self.register_buffer("turned", (torch.arange(6.0).view(2, 3) + own).T)
        self.register_buffer("repeated", torch.tensor([own]).expand(3), persistent=False)
        self.register_buffer("short", torch.tensor(own, dtype=torch.int16), persistent=False)
        self.fault = fault
    def forward(self, x):
        if self.fault:
            raise torch.distributed.DistBackendError(self.fault)
        return super().forward(x) * (1 + self.turned[:, 1] + self.repeated + self.short) / 9

class Counting(nn.CrossEntropyLoss):
    denominator = staticmethod(len)

class Largest(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("found", torch.zeros(3))
    def update(self, output, target):
        self.found.copy_(self.found.maximum(output.amax(0)))
    def compute(self):
        return self.found.max()
    def reset(self):
        self.found.zero_()
"""
PIPELINE = """
drop = ["reporters.progress"]
data.use = "./parts.py:data"
loader = { batch_size = 8, workers = 0 }
model.use = "./parts.py:Net"
loss.use = "./parts.py:Counting"
optimizer = { use = "sgd", lr = 0.1 }
metrics.largest.use = "./parts.py:Largest"
metrics.f1.use = "f1"
metrics.auroc.use = "auroc"
"""
ON_GPUS = """
import os, torch, torch.distributed as dist, pipetrain
from pipetrain.testing import simulated_gpu
from pipetrain.testing.simulation import operators
from pipetrain.distributed import process_group

def as_nccl(collective):
    def checked(tensor, *args, **options):
        assert not tensor.is_cuda or (tensor.is_contiguous() and tensor.dtype != torch.int16)
        return collective(tensor, *args, **options)
    return checked

# DistributedDataParallel makes its buckets in C++, so they come to the GPU only as mul fills them.
operators._MAY_MIX_DEVICES += ("mul",)
process_group.join()
os.environ["LOCAL_RANK"] = "0"  # Each simulates a GPU of its own.
dist.broadcast, dist.all_reduce = map(as_nccl, (dist.broadcast, dist.all_reduce))
with simulated_gpu():
    pipetrain.train("p.toml", out="run")
try:
    pipetrain.train("p.toml", out="failed", overrides={"model.fault": "NCCL: no shared memory"})
except dist.DistBackendError:
    pass
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")
    for name, text in {"parts.py": PARTS, "p.toml": PIPELINE, "job.py": ON_GPUS}.items():
        write(folder / name, text)
    status, output = torchrun("job.py", 2, folder)
    assert status == 0, output
    return folder


@pytest.mark.slow
def test_buffers_of_any_layout_and_type_are_shared_and_no_step_waits(job):
    run = pipetrain.open_run(job / "run")
    assert run.attributes["device"] == "cuda:0"
    assert_same_run(run, pipetrain.train(job / "p.toml"), tolerance=1e-5)


@pytest.mark.slow
def test_an_error_of_nccls_is_on_record_with_its_cause(job):
    (failure,) = events(pipetrain.open_run(job / "failed"), "failed")
    assert failure["error"] == "DistBackendError: NCCL: no shared memory"


@pytest.mark.parametrize(
    ("text", "is_lost"),
    [
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:9", True),
        ("[gloo/transport/tcp/pair.cc:537] Read error [::1]:9: Connection reset by peer", True),
        ("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 9ms for recv", False),
        ("[gloo/transport/tcp/device.cc:84] Unable to find address for: eth9", False),
        ("the dataset's server: Connection reset by peer", False),
    ],
)
def test_only_a_dropped_connection_is_taken_for_another_process_ending(text, is_lost, monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    assert bool(DDPStrategy().explain(RuntimeError(text))) == is_lost


def test_a_crash_is_named_and_the_launchers_own_signal_is_not():
    assert "Process 1 crashed" in _describe_signal_exit({0: -signal.SIGTERM, 1: -signal.SIGSEGV})
    assert _describe_signal_exit({0: 1, 1: -signal.SIGTERM}) is None


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_there_is_no_nccl(has_nccl, backend, monkeypatch):
    def init_process_group(asked, **_):
        raise LookupError(asked)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(dist, "rendezvous", lambda _: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    with simulated_gpu(), pytest.raises(LookupError, match=f"^{backend}$"):
        process_group.join()


# The launcher runs this as its program, and the ranks import it as a part of the pipeline.
WITHOUT_LIBUV = """
import sys, torch.distributed as dist

class Store(dist.TCPStore):
    def __init__(self, *args, use_libuv=True, **options):
        if use_libuv:
            raise RuntimeError("this build has no libuv")
        super().__init__(*args, use_libuv=False, **options)

dist.TCPStore = sys.modules["torch.distributed.rendezvous"].TCPStore = Store

def nothing():
    return lambda split, rows: None

if __name__ == "__main__":
    from pipetrain.cli import main, processes
    processes._IS_WINDOWS = True
    main(sys.argv[1:])
"""


@pytest.mark.slow
def test_nproc_needs_no_libuv_on_windows_and_saves_at_the_consoles_ctrl_c():
    write("windows.py", WITHOUT_LIBUV)
    settings = [
        "model.pause=0.02",
        "run.length=99999 steps",
        "reporters.r.use=./windows.py:nothing",
    ]
    flags = ["--nproc=2", "--out=a$$b", *(f"--set={setting}" for setting in settings)]
    launcher = start("run", hard_pipeline(), *flags, module="windows")
    try:
        wait_until(lambda: launcher.poll() is not None or steps_recorded("a$$b") > 0, 60)
        assert launcher.poll() is None, launcher.communicate()[0]
        for process in [launcher, *psutil.Process(launcher.pid).children()]:
            os.kill(process.pid, signal.SIGINT)
        output, _ = launcher.communicate(timeout=60)
    finally:
        launcher.terminate()
    assert (launcher.returncode, "Stopped and saved" in output) == (130, True), output
    assert Path("a$$b/checkpoints/last.pt").exists()
