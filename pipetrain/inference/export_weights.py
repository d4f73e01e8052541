"""Folds the target's scale into a model's last layer, for a file that holds only weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.build.units_hook import ToTargetUnits
from pipetrain.toolkit import caller
from pipetrain.torch_utils import rng

# In standard deviations of the target.
_TOLERANCE = 1e-3
# Moving the layer's output this far shows any ReLU or clamp that follows it.
_SHIFTS = (0.0, 50.0, -50.0)
_LAYERS_TRIED = 8


def changes_values(convert: Any, like: Tensor) -> bool:
    probes = (torch.full_like(like, value) for value in (0.25, 2.0))
    return any(not torch.equal(convert(probe).to(probe.dtype), probe) for probe in probes)


def fold_scale(module: nn.Module, hook: ToTargetUnits, example: Any) -> bool:
    """Changes a layer's weight and bias so that the module answers as it would with the hook.

    Gives False, and changes nothing, if that cannot be done exactly.
    """
    output = main_output(module, hook, example)
    mean = hook.convert(torch.zeros_like(output))[0].double()
    scale = hook.convert(torch.ones_like(output))[0].double() - mean
    if scale.unique().numel() == mean.unique().numel() == 1:
        scale, mean = scale.flatten()[0], mean.flatten()[0]
    layers = _layers_called(module, hook, example)[::-1][:_LAYERS_TRIED]
    return any(_fold_into(layer, scale, mean, module, hook, example) for layer in layers)


@contextmanager
def restoring_buffers(module: nn.Module) -> Iterator[None]:
    """Undoes a call's effect on a model that carries state from call to call in its buffers."""
    before = {name: value.clone() for name, value in module.named_buffers() if not is_lazy(value)}
    yield
    for name, buffer in module.named_buffers():
        buffer.data = before.get(name, buffer)


def main_output(module: nn.Module, hook: ToTargetUnits, example: Any) -> Any:
    with restoring_buffers(module), rng.fork_rng(seed=0):
        return hook.task.main_output(caller(module)(example))


def _layers_called(module: nn.Module, hook: ToTargetUnits, example: Any) -> list[nn.Module]:
    """The layers with a weight and a bias, in the order in which their calls end."""
    called: list[nn.Module] = []
    handles = [
        layer.register_forward_hook(lambda layer, *_: called.append(layer))
        for layer in module.modules()
        if {"weight", "bias"} <= dict(layer.named_parameters(recurse=False)).keys()
    ]
    main_output(module, hook, example)
    for handle in handles:
        handle.remove()
    return called


def _fold_into(
    layer: Any, scale: Tensor, mean: Tensor, module: nn.Module, hook: ToTargetUnits, example: Any
) -> bool:
    weight, bias = layer.weight.data, layer.bias.data
    row_scale, row_mean = scale.flatten(), mean.flatten()
    if scale.numel() > 1 and not scale.numel() == len(weight) == bias.numel():
        return False
    new_weight = (weight * row_scale.reshape(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)
    for shift in reversed(_SHIFTS):  # 0 comes last, and leaves the final weights in place.
        layer.weight.data, layer.bias.data = weight, bias + shift
        expected = hook.convert(main_output(module, hook, example))
        layer.weight.data = new_weight
        layer.bias.data = ((bias + shift) * row_scale + row_mean).to(bias.dtype)
        gap = (main_output(module, hook, example).double() - expected).abs()
        # The second term allows for the rounding of the answer itself.
        allowed = _TOLERANCE * scale.abs() + 4 * torch.finfo(torch.float32).eps * expected.abs()
        if not (gap <= torch.minimum(allowed, 10 * _TOLERANCE * scale.abs())).all():
            layer.weight.data, layer.bias.data = weight, bias
            return False
    return True
