"""The losses of the original GAN. They take the discriminator's logits, and no target."""

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import Loss
from pipetrain.toolkit import BelowOne


def discriminator_loss(*, label_smoothing: BelowOne = 0.0) -> Loss:
    """Binary cross-entropy on real images plus that on generated ones.

    Args:
        label_smoothing: Lowers the label of the real images alone.
    """

    def loss(logits: tuple[Tensor, Tensor], target: None) -> Tensor:
        real, fake = logits
        return _bce(real, 1 - label_smoothing) + _bce(fake, 0)

    return loss


def generator_loss() -> Loss:
    """Low when generated images pass for real: the non-saturating loss."""
    return lambda fake, target: _bce(fake, 1)


def _bce(logits: Tensor, label: float) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))
