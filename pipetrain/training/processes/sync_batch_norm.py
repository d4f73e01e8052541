"""BatchNorm over the whole batch of all processes. torch's own runs on GPUs alone."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _Sum(torch.autograd.Function):
    """A sum over processes. Each feeds the others' losses, so gradients are summed as well."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        total: Tensor = _Sum.apply(gradient)  # Which a gradient penalty differentiates again.
        return total


class SyncedNorm:
    """Takes the place of one layer's `forward`, so its class and state dict stay as they are."""

    def __init__(self, layer: Any) -> None:
        self.counts = True
        """False while this process only stands in."""
        self._layer = layer

    def remove(self) -> None:
        del self._layer.forward

    def __call__(self, inputs: Tensor) -> Tensor:
        layer = self._layer
        if not layer.training:
            return type(layer).forward(layer, inputs)  # type: ignore[no-any-return]
        channels = inputs.shape[1]
        others = [0, *range(2, inputs.ndim)]
        # Doubles, because the variance is a small difference of two large sums.
        wide = inputs.double()
        size = wide.new_full((channels,), inputs.numel() // channels)
        own = torch.stack([size, wide.sum(others), wide.square().sum(others)])
        sums = _Sum.apply(own * self.counts)
        # A stand-in joins the backward exchange, but must send no gradient to the others' samples.
        count, total, squares = sums if self.counts else sums.detach() + 0 * sums
        mean = total / count
        variance = squares / count - mean.square()
        if layer.track_running_stats:
            with torch.no_grad():
                layer.num_batches_tracked += 1
                momentum = layer.momentum or 1 / int(layer.num_batches_tracked)
                unbiased = variance * count / (count - 1).clamp(min=1)
                layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
                layer.running_var.lerp_(unbiased.to(layer.running_var), momentum)
        shape = [1, channels] + [1] * (inputs.ndim - 2)
        scale = (variance + layer.eps).rsqrt()
        outputs: Tensor = (inputs - mean.float().view(shape)) * scale.float().view(shape)
        if layer.affine:
            outputs = outputs * layer.weight.view(shape) + layer.bias.view(shape)
        return outputs.to(inputs.dtype)


def synchronise(model: nn.Module) -> list[SyncedNorm]:
    norms = []
    for layer in model.modules():
        if isinstance(layer, _NORMS):
            norms.append(SyncedNorm(layer))
            layer.forward = norms[-1]  # type: ignore[assignment]
    return norms
