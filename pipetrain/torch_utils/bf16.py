"""Whether bf16 could make a run faster, which `show` then suggests."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parameter import is_lazy

_MULTIPLYING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_CPU_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")
_FIRST_CUDA_GENERATION = 8


def suits_bf16(device: torch.device, models: Iterable[nn.Module]) -> bool:
    """The device has instructions for it, and most weights are in layers that would use them."""
    counts = [
        (weight.numel(), isinstance(layer, _MULTIPLYING) and weight.dtype == torch.float32)
        for model in models
        for layer in model.modules()
        for weight in layer.parameters(recurse=False)
        if not is_lazy(weight)
    ]
    gaining = sum(count for count, gains in counts if gains)
    return 2 * gaining > sum(count for count, _ in counts) and _has_instructions(device)


def _has_instructions(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _FIRST_CUDA_GENERATION
    # Older releases of torch cannot say, and then nothing is suggested.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and any(map(capabilities.get, _CPU_INSTRUCTIONS))
