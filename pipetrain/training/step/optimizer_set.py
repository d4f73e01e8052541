"""The optimizers that one update steps: what they hold, and what some of them need."""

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
    """`others` are the parameters that its updates must give no gradient."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        others: Collection[Tensor],
        sparse_tables: Collection[Tensor],
        norm_column: str,
    ) -> None:
        self.optimizers, self.norm_column = optimizers, norm_column
        self.parameters = list(dict.fromkeys(p for one in optimizers for p in parameters_of(one)))
        self.with_closure = list(filter(needs_closure, optimizers))
        self.without_closure = [each for each in optimizers if each not in self.with_closure]
        own = set(self.parameters)
        self.others = [each for each in others if each not in own]
        self._sparse_tables = sparse_tables
        self._needs_whole_backward: bool | None = None

    @cached_property
    def to_densify(self) -> list[Tensor]:
        """Those whose optimizer cannot take their sparse gradients. Read after a backward pass."""
        found: list[Tensor] = []
        for optimizer in self.optimizers:
            if isinstance(optimizer, SparseAdam) and not all(
                g.is_sparse for g in _gradients(optimizer)
            ):
                raise InputError(
                    "optimizers: SparseAdam takes only embeddings with sparse=True; give it those "
                    'with params = "type:Embedding*", and the other layers to a second optimizer'
                )
            for group in optimizer.param_groups:
                found += [] if _takes_sparse(optimizer, group) else group["params"]
        return [it for it in found if it in self._sparse_tables or _has_sparse_gradient(it)]

    def backward(self, loss: Tensor) -> None:
        """For the set's own parameters alone."""
        if trainable := [each for each in self.parameters if each.requires_grad]:
            if self._needs_whole_backward is None:
                # A reentrant checkpoint hides parameters, which `inputs` would leave untrained.
                self._needs_whole_backward = _hides_a_graph(loss)
            if self._needs_whole_backward:
                self._whole_backward(loss)
            else:
                loss.backward(inputs=trainable)

    def _whole_backward(self, loss: Tensor) -> None:
        before = [each.grad for each in self.others]
        for parameter in self.others:
            parameter.grad = None
        loss.backward()
        for parameter, gradient in zip(self.others, before, strict=True):
            parameter.grad = gradient

    def unscale(self, scaler: GradScaler) -> list[Optimizer]:
        """Take fp16's scale out of the gradients, and give the optimizers that have any."""
        optimizers = [each for each in self.optimizers if _gradients(each)]
        for optimizer in optimizers:
            try:
                scaler.unscale_(optimizer)
            except (ValueError, NotImplementedError):
                if all(each.element_size() > 2 for each in _gradients(optimizer)):
                    raise
                raise InputError(
                    'run.precision: "fp16" needs the trained weights in float32, and makes its own '
                    "16-bit copies; build the model in float32, or remove this key"
                ) from None
        return optimizers

    def clip(self, most: float) -> Tensor:
        """As `clip_grad_norm_`, which in torch 2.11 fails on sparse gradients."""
        norm = self._norm()
        nn.utils.clip_grads_with_norm_(self.parameters, most, norm)
        return norm

    def share_overflow(self) -> None:
        """Has all of them skip a step if one must, since clipping would spread its NaN to all."""
        one_or_nan = self._norm() * 0 + 1
        for optimizer in self.optimizers:
            for gradient in _gradients(optimizer)[:1]:
                gradient.mul_(one_or_nan)

    def _norm(self) -> Tensor:
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        norm: Tensor = nn.utils.get_total_norm([*map(nested.stored_values, gradients)])
        return norm

    def step_with_closure(self, loss: Tensor, evaluate: Callable[[], Tensor]) -> None:
        """`loss` is that of the gradients at hand, and `evaluate` makes both anew."""
        # L-BFGS first asks about the weights as they are, unless another optimizer has moved them.
        known = [loss] if [*map(type, self.optimizers)] == [LBFGS] else []
        for optimizer in self.with_closure:
            frozen = {it: it.clone() for it in parameters_of(optimizer) if not it.requires_grad}
            optimizer.step(lambda: known.pop() if known else evaluate())  # type: ignore[arg-type, return-value]
            if not all(map(torch.equal, frozen, frozen.values())):
                # Its history, from before they were frozen, has moved them. So it starts anew.
                optimizer.state.clear()
                for parameter, value in frozen.items():
                    parameter.copy_(value)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` evaluates the loss itself, as that of L-BFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def sparse_tables(modules: Collection[nn.Module]) -> set[Tensor]:
    """The weights whose gradients are sparse."""
    return {
        layer.weight
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }


def _takes_sparse(optimizer: Optimizer, group: dict[str, object]) -> bool:
    """An optimizer that is not torch's is left to speak for itself."""
    if type(optimizer) in (SGD, Adagrad):
        return not (group.get("fused") or group.get("weight_decay"))
    return isinstance(optimizer, SparseAdam) or not type(optimizer).__module__.startswith("torch.")


def _has_sparse_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.is_sparse and not parameter.is_sparse


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for each in parameters_of(optimizer) if each.grad is not None]


def misses_overflow(optimizer: Optimizer) -> bool:
    """Whether its gradients have overflowed, where its fused kernel would not skip the step.

    On MPS, torch 2.11's take no notice (pytorch/pytorch#186360). Elsewhere SGD's skips a first
    step, but keeps momentum that it never filled.
    """
    fused = [group for group in optimizer.param_groups if group.get("fused")]
    is_first = isinstance(optimizer, SGD) and not optimizer.state
    is_on_mps = any(each.is_mps for group in fused for each in group["params"][:1])
    if not (is_on_mps or (is_first and any(group["momentum"] for group in fused))):
        return False
    values = map(nested.stored_values, _gradients(optimizer))
    return not torch.stack([each.isfinite().all() for each in values]).all()


def _hides_a_graph(loss: Tensor) -> bool:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return any(map(compat.may_hide_a_graph, seen))
