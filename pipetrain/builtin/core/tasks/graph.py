"""Reads autograd's graph of one batch, which tells what any model ends in and any loss does.

The graph is only looked at. A compiled model or a custom function hides its part of it, and every
answer here then says "unknown".
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

_RESHAPES = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias"}
_COPIES = {"Clone", "ToCopy", "Select", "Slice", "Clamp"}
_SWAPS = {"Transpose", "Permute", "T"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Tanh"}
_OF_AN_ERROR = {"Sub", "Pow", "Abs", "Mul", "Div", "Sqrt", "Mean", "Sum", "Expand"}
LINEAR_LAYERS = {"Addmm", "Mm", "Linear", "Embedding"}
_MOST_NODES = 10_000


def operation(node: Any) -> str:
    """The name of the operation that a node differentiates: "Sigmoid", "NllLoss"."""
    return re.sub(r"(2D)?Backward\d*$", "", node.name())


def ending(output: Tensor) -> str | None:
    """The last operation that changed the output's values, and not only their places."""
    node = output.grad_fn
    while node is not None and operation(node) in _RESHAPES | _COPIES | _SWAPS:
        node = _first_input(node)
    return None if node is None else operation(node)


def ends_along_last_axis(output: Tensor) -> bool:
    """Whether the last dimension is that of a linear layer's outputs, or of a softmax."""
    node, width = output.grad_fn, output.shape[-1]
    while node is not None:
        name = operation(node)
        if name in ("Softmax", "LogSoftmax"):
            return saved(node, "dim") in (-1, output.ndim - 1)
        if name in _RESHAPES and (saved(node, "self_sym_sizes") or [width])[-1] != width:
            return False
        if name not in _RESHAPES | _COPIES | _ARITHMETIC:
            return name in LINEAR_LAYERS
        node = _first_input(node)
    return False


def between(output: Tensor, losses: Iterable[Any]) -> dict[str, Any]:
    """The nodes that lead from the output to the losses, by the name of their operation."""
    queue = deque(getattr(loss, "grad_fn", None) for loss in losses)
    users: dict[Any, list[Any]] = defaultdict(list)
    while queue and len(users) < _MOST_NODES:
        node = queue.popleft()
        if node is not None and node is not output.grad_fn:
            for source, _ in node.next_functions:
                if source not in users:
                    queue.append(source)
                users[source].append(node)
    found: dict[str, Any] = {}
    queue = deque([] if output.grad_fn is None else [output.grad_fn])
    while queue:
        for node in users.pop(queue.popleft(), ()):
            found[operation(node)] = node
            queue.append(node)
    return found


def is_an_error(path: Mapping[str, Any]) -> bool:
    """Whether these operations only take a difference, and then a mean of its size."""
    others = path.keys() - _RESHAPES - _SWAPS - (_COPIES - {"Clamp"})
    return "Sub" in others and others <= _OF_AN_ERROR


def spreads_over(path: Mapping[str, Any], count: int) -> bool:
    """Whether the output meets a constant, such as the target, in a result of `count` values."""
    for node in filter(None, map(path.get, ("Sub", "Expand"))):
        shapes = [each.shape for each in getattr(node, "_input_metadata", ())]
        sources = [source for source, _ in node.next_functions if source is not None]
        if shapes and math.prod(shapes[0]) == count and len(sources) == 1:
            return True
    return False


def saved(node: Any, argument: str) -> Any:
    """An argument of the operation, which autograd keeps for the backward pass; None if not."""
    value = getattr(node, f"_saved_{argument}", None)
    # Some versions of torch give a negative integer as an unsigned one.
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _first_input(node: Any) -> Any:
    return next((source for source, _ in node.next_functions if source is not None), None)
