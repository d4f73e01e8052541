"""What only a real CUDA device can show. Everything here is skipped without one."""

import pytest
import torch
from device_kit import Recurrent, Regularised
from torch import nn
from training_kit import (
    assert_same_run,
    checkpoint,
    hard_pipeline,
    points,
    small,
    stop_at,
    train_until_stopped,
)

import pipetrain

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setenv("PIPETRAIN_DEVICE", "cuda")


@pytest.mark.parametrize(("wrap", "workers"), [(lambda data: data, 0), (list, 0), (list, 2)])
def test_the_gpu_gives_the_cpus_losses_on_every_data_path(wrap, workers):
    pipeline = small(data={"train": wrap(points(50))}, loader={"workers": workers})
    gpu, cpu = (
        pipetrain.train(pipeline, overrides={"run.device": each}) for each in ("auto", "cpu")
    )
    assert gpu.attributes["device"] == "cuda:0"
    assert_same_run(gpu, cpu, tolerance=1e-4)
    assert all(each.is_cpu for each in checkpoint(gpu)["models"]["main"].values())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_is_exact(precision):
    overrides = {"run.precision": precision, "run.deterministic": True}
    train_until_stopped(hard_pipeline(), "run", overrides | stop_at(8))
    resumed = pipetrain.train("hard.toml", out="run", overrides=overrides, resume=True)
    assert_same_run(resumed, pipetrain.train("hard.toml", overrides=overrides))


def test_so_it_is_with_cudnns_dropout():
    pipeline = small(model={"use": Recurrent}, run={"deterministic": True})
    pipetrain.train(pipeline, out="run", until="3 steps")
    assert_same_run(pipetrain.train(pipeline, out="run", resume=True), pipetrain.train(pipeline))


def test_a_step_never_waits_for_the_device():
    class Strict:
        def __init__(self, run: pipetrain.RunView):
            self.run = run

        def before_step(self):
            torch.cuda.set_sync_debug_mode("error" if self.run.step else "default")

        def after_step(self):
            torch.cuda.set_sync_debug_mode("default")

    pipeline = small(run={"clip_norm": 1.0}, optimizer={"use": "adam"}, schedule={"use": Strict})
    try:
        assert len(pipetrain.train(pipeline).train) == 7
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_batch_times_are_the_devices():
    class Busy(nn.Linear):
        def forward(self, inputs):
            torch.cuda._sleep(10**8)
            return super().forward(inputs)

    assert pipetrain.train(small(model=Busy(4, 3))).train["t_batch"].min() > 0.02


def test_cuda_graphs_give_the_eager_records():
    pipeline = small(run={"length": "3 epochs"}, model={"use": Regularised})
    compiled = pipetrain.train(pipeline, overrides={"run.compile": True})
    assert_same_run(compiled, pipetrain.train(pipeline), tolerance=1e-4)
