from torch import Tensor
from torch.nn import functional

import pipetrain
from pipetrain.toolkit import NonNegative


def focal(*, gamma: NonNegative = 2.0) -> pipetrain.Loss:
    """Focal loss: cross-entropy that down-weights the samples that are already classified well."""

    def loss(output: Tensor, target: Tensor) -> Tensor:
        cross_entropy = functional.cross_entropy(output, target, reduction="none")
        # At exactly zero, a power below one has no finite gradient.
        error_probability = (1 - (-cross_entropy).exp()).clamp(min=1e-12)
        return (error_probability.pow(gamma) * cross_entropy).mean()

    return loss
