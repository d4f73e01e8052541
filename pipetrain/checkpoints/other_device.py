"""Loads state that may have been saved on another kind of device."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def load_state(component: Any, saved: Any, device: torch.device) -> None:
    """Places each saved tensor where the component has its own, which a CPU run cannot record."""
    component.load_state_dict(
        saved if device.type == "cpu" else _placed_like(saved, component.state_dict())
    )


def _placed_like(saved: Any, fresh: Any) -> Any:
    if isinstance(saved, Tensor) and isinstance(fresh, Tensor):
        if fresh.is_mps and saved.dtype == torch.float64:
            saved = saved.float()  # MPS has no float64.
        return saved if fresh.is_cpu else saved.to(fresh.device)
    if isinstance(saved, dict) and isinstance(fresh, dict):
        return type(saved)({key: _placed_like(item, fresh.get(key)) for key, item in saved.items()})
    if type(saved) in (list, tuple) and type(fresh) is type(saved) and len(fresh) == len(saved):
        return type(saved)(map(_placed_like, saved, fresh))
    return saved


def place_optimizer_state(optimizer: Optimizer) -> None:
    """Fixes the layouts and devices that torch's `load_state_dict` gets wrong."""
    for parameter, state in optimizer.state.items():
        if not isinstance(state, dict):
            continue
        for key, value in state.items():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            if is_dense and value.ndim > 3 and value.shape == parameter.shape:
                # Fused kernels pair state and parameter by memory order, which differs on MPS.
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif key == "mu_product" and is_dense:
                # NAdam reads this on the CPU, so on a GPU it would make every step wait.
                state[key] = value.to(state["step"].device)
