"""Choosing a device, moving a run to another, and compiling for one."""

import pynvml
import pytest
import torch
import torchmetrics
from device_kit import Regularised, before_a_frozen_rnn
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import assert_same_run, points, small, tensors_of

import pipetrain
from pipetrain.build.progress import FlushClock
from pipetrain.testing import check_resume, simulated_gpu
from pipetrain.torch_utils import cuda


def device_of(**run):
    pipeline = small(run={"length": "1 step", **run}, data={"train": points(8)})
    return pipetrain.train(pipeline).attributes["device"]


def test_the_environment_says_what_auto_means(monkeypatch):
    with simulated_gpu(), monkeypatch.context() as patch:
        assert device_of() == "cuda:0"
        patch.setenv("PIPETRAIN_DEVICE", "cpu")
        assert (device_of(), device_of(device="cuda")) == ("cpu", "cuda:0")
        patch.setenv("PIPETRAIN_DEVICE", "gpu")
        with pytest.raises(
            pipetrain.InputError, match='PIPETRAIN_DEVICE: this machine has no "gpu'
        ):
            device_of()


def test_the_suite_stays_on_the_cpu_whatever_the_machine_has(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert device_of() == "cpu"


def test_a_gpu_with_too_old_a_driver_is_not_used(monkeypatch, caplog):
    monkeypatch.delenv("PIPETRAIN_DEVICE")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert device_of() == "cpu"
    assert "The CPU is used" in caplog.text
    with pytest.raises(pipetrain.InputError, match=r"run\.device: .* its driver is too old"):
        device_of(device="cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a CUDA that cannot start")
def test_a_gpu_that_only_nvml_sees_is_not_used_after_lightning_is_imported(monkeypatch):
    monkeypatch.delenv("PIPETRAIN_DEVICE")
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert device_of() == "cpu"


def test_a_cpu_build_of_torch_beside_a_gpu_is_explained(monkeypatch, caplog):
    monkeypatch.delenv("PIPETRAIN_DEVICE")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (device_of(), "The CPU is used" in caplog.text) == ("cpu", False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (device_of(), "built without CUDA" in caplog.text) == ("cpu", True)
    with pytest.raises(pipetrain.InputError, match=r"run\.device: .* built without CUDA"):
        device_of(device="cuda")


def test_running_out_of_memory_names_the_keys_that_save_some():
    def loss(output, target):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)micro_batch_size.*keep_on_gpu") as error:
        pipetrain.train(small(loss=loss))
    assert str(error.value.__notes__).count("keep_on_gpu") == 1


def test_a_gpu_too_old_for_this_torch_is_not_used(monkeypatch, caplog):
    def add_(tensor, *args, real=torch.Tensor.add_, **options):
        if tensor.is_cuda:
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return real(tensor, *args, **options)

    monkeypatch.setattr(torch.Tensor, "add_", add_)
    with simulated_gpu():
        assert device_of() == "cpu"
    assert "no kernels for its model" in caplog.text


class Margin:
    """A loss with state that its factory puts on the device."""

    def __init__(self, run: pipetrain.RunView):
        self.seen = torch.zeros(3, device=run.device)

    def __call__(self, output, target):
        self.seen = self.seen + 0.01 * output.detach().mean(0)
        return nn.functional.cross_entropy(output - self.seen, target)

    def state_dict(self):
        return {"seen": [self.seen]}

    def load_state_dict(self, state):
        (self.seen,) = state["seen"]


@pytest.mark.slow
def test_a_run_moves_from_device_to_device_inside_an_epoch():
    metrics = {name: {"use": name} for name in ("f1", "auroc", "confusion_matrix")} | {
        "summed": {"use": lambda: torchmetrics.F1Score("multiclass", num_classes=3)},
        "listed": {
            "use": lambda: torchmetrics.MetricCollection(
                torchmetrics.AUROC("multiclass", num_classes=3)
            )
        },
    }
    pipeline = small(metrics=metrics, loss={"use": Margin}, optimizer={"use": "adam"})
    pipetrain.train(pipeline, out="moved", until="2 steps")
    for kind, until in (("cuda", "4 steps"), ("mps", "6 steps")):
        with simulated_gpu(kind, allow_syncs=True):  # torchmetrics checks its inputs' values.
            pipetrain.train(pipeline, out="moved", resume=True, until=until)
    moved = pipetrain.train(pipeline, out="moved", resume=True)
    assert_same_run(moved, pipetrain.train(pipeline), 1e-6)


@pytest.mark.slow
def test_mps_avoids_channels_last_and_the_cpu_resumes_its_run():
    def model():
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    class Photos(TensorDataset):
        def __getitem__(self, index):
            raise AssertionError

        def get_batch(self, rows):
            return self.tensors[0][rows].permute(0, 3, 1, 2), self.tensors[1][rows]

    pixels = torch.rand(48, 4, 4, 3, generator=torch.Generator().manual_seed(0))
    pipeline = small(
        data={"train": Photos(pixels, torch.arange(48) % 3)},
        model={"use": model},
        optimizer={"use": "sgd", "lr": 0.1, "momentum": 0.9, "fused": True},
    )
    with simulated_gpu("mps"):
        pipetrain.train(pipeline, out="moved", until="3 steps")
    moved = pipetrain.train(pipeline, out="moved", resume=True)
    assert_same_run(moved, pipetrain.train(pipeline), 1e-4)


def test_a_layer_before_a_frozen_rnn_trains_on_cuda():
    pipeline = small(model={"use": before_a_frozen_rnn})
    with simulated_gpu():
        run = pipetrain.train(pipeline)
    assert torch.backends.cudnn.enabled
    assert_same_run(run, pipetrain.train(pipeline), 1e-6)


def test_state_that_was_float64_on_the_cpu_resumes_on_mps():
    def precise(run: pipetrain.RunView):
        loss = Margin(run)
        loss.seen = loss.seen if loss.seen.is_mps else loss.seen.double()
        return loss

    pipeline = small(loss={"use": precise})
    pipetrain.train(pipeline, out="moved", until="2 steps")
    with simulated_gpu("mps"):
        moved = pipetrain.train(pipeline, out="moved", resume=True)
    assert_same_run(moved, pipetrain.train(pipeline), 1e-5)


def test_a_lazy_layer_that_was_never_called_stays_lazy_on_a_resume():
    def model():
        used = nn.Linear(4, 3)
        used.spare = nn.LazyLinear(3)
        return used

    with simulated_gpu():
        for until in ("2 steps", "3 steps"):
            run = pipetrain.train(small(model={"use": model}), out="run", resume=True, until=until)
    assert list(tensors_of(run)["main"]) == ["weight", "bias"]


def test_mps_refuses_float64_weights_with_the_fix():
    with simulated_gpu("mps"), pytest.raises(pipetrain.InputError, match=r"weight is float64.*cpu"):
        pipetrain.train(small(model=nn.Linear(4, 3).double()))


def test_load_model_leaves_the_callers_gpu_alone(monkeypatch):
    with simulated_gpu(), monkeypatch.context() as patch:
        run = pipetrain.train(small())
        torch.rand(1, device="cuda")
        before = torch.cuda.get_rng_state()
        patch.setattr(torch.cuda, "set_device", pytest.fail)
        model = pipetrain.load_model(run.folder, overrides={"run.device": "cuda"})
        assert torch.equal(torch.cuda.get_rng_state(), before)
        assert model(torch.ones(1, 4)).is_cpu


def compiling_with(monkeypatch, backend):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=backend))


@pytest.mark.slow
def test_a_lazy_module_compiles(monkeypatch):
    pipeline, compiled = small(model={"use": lambda: nn.LazyLinear(3)}), {"run.compile": True}
    with simulated_gpu():
        assert pipetrain.train(pipeline, overrides=compiled).status == "finished"
    compiling_with(monkeypatch, "eager")
    assert_same_run(pipetrain.train(pipeline, overrides=compiled), pipetrain.train(pipeline))


def test_a_model_of_torchs_own_layers_is_compiled_as_one_graph(monkeypatch):
    graphs = []
    compiling_with(monkeypatch, lambda graph, _: graphs.append(graph) or graph.forward)
    model = {"use": lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))}
    pipeline = small(model=model, data={"train": points(48)})
    compiled = pipetrain.train(pipeline, overrides={"run.compile": True})
    assert [graph.code.count("linear(") for graph in graphs] == [2]
    assert_same_run(compiled, pipetrain.train(pipeline))


def test_the_plugin_kit_compares_bits_on_the_cpu_whatever_the_machine_has():
    def model(run: pipetrain.RunView):
        devices.add(run.device.type)
        return nn.Linear(4, 3)

    devices = set()
    with simulated_gpu():
        check_resume(small(model={"use": model}))
    assert devices == {"cpu"}


@pytest.mark.slow
def test_a_cuda_graph_overwrites_nothing_that_waits_for_a_flush(monkeypatch):
    def as_a_cuda_graph(graph, example):
        """What one replay gave is no longer valid after the next has begun."""

        def replay(*inputs):
            while given:
                given.pop().data.fill_(torch.nan)
            outputs = graph(*inputs)
            given.extend(output for output in outputs if isinstance(output, torch.Tensor))
            replays.append(graph)
            return outputs

        given = []
        return replay

    replays = []
    pipeline = small(model={"use": Regularised}, data={"train": points(48)})
    eager = pipetrain.train(pipeline)
    compiling_with(monkeypatch, as_a_cuda_graph)
    monkeypatch.setattr(cuda, "suits_graphs", lambda *_: True)
    monkeypatch.setattr(FlushClock, "_write_seconds", 1000)
    assert_same_run(pipetrain.train(pipeline, overrides={"run.compile": True}), eager)
    assert len(replays) >= 6
