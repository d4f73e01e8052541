"""BatchNorm over the whole batch of all processes.

torch's own SyncBatchNorm runs on GPUs alone, counts padding, and takes the place of the layer, so
that what a subclass adds is lost. Here each layer runs its own `forward`, with its activation if it
has one, and only the call of `batch_norm` within that is replaced.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
        total: Tensor = _Sum.apply(gradient)  # A gradient penalty differentiates this too.
        return total


class SyncedNorm:
    """Wraps one layer's `forward`, so its class and state dict stay as they are."""

    def __init__(self, layer: Any) -> None:
        self.counted = True
        """False while this rank computes on padding."""
        self._layer = layer

    def remove(self) -> None:
        del self._layer.forward

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        layer = self._layer
        with _OverAllRanks(self.counted) if layer.training else nullcontext():
            return type(layer).forward(layer, *inputs, **options)


class _OverAllRanks(TorchFunctionMode):
    """Within this block, `batch_norm` takes its statistics from the samples of every process."""

    def __init__(self, counted: bool) -> None:
        self._counted = counted

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(options or {})
        # torch passes on the first three arguments by position, and the others by name.
        if function is nn.functional.batch_norm and options["training"]:
            del options["training"]
            return self._batch_norm(*arguments, **options)
        return function(*arguments, **options)

    def _batch_norm(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        channels = inputs.shape[1]
        other_axes = [0, *range(2, inputs.ndim)]
        # Doubles, because the variance is a small difference of two large sums.
        wide = inputs.double()
        size = wide.new_full((channels,), inputs.numel() // channels)
        local = torch.stack([size, wide.sum(other_axes), wide.square().sum(other_axes)])
        sums = _Sum.apply(local * self._counted)
        # Padding joins the backward exchange, but must send no gradient to other ranks' samples.
        count, total, squares = sums if self._counted else sums.detach() + 0 * sums
        mean = total / count
        variance = squares / count - mean.square()
        if running_mean is not None and running_var is not None:
            # One value has no variance, so as in one process the running statistics stand in.
            mean, variance = (
                mean.where(count > 1, running_mean),
                variance.where(count > 1, running_var),
            )
            with torch.no_grad():
                unbiased = variance * count / (count - 1).clamp(min=1)
                running_mean.lerp_(mean.to(running_mean), momentum)
                running_var.lerp_(unbiased.to(running_var), momentum)
        shape = [1, channels] + [1] * (inputs.ndim - 2)
        scale, dtype = (variance + eps).rsqrt(), torch.promote_types(inputs.dtype, torch.float32)
        outputs: Tensor = (inputs - mean.to(dtype).view(shape)) * scale.to(dtype).view(shape)
        if weight is not None:
            outputs = outputs * weight.view(shape)
        if bias is not None:
            outputs = outputs + bias.view(shape)
        return outputs.to(inputs.dtype)


def sync_batch_norms(model: nn.Module) -> list[SyncedNorm]:
    norms = []
    for layer in model.modules():
        if isinstance(layer, _NORMS):
            norms.append(SyncedNorm(layer))
            layer.forward = norms[-1]  # type: ignore[method-assign]
    return norms
