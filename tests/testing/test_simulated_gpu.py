"""The simulated GPU refuses what a real one would, and nothing else."""

import copy
import io

import numpy as np
import pytest
import torch
from device_kit import NO_WAITS, WAITS
from pipeline_kit import in_empty_folder  # noqa: F401
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from training_kit import assert_same_run, points, small

import pipetrain
from pipetrain.testing import check_device, simulated_gpu


class Doing(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 3)
        self.action = action

    def forward(self, inputs):
        output = super().forward(inputs)
        self.action(output)
        return output


def two_steps(action):
    pipeline = small(model=Doing(action), data={"train": points(16)}, drop=["savers.checkpoint"])
    return pipetrain.train(pipeline)


def test_tensors_report_their_device_only_inside_the_simulation():
    with simulated_gpu():
        host = torch.ones(2, 3)
        moved = host.to("cuda")
        stored = io.BytesIO()
        torch.save(host, stored)
        stored.seek(0)
        on_gpu = [
            *(moved, moved[0], moved.data, moved + 1, moved.double(), moved.new_zeros(0)),
            *(host.cuda(), host.to(0), host.to(moved), host.type_as(moved), moved.to_sparse()),
            *(torch.eye(2, device=moved.device), torch.tensor([1], device="cuda")),
            *(copy.deepcopy(moved), torch.load(stored, map_location="cuda")),
            *(nn.Linear(1, 1).to("cuda").weight, torch.zeros_like(host, device="cuda")),
        ]
        assert [str(tensor.device) for tensor in on_gpu] == ["cuda:0"] * len(on_gpu)
        on_cpu = [host, moved.cpu(), moved.to("cpu", torch.int8), moved.new_ones(1, device="cpu")]
        assert all(tensor.is_cpu and not tensor.is_cuda for tensor in on_cpu)
        assert moved.to("cuda") is moved
        moved.cpu().zero_()
        assert moved.tolist() == host.tolist()
    assert moved.is_cpu


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.ones(9)[x.argmax(1)],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: functional.cross_entropy(x, x.argmax(1), torch.ones(3)),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: torch.rand(3, generator=torch.Generator(x.device)),
        lambda x: x.to("cuda:1"),
        lambda x: x.numpy(),
        np.asarray,
    ],
)
def test_mixing_devices_is_an_error(action):
    action_on = lambda device: action(torch.ones(2, 3, device=device))  # noqa: E731
    with simulated_gpu(), pytest.raises((RuntimeError, TypeError), match=r"cuda:0|another device"):
        action_on("cuda")


def test_mixing_devices_in_a_backward_pass_is_an_error():
    with simulated_gpu():
        x = torch.ones(3, device="cuda", requires_grad=True)
        x.register_hook(lambda grad: grad * torch.ones(3))
        with pytest.raises(RuntimeError, match="same device"):
            x.sum().backward()


def test_each_way_of_waiting_fails_with_its_line():
    ways = [*WAITS, lambda x: torch.cuda.synchronize()]
    with pytest.raises(AssertionError, match="wait for the GPU") as failure, simulated_gpu():
        two_steps(lambda x: [way(x.detach()) for way in ways])
    lines = [f"{way.__code__.co_filename}:{way.__code__.co_firstlineno}:" for way in ways]
    assert [line for line in lines if line not in str(failure.value)] == []


def test_what_does_not_wait_passes():
    with simulated_gpu():
        run = two_steps(lambda x: [way(x.detach()) for way in NO_WAITS])
    assert run.attributes["device"] == "cuda:0"


class Counted(nn.CrossEntropyLoss):
    def __init__(self, count):
        super().__init__()
        self.denominator = count


@pytest.mark.parametrize("count", [len, lambda target: torch.tensor(len(target)), lambda _: 0])
def test_a_loss_may_count_its_targets_on_the_host(count):
    pipeline = small(loss=Counted(count), data={"train": points(16)})
    with simulated_gpu():
        run = pipetrain.train(pipeline)
    assert_same_run(run, pipetrain.train(pipeline, overrides={"run.device": "cpu"}), 1e-5)


def test_waits_may_be_allowed_and_counted():
    with simulated_gpu(allow_syncs=True) as syncs:
        two_steps(lambda x: x.sum().item())
    assert list(syncs.values()) == [1]


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return grad * torch.full(grad.shape, 2.0, device=grad.device)


class ManyLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.first = nn.Embedding(4, 4, sparse=True), nn.Linear(16, 4)
        self.attend = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
        self.recur, self.last = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        x = (
            self.words(x.argsort(1))
            + checkpoint(self.last.forward, x, use_reentrant=False)[:, :1, None]
        )
        packed = rnn.pack_padded_sequence(self.attend(x), [4] * len(x), batch_first=True)
        x, lengths = rnn.pad_packed_sequence(self.recur(packed)[0], batch_first=True)
        assert lengths.is_cpu
        return self.last(Twice.apply(self.first(x.flatten(1))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_simulation_gives_the_cpus_numbers(kind):
    pipeline = small(
        model={"use": ManyLayers}, optimizer={"use": "sgd", "momentum": 0.5, "fused": False}
    )
    with simulated_gpu(kind):
        run = pipetrain.train(pipeline)
    assert run.attributes["device"].startswith(kind)
    assert_same_run(run, pipetrain.train(pipeline, overrides={"run.device": "cpu"}), 1e-5)


def test_the_gpu_has_its_own_random_numbers_and_autocast():
    with simulated_gpu():
        torch.manual_seed(3)
        host, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
        x = torch.rand(2, 2, device="cuda")
        assert torch.equal(host, torch.get_rng_state())
        torch.cuda.set_rng_state(gpu_state)
        assert torch.equal(x, torch.rand(2, 2, device="cuda"))
        with torch.autocast("cuda", torch.bfloat16):
            assert ((x @ x).dtype, (x.cpu() @ x.cpu()).dtype) == (torch.bfloat16, torch.float32)


def test_kernels_that_cuda_lacks_are_refused():
    with simulated_gpu():
        images = torch.ones(1, 1, 2, 2, dtype=torch.uint8, device="cuda")
        functional.interpolate(images, 4)
        with pytest.raises(NotImplementedError, match="only on the CPU"):
            functional.interpolate(images, 4, mode="bilinear")
        output, _ = nn.LSTM(1, 1).cuda().eval()(torch.ones(2, 1, device="cuda"))
        with pytest.raises(RuntimeError, match="only in training mode"):
            output.sum().backward()


def test_mps_has_no_float64():
    with simulated_gpu("mps"):
        x = torch.ones(1, dtype=torch.float64).to("mps", torch.float32)
        assert x.cpu().double().item() == 1
        with pytest.raises(TypeError, match="MPS has no"):
            x.double()


class Centre:
    """Keeps its running mean wherever the first batch was."""

    mean = None

    def __call__(self, output, target):
        batch_mean = output.detach().mean(0)
        self.mean = batch_mean if self.mean is None else self.mean.lerp(batch_mean, 0.1)
        return functional.cross_entropy(output - self.mean, target)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": Doing(lambda x: x + torch.ones(3))}, "On cuda, from the start: Expected all"),
        ({"model": Doing(lambda x: x.sum().item())}, "wait for the GPU"),
        ({"loss": Centre()}, "On cuda, from a checkpoint made on cpu: Expected all"),
        ({"reporters": {"r": lambda split, rows: torch.ones(1, device="cuda").numpy()}}, "NumPy"),
    ],
)
def test_check_device_says_what_failed(tables, message):
    with pytest.raises(AssertionError, match=message):
        check_device(small(**tables))


def test_the_simulation_answers_what_scripts_and_libraries_ask_of_cuda():
    with simulated_gpu(memory=2**20):
        assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream | None)
        assert torch.cuda.get_device_properties(0).total_memory == 2**20
        torch.cuda.reset_peak_memory_stats()
        held = torch.zeros(1000, device="cuda")
        assert torch.cuda.max_memory_allocated() == held.nbytes
        torch.cuda.manual_seed(7)
        assert torch.cuda.initial_seed() == 7
