"""Lets BatchNorm train on a sample that is left over from an epoch, a batch or a process's share.

One value has no variance, so torch refuses it. Such a layer uses its running statistics instead.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.api.errors import InputError
from pipetrain.distributed.strategy import Backward, Forward, ForwardResult, MicroBatch, Strategy
from pipetrain.pipeline.plan import Plan

_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)


class SingleSampleBatchNorm:
    """Patches the run's BatchNorm layers for one pass. It is false if there are none."""

    def __init__(self, modules: Collection[nn.Module], plan: Plan, strategy: Strategy) -> None:
        layers = [
            layer for module in modules for layer in module.modules() if isinstance(layer, _NORMS)
        ]
        self._forwards = {layer: partial(_forward, layer) for layer in layers}
        self._strategy, self._refusal = strategy, _refusal(plan, strategy.world_size)

    def __bool__(self) -> bool:
        return bool(self._forwards)

    def forward_backward(
        self,
        micro_batch: MicroBatch,
        forward: Forward,
        backward: Backward | None,
        trained: list[Tensor],
    ) -> ForwardResult:
        """Wraps `Strategy.forward_backward`. A run with one sample in every pass is refused."""
        if micro_batch.batch.size > 1:
            return self._strategy.forward_backward(micro_batch, forward, backward, trained)
        # A layer whose `forward` is already patched, as under sync_batch_norm, is left alone.
        layers = (
            []
            if self._refusal
            else [layer for layer in self._forwards if "forward" not in vars(layer)]
        )
        for layer in layers:
            layer.forward = self._forwards[layer]  # type: ignore[method-assign]
        try:
            return self._strategy.forward_backward(micro_batch, forward, backward, trained)
        except ValueError as error:
            if self._refusal and "more than 1 value per channel" in str(error):
                raise InputError(self._refusal) from None
            raise
        finally:
            for layer in layers:
                del layer.forward


def _forward(layer: Any, inputs: Tensor, *rest: Any, **options: Any) -> Any:
    forward = partial(type(layer).forward, layer)
    if inputs.numel() != inputs.shape[1]:
        return forward(inputs, *rest, **options)
    if layer.running_mean is None:
        # The layer has only batch statistics, and two copies of a value have the same mean as one.
        return forward(torch.cat([inputs, inputs]), *rest, **options)[:1]
    training, layer.training = layer.training, False
    try:
        return forward(inputs, *rest, **options)
    finally:
        layer.training = training


def _refusal(plan: Plan, world_size: int) -> str | None:
    loader = plan.loader
    if loader.micro_batch_size == 1:
        key, fix = "loader.micro_batch_size", "make it 2 or more"
    elif math.ceil(loader.batch_size / world_size) == 1:
        key, fix = "loader.batch_size", f"make it {2 * world_size} or more"
        fix += ", set run.sync_batch_norm = true" if loader.batch_size > 1 else ""
    else:
        return None
    return (
        f"{plan.locate(key)}: the model gets one sample at a time, on which its BatchNorm cannot "
        f"train; {fix}, or use LayerNorm or GroupNorm"
    )
