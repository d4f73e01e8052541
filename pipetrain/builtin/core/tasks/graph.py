"""Reads from autograd's graph what a model ends in, and what a loss first does with its output.

A compiled model or a custom function hides its part of the graph, and so tells nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

_KEEP_VALUES = {
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Expand"),
    *("Clone", "ToCopy", "Select", "Slice", "Clamp", "Transpose", "Permute", "T"),
}
PICK_VALUES = {"Index", "MaskedSelect"}
LINEAR_LAYERS = {"Addmm", "Mm", "Linear", "Embedding", "Convolution"}
NONNEGATIVE = {"Sigmoid", "Relu", "Softplus", "Exp"}


def operation(node: Any) -> str:
    """The name of the operation that a node differentiates: "Sigmoid", "NllLoss"."""
    return re.sub(r"(2D)?Backward\d*$", "", node.name())


def ending(output: Tensor) -> str | None:
    """The last operation that changed the output's values, and not only their places."""
    node = output.grad_fn
    while node is not None and operation(node) in _KEEP_VALUES:
        node = node.next_functions[0][0]
    return None if node is None else operation(node)


def after(output: Tensor, losses: Iterable[Any], first_only: bool = False) -> dict[str, Any]:
    """The nodes from the output to the losses, by operation; or only those that get its values."""
    stack = [getattr(loss, "grad_fn", None) for loss in losses]
    users: dict[Any, list[Any]] = defaultdict(list)
    while stack:
        if (node := stack.pop()) is not None and node is not output.grad_fn:
            for source, _ in node.next_functions:
                stack += [] if source in users else [source]
                users[source].append(node)
    found: dict[str, Any] = {}
    stack = [] if output.grad_fn is None else [output.grad_fn]
    while stack:
        for node in users.pop(stack.pop(), ()):
            found[name := operation(node)] = node
            stack += [node] if not first_only or name in _KEEP_VALUES | PICK_VALUES else []
    return found


def saved(node: Any, argument: str) -> Any:
    """An argument of the operation, which autograd keeps for the backward pass; None if not."""
    value = getattr(node, f"_saved_{argument}", None)
    # Some versions of torch give a negative integer as an unsigned one.
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value
