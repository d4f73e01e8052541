"""The optimizers that one update steps, and the special cases among torch's optimizers."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import LBFGS, SGD, Adagrad, Optimizer, SparseAdam

from pipetrain.api.errors import InputError
from pipetrain.torch_utils import compat, nested


class OptimizerSet:
    """`others` are the parameters that must get no gradient from this set's backward pass."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        others: Collection[Tensor],
        sparse_tables: Collection[Tensor],
        norm_column: str,
    ) -> None:
        self.optimizers, self.norm_column = optimizers, norm_column
        self.parameters = list(
            dict.fromkeys(
                parameter for optimizer in optimizers for parameter in parameters_of(optimizer)
            )
        )
        self.with_closure = list(filter(needs_closure, optimizers))
        self.without_closure = [
            optimizer for optimizer in optimizers if optimizer not in self.with_closure
        ]
        optimized = set(self.parameters)
        self.others = [parameter for parameter in others if parameter not in optimized]
        self._sparse_tables = sparse_tables
        self._needs_full_backward: bool | None = None

    @cached_property
    def to_densify(self) -> list[Tensor]:
        """The parameters whose optimizer refuses their sparse gradients. Read after backward."""
        found: list[Tensor] = []
        for optimizer in self.optimizers:
            if isinstance(optimizer, SparseAdam) and not all(
                gradient.is_sparse for gradient in _gradients(optimizer)
            ):
                raise InputError(
                    "optimizers: SparseAdam takes only embeddings with sparse=True; give it those "
                    'with params = "type:Embedding*", and the other layers to a second optimizer'
                )
            for group in optimizer.param_groups:
                found += [] if _takes_sparse(optimizer, group) else group["params"]
        return [
            table for table in found if table in self._sparse_tables or _has_sparse_gradient(table)
        ]

    def backward(self, loss: Tensor) -> None:
        """Accumulates gradients for this set's parameters alone."""
        if trainable := [parameter for parameter in self.parameters if parameter.requires_grad]:
            if self._needs_full_backward is None:
                # A reentrant checkpoint hides parameters, which `inputs` would leave untrained.
                self._needs_full_backward = compat.autograd_nodes(loss) is None
            if self._needs_full_backward:
                self._full_backward(loss)
            else:
                loss.backward(inputs=trainable)

    def _full_backward(self, loss: Tensor) -> None:
        before = [parameter.grad for parameter in self.others]
        for parameter in self.others:
            parameter.grad = None
        loss.backward()
        for parameter, gradient in zip(self.others, before, strict=True):
            parameter.grad = gradient

    def unscale(self, scaler: GradScaler) -> list[Optimizer]:
        """Takes fp16's scale out of the gradients. Returns the optimizers that have gradients."""
        optimizers = [optimizer for optimizer in self.optimizers if _gradients(optimizer)]
        for optimizer in optimizers:
            try:
                scaler.unscale_(optimizer)
            except (ValueError, NotImplementedError):
                if all(gradient.element_size() > 2 for gradient in _gradients(optimizer)):
                    raise
                raise InputError(
                    'run.precision: "fp16" needs the trained weights in float32, and makes its own '
                    "16-bit copies; build the model in float32, or remove this key"
                ) from None
        return optimizers

    def clip(self, max_norm: float) -> Tensor:
        """As `clip_grad_norm_`, which in torch 2.11 fails on sparse gradients."""
        norm = self._norm()
        nn.utils.clip_grads_with_norm_(self.parameters, max_norm, norm)
        return norm

    def share_overflow(self) -> None:
        """Makes every optimizer skip the step if one overflowed: clipping would spread the NaN."""
        one_or_nan = self._norm() * 0 + 1
        for optimizer in self.optimizers:
            for gradient in _gradients(optimizer)[:1]:
                gradient.mul_(one_or_nan)

    def _norm(self) -> Tensor:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm: Tensor = nn.utils.get_total_norm([*map(nested.stored_values, gradients)])
        return norm

    def step_with_closure(self, loss: Tensor, evaluate: Callable[[], Tensor]) -> None:
        """`loss` goes with the current gradients, and `evaluate` computes both again."""
        # L-BFGS first asks about the weights as they are, unless another optimizer has moved them.
        known = [loss] if [*map(type, self.optimizers)] == [LBFGS] else []
        for optimizer in self.with_closure:
            frozen = {
                parameter: parameter.clone()
                for parameter in parameters_of(optimizer)
                if not parameter.requires_grad
            }
            optimizer.step(lambda: known.pop() if known else evaluate())  # type: ignore[arg-type, return-value]
            if not all(map(torch.equal, frozen, frozen.values())):
                # The optimizer's history has moved frozen parameters, so discard it.
                optimizer.state.clear()
                for parameter, value in frozen.items():
                    parameter.copy_(value)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` evaluates the loss itself, as that of L-BFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _takes_sparse(optimizer: Optimizer, group: dict[str, object]) -> bool:
    """An optimizer from outside torch is given them, and may raise its own error."""
    if type(optimizer) in (SGD, Adagrad):
        return not (group.get("fused") or group.get("weight_decay"))
    return isinstance(optimizer, SparseAdam) or not type(optimizer).__module__.startswith("torch.")


def _has_sparse_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.is_sparse and not parameter.is_sparse


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]


def misses_overflow(optimizer: Optimizer) -> bool:
    """Whether the gradients have overflowed, and the fused kernel would not skip the step.

    On MPS, torch 2.11's kernels ignore an overflow (pytorch/pytorch#186360). Elsewhere, SGD's skips
    a first step, but keeps a momentum buffer that it never filled.
    """
    fused = [group for group in optimizer.param_groups if group.get("fused")]
    is_first = isinstance(optimizer, SGD) and not optimizer.state
    is_on_mps = any(parameter.is_mps for group in fused for parameter in group["params"][:1])
    if not (is_on_mps or (is_first and any(group["momentum"] for group in fused))):
        return False
    values = map(nested.stored_values, _gradients(optimizer))
    return not torch.stack([gradient.isfinite().all() for gradient in values]).all()
