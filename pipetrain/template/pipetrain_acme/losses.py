from torch import Tensor
from torch.nn import functional

import pipetrain
from pipetrain.toolkit import NonNegative


def focal(*, gamma: NonNegative = 2.0) -> pipetrain.Loss:
    """Cross-entropy that counts a sample for less the surer the model is of its class."""

    def loss(output: Tensor, target: Tensor) -> Tensor:
        surprise = functional.cross_entropy(output, target, reduction="none")
        # At exactly zero, a power below one has no finite gradient.
        doubt = (1 - (-surprise).exp()).clamp(min=1e-12)
        return (doubt.pow(gamma) * surprise).mean()

    return loss
