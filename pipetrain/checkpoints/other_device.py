"""Loads state that may have been saved on another kind of device."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def load_state(component: Any, saved: Any, device: torch.device) -> None:
    """A run on the CPU could not note which tensors belong on a GPU. The fresh state tells."""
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
    """Mends what torch's own `load_state_dict` leaves in the wrong place."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            if is_dense and value.ndim > 3 and value.shape == parameter.shape:
                # Fused kernels pair them by their order in memory, which MPS has its own way.
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif key == "mu_product" and is_dense:
                # NAdam's. On a GPU, reading it would make every step wait.
                state[key] = value.to(state["step"].device)
