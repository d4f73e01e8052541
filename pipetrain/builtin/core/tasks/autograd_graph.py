"""Reads from autograd's graph a model's last operation, and what a loss does with its output.

A compiled model or a custom function hides its part of the graph, and so tells nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

_VALUE_PRESERVING = {
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Expand"),
    *("Clone", "ToCopy", "Select", "Slice", "Clamp", "Transpose", "Permute", "T"),
}
INDEXING = {"Index", "MaskedSelect"}
LINEAR_LAYERS = {"Addmm", "Mm", "Linear", "Embedding", "Convolution"}
NONNEGATIVE = {"Sigmoid", "Relu", "Softplus", "Exp"}


def last_operation(output: Tensor) -> str | None:
    """The last operation that changed the output's values, and not only their layout."""
    node = output.grad_fn
    while node is not None and _operation(node) in _VALUE_PRESERVING:
        node = node.next_functions[0][0]
    return None if node is None else _operation(node)


def loss_nodes(output: Tensor, losses: Iterable[Any], direct: bool = False) -> dict[str, Any]:
    """The nodes between the output and the losses, by operation.

    With `direct`, only the nodes that get the output's values unchanged.
    """
    stack = [loss.grad_fn for loss in losses if isinstance(loss, Tensor)]
    consumers: dict[Any, list[Any]] = defaultdict(list)
    while stack:
        if (node := stack.pop()) is not None and node is not output.grad_fn:
            for source, _ in node.next_functions:
                stack += [] if source in consumers else [source]
                consumers[source].append(node)
    found: dict[str, Any] = {}
    stack = [] if output.grad_fn is None else [output.grad_fn]
    while stack:
        for node in consumers.pop(stack.pop(), ()):
            found[name := _operation(node)] = node
            stack += [node] if not direct or name in _VALUE_PRESERVING | INDEXING else []
    return found


def saved_argument(node: Any, name: str) -> Any:
    """An argument of the operation that autograd keeps for the backward pass, or else None."""
    value = getattr(node, f"_saved_{name}", None)
    # Some versions of torch give a negative integer as an unsigned one.
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _operation(node: Any) -> str:
    """The name of the operation that a node differentiates, such as "Sigmoid" or "NllLoss"."""
    return re.sub(r"(2D)?Backward\d*$", "", node.name())
