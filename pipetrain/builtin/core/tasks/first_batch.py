"""The part of the first output that answers the target, and what can be seen of it for certain."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipetrain import FirstStep
from pipetrain.builtin.core.tasks import graph, outputs
from pipetrain.builtin.core.tasks.hints import BUILT_IN_LOSSES, TaskHints

Probe = Callable[[Tensor, Tensor], tuple[float, Tensor] | None]
"""From values for the output and a target, to the loss and its gradient."""

_FORM_GIVEN = {
    **dict.fromkeys(("Sigmoid", "Softmax"), "probabilities"),
    **dict.fromkeys(("LogSigmoid", "LogSoftmax"), "log_probabilities"),
}
_FORM_TAKEN = {
    **dict.fromkeys((*_FORM_GIVEN, "BinaryCrossEntropyWithLogits", "SoftMarginLoss"), "logits"),
    "NllLoss": "log_probabilities",
    "BinaryCrossEntropy": "probabilities",
}
_LOSS_KINDS = {
    **dict.fromkeys(("NllLoss", "LogSoftmax"), "classes"),
    **dict.fromkeys(("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"), "binary"),
    **dict.fromkeys(("MseLoss", "HuberLoss", "SmoothL1Loss"), "error"),
    **dict.fromkeys(("Sigmoid", "LogSigmoid", "SoftMarginLoss"), "binary"),
}
_MOST_VALUES_CHECKED = 2**20


@dataclass
class FirstBatch:
    """For `predict`, which has no targets, only the shape of `target` is real."""

    step: FirstStep
    hints: TaskHints
    key: Any
    output: Tensor
    target: Tensor

    @cached_property
    def users(self) -> dict[str, Any]:
        """The operations of the losses that get the output's own values."""
        return graph.after(self.output, self.step.losses.values(), first_only=True)

    @property
    def loss_kind(self) -> str | None:
        return next((kind for name, kind in _LOSS_KINDS.items() if name in self.users), None)

    @property
    def form_taken(self) -> str | None:
        return next((form for name, form in _FORM_TAKEN.items() if name in self.users), None)

    def form_given(self, class_axis: int | None, output: Tensor | None = None) -> str | None:
        """None unless the model ends in a sigmoid or softmax, or its classes sum as after one."""
        output = self.output if output is None else output
        ending = graph.ending(output)
        if ending in _FORM_GIVEN or ending in graph.LINEAR_LAYERS:
            return _FORM_GIVEN.get(ending or "")
        scores = output.detach() if output.ndim > 1 else output.detach()[None]
        scores = scores[: max(1, _MOST_VALUES_CHECKED // scores[0].numel())]
        if class_axis is None:
            # Evaluation ran without compiling, and so shows a sigmoid that training hides.
            may_hide = ending == "CompiledFunction" and scores.min() >= 0 and scores.max() <= 1
            other = self.in_eval if may_hide and output is self.output else None
            return None if other is None else self.form_given(None, other)
        tolerance = 2e-3 if scores.element_size() > 2 else 2e-2
        for form, shares in (("probabilities", scores), ("log_probabilities", scores.exp())):
            is_one = (shares.float().sum(class_axis) - 1).abs() < tolerance
            if (shares >= 0).all() and is_one.all() and (scores != scores.round()).any():
                return form
        return None

    @property
    def in_eval(self) -> Tensor | None:
        output = self.step.eval_output
        found = output if isinstance(output, Tensor) else outputs.parts_of(output).get(self.key)
        return found if found is not None and found.is_floating_point() else None

    @property
    def gradient(self) -> Tensor | None:
        """None without a backward pass, and for sparse or complex numbers."""
        grad = self.output.grad if self.output.retains_grad else None
        is_plain = grad is not None and grad.layout == torch.strided and grad.is_floating_point()
        return grad if is_plain else None

    @property
    def probes(self) -> list[Probe]:
        """Of the losses that are not built in."""
        own = (name for name, use in self.hints.loss_uses.items() if use not in BUILT_IN_LOSSES)
        return [partial(self.step.probes[it], self.output) for it in own if it in self.step.probes]

    def filled(self, value: float) -> Tensor:
        """Like the output, in full precision."""
        dtype = torch.promote_types(self.output.dtype, torch.float32)
        return torch.full_like(self.output, value, dtype=dtype)

    def reproduces(self, total: Tensor, count: int) -> bool:
        """Whether a loss of the step is this sum over `count` targets, or a mean of it."""
        wanted = [float(total) / max(size, 1) for size in (1, len(self.target), count)]
        losses = (loss for loss in self.step.losses.values() if isinstance(loss, Tensor))
        given = [float(loss.detach().real) for loss in losses if loss.numel() == 1]
        return any(math.isclose(own, known, rel_tol=1e-5) for own in given for known in wanted)
