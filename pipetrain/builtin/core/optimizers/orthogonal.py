"""Muon (Jordan et al., 2024) for the hidden layers' weights, and AdamW for the other parameters."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from pipetrain import InputError
from pipetrain.toolkit import first_few

# The coefficients of the polynomial that takes every singular value near 1 in the fewest steps.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# The usual size of AdamW's steps. Muon's are scaled to it, so that one rate serves both.
_ADAMW_RMS = 0.2
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def hidden_weights(models: Iterable[nn.Module]) -> set[Tensor]:
    """The matrices and filters of every layer but the embeddings and each model's last."""
    hidden: set[Tensor] = set()
    others: set[Tensor] = set()
    for model in models:
        weights = []
        for layer in model.modules():
            for name, parameter in layer.named_parameters(recurse=False):
                if isinstance(layer, _NOT_MATRICES):
                    others.add(parameter)
                elif "weight" in name and (isinstance(layer, _CONVOLUTIONS) or parameter.ndim == 2):
                    weights.append(parameter)
        hidden.update(weights[:-1])
        others.update(weights[-1:])
    return hidden - others


def orthogonalized(matrix: Tensor, steps: int) -> Tensor:
    """The matrix with all its singular values brought near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(steps):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if is_tall else wide


class Muon(Optimizer):
    """Orthogonalises the updates of the `hidden` weights, and runs AdamW on the rest."""

    def __init__(
        self, params: ParamsT, hidden: set[Tensor], in_bf16: bool, **defaults: Any
    ) -> None:
        # `fused` also tells torch to load AdamW's step counts onto the parameters' device.
        super().__init__(params, defaults | {"fused": True})
        self._hidden, self._in_bf16 = hidden, in_bf16
        for group in self.param_groups:
            if any(parameter.is_complex() for parameter in group["params"]):
                raise InputError('muon takes no complex parameters; use "adamw"')

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_hidden": self._hidden, "_in_bf16": self._in_bf16}

    def describe(self, models: Mapping[str, nn.Module]) -> str:
        """Names the matrices that go to AdamW, since the layers' order only suggests the head."""
        chosen = {
            parameter: self._is_orthogonalized(parameter, group)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        }
        left = [
            name
            for model in models.values()
            for name, parameter in model.named_parameters()
            if chosen.get(parameter) is False and parameter.ndim > 1
        ]
        count = sum(chosen.values())
        return f"Muon takes {count} of the {len(chosen)} tensors, and AdamW the others" + (
            f", with {first_few(left, 4)}." if left else "."
        )

    def _is_orthogonalized(self, parameter: Tensor, group: dict[str, Any]) -> bool:
        stated = group["orthogonalize"]
        return (parameter in self._hidden if stated is None else stated) and parameter.ndim > 1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                rest = {}
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is None:
                        continue
                    if self._is_orthogonalized(parameter, group):
                        self._muon(parameter, gradient.to_dense(), group)
                    else:
                        rest[parameter] = gradient.to_dense()
                if rest:
                    self._adamw(rest, group)
        return loss

    def _muon(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[parameter], group["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = gradient.lerp(average, momentum) if group["nesterov"] else average
        # The order of a filter's values makes no difference, so take the one that needs no copy.
        if parameter.ndim > 2 and not parameter.is_contiguous():
            parameter, direction = parameter.movedim(1, -1), direction.movedim(1, -1)
        dtype = (
            torch.bfloat16 if self._in_bf16 else torch.promote_types(parameter.dtype, torch.float)
        )
        matrix = direction.flatten(1).to(dtype)
        update = orthogonalized(matrix, group["ns_steps"]).reshape(parameter.shape)
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(update, alpha=group["lr"] * _ADAMW_RMS * math.sqrt(max(matrix.shape)))

    def _adamw(self, gradients: dict[Tensor, Tensor], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in gradients]
        for parameter, state in zip(gradients, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            list(gradients),
            list(gradients.values()),
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["momentum"],
            **{name: group[name] for name in ("beta2", "lr", "weight_decay", "eps")},
        )
