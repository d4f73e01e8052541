"""The Dice loss, against segmentation_models.pytorch's."""

from types import SimpleNamespace

import pytest
import torch

from pipetrain import DataInfo
from pipetrain.builtin.core.losses import dice

theirs = pytest.importorskip("segmentation_models_pytorch").losses.DiceLoss


@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.parametrize(("mode", "width"), [("multiclass", 5), ("binary", 1), ("multilabel", 3)])
def test_each_sample_has_the_loss_and_gradient_of_the_library(mode, width, ignored):
    random = torch.Generator().manual_seed(0)
    output = torch.randn(4, width, 6, 7, generator=random, requires_grad=True)
    shape = output.shape if mode == "multilabel" else (4, 6, 7)
    target = torch.randint(5 if mode == "multiclass" else 2, shape, generator=random)
    target[..., :2, :3] = ignored
    run = SimpleNamespace(
        task=SimpleNamespace(ignore_index=ignored), data=DataInfo(input_shape=(3, 6, 7))
    )
    ours, other = dice(run, smooth=0), theirs(mode, smooth=0, ignore_index=ignored)
    wanted = torch.stack(
        [other(*pair) for pair in zip(output.split(1), target.split(1), strict=True)]
    )
    torch.testing.assert_close(ours.per_sample(output, target), wanted)
    gradients = [
        torch.autograd.grad(loss, output)[0] for loss in (ours(output, target), wanted.mean())
    ]
    torch.testing.assert_close(*gradients)


def test_only_the_classes_in_a_mask_count():
    run = SimpleNamespace(task=SimpleNamespace(ignore_index=None), data=DataInfo())
    target = torch.tensor([[[0, 0], [1, 1]], [[-100, -100], [-100, -100]]])
    # Every pixel is an even bet among four classes: 2 * 0.5 / (1 + 2) for both that are there.
    losses = dice(run, smooth=0).per_sample(torch.zeros(2, 4, 2, 2), target)
    assert losses.tolist() == pytest.approx([1 - 1 / 3, 0])
