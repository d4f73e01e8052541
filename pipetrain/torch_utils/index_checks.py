"""Raises the CPU's errors for values out of range, before a CUDA kernel gets them.

On CUDA such a value sets off a device-side assert, which names no place and leaves the GPU unusable
for the rest of the process. Each check waits for the GPU, so training has them in its first step.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def checking_indices(
    device: torch.device, modules: Iterable[nn.Module] = ()
) -> AbstractContextManager[Any]:
    """`modules` are the modules that will run in the block."""
    layers = (layer for module in modules for layer in module.modules())
    # Under any mode, torch's attention leaves its fast path for inference, and gives other numbers.
    has_fast_path = any(
        isinstance(layer, nn.MultiheadAttention) and not layer.training for layer in layers
    )
    return IndexChecks() if device.type == "cuda" and not has_fast_path else nullcontext()


class IndexChecks(TorchFunctionMode):
    """Checks the arguments of the functions in `_CHECKS`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        problem, kwargs = None, kwargs or {}
        if check := _CHECKS.get(getattr(func, "__name__", "")):
            with suppress(Exception):  # Arguments of the wrong kind are for torch to refuse.
                problem = check(*args, **kwargs)
        if problem is not None:
            raise problem
        return func(*args, **kwargs)


def _outside(name: str, indices: Tensor, size: int, lowest: int = 0) -> Exception | None:
    if indices.dtype not in (torch.int64, torch.int32):
        return None
    wrong = indices[(indices < lowest) | (indices >= size)]
    if not len(wrong):
        return None
    return IndexError(f"{name} {int(wrong[0])} is out of bounds for size {size}")


def _classes(input: Tensor, target: Tensor, ignore_index: int = -100, **_: Any) -> Exception | None:
    return _outside("Target", target[target != ignore_index], input.shape[min(input.ndim - 1, 1)])


def _probabilities(input: Tensor, target: Tensor, **_: Any) -> Exception | None:
    for name, values in (("input", input), ("target", target)):
        if not ((values >= 0) & (values <= 1)).all():
            return RuntimeError(f"all elements of {name} should be between 0 and 1")
    return None


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Exception | None:
    return _outside("index", input, len(weight))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Exception | None:
    return _outside("Class", tensor, int(tensor.max()) + 1 if num_classes == -1 else num_classes)


def _along_axis(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Exception | None:
    return _outside("index", index, input.shape[dim])


def _subscript(input: Tensor, key: Any, *_: Any) -> Exception | None:
    for size, index in zip(input.shape, key if isinstance(key, tuple) else [key], strict=False):
        if isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32):
            if problem := _outside("index", index, size, lowest=-size):
                return problem
        elif type(index) not in (int, slice):
            break  # None, an ellipsis or a mask moves the axes that follow.
    return None


_CHECKS: dict[str, Callable[..., Exception | None]] = {
    **dict.fromkeys(("cross_entropy", "nll_loss"), _classes),
    "binary_cross_entropy": _probabilities,
    "embedding": _embedding,
    "one_hot": _one_hot,
    **dict.fromkeys(("gather", "index_select", "scatter", "scatter_"), _along_axis),
    **dict.fromkeys(("__getitem__", "__setitem__"), _subscript),
}
