"""What would set off a device-side assert on CUDA is found first."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from training_kit import small

import pipetrain
from pipetrain.testing import simulated_gpu
from pipetrain.torch_utils.index_checks import IndexChecks, checking_indices

SCORES, ROWS = torch.rand(2, 3, generator=torch.Generator().manual_seed(0)), torch.arange(2)
CALLS = [
    lambda labels: functional.cross_entropy(SCORES, labels),
    lambda labels: nn.CrossEntropyLoss(ignore_index=3)(SCORES.T[None], labels[None]),
    lambda labels: functional.nll_loss(SCORES[0], labels[1], ignore_index=-1),
    lambda labels: functional.cross_entropy(SCORES, labels[:, None].expand(2, 3) / 2),
    lambda labels: functional.binary_cross_entropy(labels / 2, SCORES[:, 0]),
    lambda labels: functional.binary_cross_entropy(SCORES[:, 0], labels / 2),
    lambda labels: functional.embedding(labels, SCORES),
    lambda labels: functional.one_hot(labels, 3),
    lambda labels: functional.one_hot(labels),
    lambda labels: SCORES.gather(-1, labels[:, None]),
    lambda labels: torch.gather(SCORES, index=labels[:, None], dim=1),
    lambda labels: SCORES.index_select(0, labels),
    lambda labels: SCORES.clone().scatter_(1, labels[:, None], 1.0),
    lambda labels: SCORES[ROWS, labels],
    lambda labels: SCORES[:, labels],
    lambda labels: SCORES[labels > 0],
    lambda labels: SCORES.clone().__setitem__((0, labels), 1.0),
]


class Refusals(TorchFunctionMode):
    """Below the checks, it sees what they let through to torch."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except (IndexError, RuntimeError):
            self.count += 1
            raise


def is_refused(call, labels):
    try:
        call(labels)
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("call", CALLS)
def test_the_checks_refuse_just_what_the_cpus_kernels_do(call):
    for label in (-100, -4, -3, -1, 0, 1, 2, 3, 4):
        labels = torch.tensor([1, label])
        expected = is_refused(call, labels)
        with Refusals() as by_torch, IndexChecks():
            assert is_refused(call, labels) == expected, label
        assert by_torch.count == 0, label


def test_attention_in_evaluation_mode_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(4, 2, batch_first=True)
    assert isinstance(checking_indices(torch.device("cuda"), [layer]), IndexChecks)
    assert not isinstance(checking_indices(torch.device("cuda"), [layer.eval()]), IndexChecks)


def test_a_first_step_on_cuda_is_checked():
    with simulated_gpu(), pytest.raises(IndexError, match="Target 2 is out of bounds for size 2"):
        pipetrain.train(small(model=nn.Linear(4, 2)))


def test_a_later_device_assert_says_how_to_find_its_place():
    def loss(output, target):
        raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(RuntimeError) as raised:
        pipetrain.train(small(loss={"use": loss}))
    assert "run.device=cpu" in raised.value.__notes__[-1]
