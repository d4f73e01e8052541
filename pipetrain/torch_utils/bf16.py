"""Whether bf16 could make a run faster, which `show` then suggests."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parameter import is_lazy

_MATMUL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_CPU_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")
_MIN_CUDA_CAPABILITY = 8


def suits_bf16(device: torch.device, models: Iterable[nn.Module]) -> bool:
    """Whether the device has bf16 instructions, and most weights are in layers that use them."""
    counts = [
        (weight.numel(), isinstance(layer, _MATMUL_LAYERS) and weight.dtype == torch.float32)
        for model in models
        for layer in model.modules()
        for weight in layer.parameters(recurse=False)
        if not is_lazy(weight)
    ]
    in_matmuls = sum(count for count, is_matmul in counts if is_matmul)
    return 2 * in_matmuls > sum(count for count, _ in counts) and _has_instructions(device)


def _has_instructions(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _MIN_CUDA_CAPABILITY
    # Older releases of torch cannot say, and then nothing is suggested.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and any(map(capabilities.get, _CPU_INSTRUCTIONS))
