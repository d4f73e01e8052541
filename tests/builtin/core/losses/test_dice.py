"""The Dice loss, against segmentation_models.pytorch's."""

from types import SimpleNamespace

import pytest
import torch

from pipetrain import DataInfo
from pipetrain.builtin.core.losses import dice

DiceLoss = pytest.importorskip("segmentation_models_pytorch").losses.DiceLoss


@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.parametrize(("mode", "width"), [("multiclass", 5), ("binary", 1), ("multilabel", 3)])
def test_each_sample_has_the_loss_and_gradient_of_the_library(mode, width, ignored):
    generator = torch.Generator().manual_seed(0)
    output = torch.randn(4, width, 6, 7, generator=generator, requires_grad=True)
    shape = output.shape if mode == "multilabel" else (4, 6, 7)
    target = torch.randint(5 if mode == "multiclass" else 2, shape, generator=generator)
    target[..., :2, :3] = ignored
    run = SimpleNamespace(
        task=SimpleNamespace(ignore_index=ignored), data=DataInfo(input_shape=(3, 6, 7))
    )
    ours, theirs = dice(run, smooth=0), DiceLoss(mode, smooth=0, ignore_index=ignored)
    expected = torch.stack(
        [theirs(*pair) for pair in zip(output.split(1), target.split(1), strict=True)]
    )
    torch.testing.assert_close(ours.per_sample(output, target), expected)
    gradients = [
        torch.autograd.grad(loss, output)[0] for loss in (ours(output, target), expected.mean())
    ]
    torch.testing.assert_close(*gradients)


def test_only_the_classes_in_a_mask_count():
    run = SimpleNamespace(task=SimpleNamespace(ignore_index=None), data=DataInfo())
    target = torch.tensor([[[0, 0], [1, 1]], [[-100, -100], [-100, -100]]])
    # Each class has the probability 1/4, so both present classes score 2 * 0.5 / (1 + 2).
    losses = dice(run, smooth=0).per_sample(torch.zeros(2, 4, 2, 2), target)
    assert losses.tolist() == pytest.approx([1 - 1 / 3, 0])
