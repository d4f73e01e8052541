"""What only a real CUDA device can show. Everything here is skipped without one."""

import gc
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from built_ins_kit import BASE, CASES
from device_kit import NO_WAITS, WAITS, Recurrent, Regularised, before_a_frozen_rnn
from pipeline_kit import command, write
from sources_kit import write_data_files
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import (
    assert_same_run,
    checkpoint,
    hard_pipeline,
    points,
    small,
    start,
    stop_at,
    train_until_stopped,
    untimed,
)

import pipetrain
from pipetrain import testing
from pipetrain.checkpoints import frozen

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setenv("PIPETRAIN_DEVICE", "cuda")


@pytest.mark.parametrize(("wrap", "workers"), [(lambda data: data, 0), (list, 0), (list, 2)])
def test_the_gpu_gives_the_cpus_losses_on_every_data_path(wrap, workers):
    pipeline = small(data={"train": wrap(points(50))}, loader={"workers": workers})
    gpu, cpu = (
        pipetrain.train(pipeline, overrides={"run.device": device}) for device in ("auto", "cpu")
    )
    assert gpu.attributes["device"] == "cuda:0"
    assert_same_run(gpu, cpu, tolerance=1e-4)
    assert all(tensor.is_cpu for tensor in checkpoint(gpu)["models"]["main"].values())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_is_exact(precision):
    overrides = {"run.precision": precision, "run.deterministic": True}
    train_until_stopped(hard_pipeline(), "run", overrides | stop_at(8))
    resumed = pipetrain.train("hard.toml", out="run", overrides=overrides, resume=True)
    assert_same_run(resumed, pipetrain.train("hard.toml", overrides=overrides))


@pytest.mark.parametrize("name", CASES)
def test_the_built_ins_give_the_cpus_numbers_and_resume_exactly(name, tmp_path):
    write_data_files(tmp_path)
    pipeline, strict = BASE | CASES[name], {"run.deterministic": True, "run.tf32": False}
    gpu, cpu = (
        pipetrain.train(pipeline, overrides=strict | {"run.device": device})
        for device in ("cuda", "cpu")
    )
    for split in ("train", "valid"):
        found, wanted = (untimed(run.summary[split]) for run in (gpu, cpu))
        pd.testing.assert_frame_equal(found, wanted, rtol=1e-3, atol=1e-4)
    testing.check_resume(pipeline, overrides=strict | {"run.device": "cuda"})


def test_a_resume_is_exact_with_cudnns_dropout():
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


@pytest.mark.parametrize("way", [*WAITS, *NO_WAITS])
def test_the_simulated_gpu_waits_where_a_real_gpu_does(way):
    x = torch.rand(8, 3, device="cuda")
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            way(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert any("called a synchronizing" in str(warning.message) for warning in caught) == (
        way in WAITS
    )


def test_a_layer_before_a_frozen_rnn_trains():
    pipeline = small(model={"use": before_a_frozen_rnn}, run={"tf32": False})
    on_cpu = pipetrain.train(pipeline, overrides={"run.device": "cpu"})
    assert_same_run(pipetrain.train(pipeline), on_cpu, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_changed_value_of_a_frozen_weight_is_seen(dtype):
    model = nn.Linear(3000, 3000, bias=False).to("cuda", dtype).requires_grad_(False)
    model.saves_frozen_weights = False
    digests = frozen.digests_as_built(model)
    assert not frozen.without_frozen(model.state_dict(), digests)
    model.weight.data[-1, -1] += 1
    assert frozen.without_frozen(model.state_dict(), digests)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_train_on_the_same_batches_as_one():
    flags = ["--set=run.sync_batch_norm=true", "--nproc=2", "--out=two"]
    launcher = start("run", hard_pipeline(), *flags)
    output, _ = launcher.communicate(timeout=300)
    assert launcher.returncode == 0, output
    assert list(pipetrain.open_run("two").train["size"]) == list(
        pipetrain.train("hard.toml").train["size"]
    )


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


def test_cuda_graphs_of_a_sequential_give_the_eager_records():
    model = {"use": lambda: nn.Sequential(nn.Linear(4, 3), nn.ReLU())}
    pipeline = small(run={"length": "3 epochs"}, model=model)
    assert_same_run(
        pipetrain.train(pipeline, overrides={"run.compile": True}), pipetrain.train(pipeline), 1e-4
    )


def assert_the_gpu_still_works():
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_too_few_outputs_are_named_and_set_off_no_device_assert():
    with pytest.raises(IndexError, match="Target 2 is out of bounds") as raised:
        pipetrain.train(small(model=nn.Linear(4, 2)))
    assert "gives 2 outputs" in "".join(raised.value.__notes__)
    assert_the_gpu_still_works()


def test_an_unknown_token_is_refused_by_predict(capsys):
    tokens = torch.arange(40).view(20, 2) % 5
    write(
        "net.py",
        "from torch import nn\ndef net(): return nn.Sequential(\n"
        "nn.Embedding(5, 2), nn.Flatten(), nn.Linear(4, 2))",
    )
    data = {"train": TensorDataset(tokens, tokens[:, 0] % 2)}
    run = pipetrain.train(small(data=data, model={"use": "./net.py:net"}))
    np.save("new.npy", np.array([[1, 9]]))
    status, _, errors = command(capsys, "predict", run.folder, "new.npy")
    assert status == 2
    assert "holds numbers from 1 to 9" in errors
    assert_the_gpu_still_works()


def test_workers_survive_garbage_that_holds_cuda_tensors():
    class Collecting(list):
        def __getitem__(self, index):
            if torch.utils.data.get_worker_info():
                gc.collect()
            return super().__getitem__(index)

    def leave_garbage():
        cycle = [torch.ones(1, device="cuda"), torch.ones(1).pin_memory()]
        cycle[0].record_stream(torch.cuda.Stream())
        cycle[0].copy_(cycle[1], non_blocking=True)
        cycle.append(cycle)
        return nn.Linear(4, 3)

    data = {"train": Collecting(points(16))}
    gc.disable()
    try:
        run = pipetrain.train(small(data=data, model={"use": leave_garbage}, loader={"workers": 2}))
    finally:
        gc.enable()
    assert len(run.train) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_profile_has_the_kernels_times(workers, capfd):
    flags = "--profile", "--json", "--set=run.length=30 steps", f"--set=loader.workers={workers}"
    profile = json.loads(command(capfd, "run", hard_pipeline(), *flags)[1])["profile"]
    assert profile["notes"][-1].endswith("The operators' times are the GPU's.")
    assert 0 < sum(operator["seconds"] for operator in profile["operators"]) < profile["seconds"]
