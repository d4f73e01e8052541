"""Tells whether a hook has added layers, which a module that is built anew would lack."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric, MetricCollection


def layers_of(module: nn.Module) -> dict[str, Any]:
    """The class of each layer that is no metric, and the shape of each weight."""
    kinds: dict[str, Any] = {
        name: type(layer)
        for name, layer in module.named_modules()
        if not isinstance(layer, Metric | MetricCollection)
    }
    return kinds | {
        name: weight.shape
        for name, weight in module.state_dict(keep_vars=True).items()
        if isinstance(weight, Tensor) and not is_lazy(weight)
    }
