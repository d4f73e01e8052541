"""Keeps a user's metric from comparing every output with every target, as torch would let it."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor


def broadcasts(metric: Any, output: Tensor, target: Tensor) -> bool:
    """Whether it would, given an output of shape (samples, 1) and a target of (samples,).

    Its value then ignores the targets' order, though it does not with the shapes made equal. Only
    a function is tried out like this, since an object may count its calls.
    """
    if not (inspect.isfunction(metric) or isinstance(metric, partial)):
        return False

    def ignores_order(given: Tensor) -> bool:
        first, second = (float(metric(given, each)) for each in (target, target.roll(1, 0)))
        return abs(first - second) <= 64 * torch.finfo(given.dtype).eps * abs(first)

    try:
        return ignores_order(output) and not ignores_order(output.reshape(target.shape))
    except Exception:
        return False  # It is written for the shapes that it has been getting.
