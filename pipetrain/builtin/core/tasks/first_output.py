"""One tensor of the model's first output, and what its values and autograd's graph show."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipetrain import FirstStep
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks import autograd_graph as graph
from pipetrain.builtin.core.tasks.hints import BUILT_IN_LOSSES, TaskHints

Probe = Callable[[Tensor, Tensor], tuple[float, Tensor] | None]
"""Calls a loss on made-up outputs and targets. Gives its value and gradient, or None on failure."""

_FORM_PRODUCED = {
    **dict.fromkeys(("Sigmoid", "Softmax"), "probabilities"),
    **dict.fromkeys(("LogSigmoid", "LogSoftmax"), "log_probabilities"),
}
_FORM_EXPECTED = {
    **dict.fromkeys((*_FORM_PRODUCED, "BinaryCrossEntropyWithLogits", "SoftMarginLoss"), "logits"),
    "NllLoss": "log_probabilities",
    "BinaryCrossEntropy": "probabilities",
}
_LOSS_KINDS = {
    **dict.fromkeys(("NllLoss", "LogSoftmax"), "classes"),
    **dict.fromkeys(("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"), "binary"),
    **dict.fromkeys(("MseLoss", "HuberLoss", "SmoothL1Loss"), "error"),
    **dict.fromkeys(("Sigmoid", "LogSigmoid", "SoftMarginLoss"), "binary"),
}
_MAX_VALUES_CHECKED = 2**20


@dataclass
class FirstOutput:
    """`key` names `output` within a tuple or dict. In `predict`, `target` has only its shape."""

    step: FirstStep
    hints: TaskHints
    key: Any
    output: Tensor
    target: Tensor

    @cached_property
    def consumers(self) -> dict[str, Any]:
        """The operations of the losses that get the output's values unchanged."""
        return graph.loss_nodes(self.output, self.step.losses.values(), direct=True)

    @cached_property
    def nodes(self) -> dict[str, Any]:
        """All operations between the output and the losses."""
        return graph.loss_nodes(self.output, self.step.losses.values())

    @property
    def declared_ignore_index(self) -> Any:
        """The `ignore_index` that the loss passed to torch's cross-entropy, or None."""
        return graph.saved_argument(self.nodes.get("NllLoss"), "ignore_index")

    def informed_hints(self) -> TaskHints:
        """The hints, with what this output's shape and its consumers add to them."""
        seen = next((kind for name, kind in _LOSS_KINDS.items() if name in self.consumers), None)
        is_elementwise = outputs.is_elementwise(self.output, self.target)
        loss_kind = self.hints.loss_kind or seen
        return replace(self.hints, loss_kind=loss_kind, is_elementwise=is_elementwise)

    @property
    def expected_form(self) -> str | None:
        """The value of `outputs` that the loss's first operation expects, if that is known."""
        return next((form for name, form in _FORM_EXPECTED.items() if name in self.consumers), None)

    def observed_form(self, class_axis: int | None, output: Tensor | None = None) -> str | None:
        """The value of `outputs` if the model ends in a sigmoid or softmax, or seems to."""
        output = self.output if output is None else output
        operation = graph.last_operation(output)
        if operation in _FORM_PRODUCED or operation in graph.LINEAR_LAYERS:
            return _FORM_PRODUCED.get(operation or "")
        scores = output.detach() if output.ndim > 1 else output.detach()[None]
        scores = scores[: max(1, _MAX_VALUES_CHECKED // scores[0].numel())]
        if class_axis is None:
            # Evaluation ran without compiling, and so shows a sigmoid that training hides.
            may_hide = operation == "CompiledFunction" and scores.min() >= 0 and scores.max() <= 1
            eager = self.eval_output if may_hide and output is self.output else None
            return None if eager is None else self.observed_form(None, eager)
        tolerance = 2e-3 if scores.element_size() > 2 else 2e-2
        for form, values in (("probabilities", scores), ("log_probabilities", scores.exp())):
            sums_to_one = (values.float().sum(class_axis) - 1).abs() < tolerance
            if (values >= 0).all() and sums_to_one.all() and (scores != scores.round()).any():
                return form
        return None

    @property
    def eval_output(self) -> Tensor | None:
        whole = self.step.eval_output
        part = whole if isinstance(whole, Tensor) else outputs.tensor_parts(whole).get(self.key)
        return part if part is not None and part.is_floating_point() else None

    @property
    def gradient(self) -> Tensor | None:
        """None without a backward pass, and for sparse or complex numbers."""
        grad = self.output.grad if self.output.retains_grad else None
        is_plain = grad is not None and grad.layout == torch.strided and grad.is_floating_point()
        return grad if is_plain else None

    @property
    def probes(self) -> list[Probe]:
        """A probe for each loss that is not built in."""
        return [
            partial(self.step.probes[name], self.output)
            for name, use in self.hints.loss_uses.items()
            if use not in BUILT_IN_LOSSES and name in self.step.probes
        ]

    def full(self, value: float) -> Tensor:
        """`torch.full_like` the output, in at least float32."""
        dtype = torch.promote_types(self.output.dtype, torch.float32)
        return torch.full_like(self.output, value, dtype=dtype)

    def has_loss(self, total: Tensor, count: int) -> bool:
        """Whether a loss of the step equals this sum over `count` targets, or a mean of it."""
        expected = [float(total) / max(size, 1) for size in (1, len(self.target), count)]
        losses = (loss for loss in self.step.losses.values() if isinstance(loss, Tensor))
        values = [float(loss.detach().real) for loss in losses if loss.numel() == 1]
        return any(math.isclose(value, mean, rel_tol=1e-5) for value in values for mean in expected)
