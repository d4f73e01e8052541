"""A GPU's rules, applied to each of torch's kernels, those of the backward pass included."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pipetrain.testing.simulation.gpu import SimulatedGpu, drawing_from
from pipetrain.testing.simulation.syncs import INDEXING, kernel_sync
from pipetrain.torch_utils.nested import tensors_in

# They take lengths that lie on the host, or only change a tensor's storage.
_MAY_MIX_DEVICES = ("_pack_padded_sequence", "_ctc_loss", "_ctc_loss_backward", "set_")
# Most other kernels accept a scalar tensor from the CPU.
_REFUSE_CPU_SCALARS = ("cat", "stack")
# The commonest kernels of which CUDA has no deterministic form.
_NONDETERMINISTIC = (
    "nll_loss2d_forward",
    "grid_sampler_2d_backward",
    "_adaptive_avg_pool2d_backward",
)


def run_operator(gpu: SimulatedGpu, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, tensors = operator.overloadpacket.__name__, tensors_in((args, kwargs))
    if name == "copy_":
        if gpu.holds(args[0]) != gpu.holds(args[1]) and not any(args[2:]) and args[0].numel():
            gpu.sync("a blocking copy between the CPU and the GPU")
        return operator(*args, **kwargs)
    # The number in `x[i] = 1` stays on the host, and a list there does not.
    is_list = name == "lift_fresh" and tensors[0].ndim > 0
    is_created = gpu.is_computing and (not tensors or is_list)
    if not (is_created or any(map(gpu.holds, tensors))):
        return operator(*args, **kwargs)

    if name in INDEXING:
        if not gpu.holds(args[0]):
            raise RuntimeError(f"a tensor on the CPU cannot take indices or values on {gpu.device}")
        _refuse_mixed(gpu, name, [args[0], *tensors_in(args[2:3])])
    elif not is_created and name not in _MAY_MIX_DEVICES:
        _refuse_mixed(gpu, name, tensors)
    if is_created and is_list:
        gpu.sync("a Python list copied to the GPU")
    elif cause := kernel_sync(gpu, operator, args, kwargs):
        gpu.sync(cause)
    if gpu.device.type == "cuda" and name in _NONDETERMINISTIC:
        _refuse_nondeterministic(name, args)
    is_resize = name.lstrip("_").startswith("upsample_bi")
    if gpu.device.type == "cuda" and is_resize and not args[0].is_floating_point():
        raise NotImplementedError(f"{name} takes {args[0].dtype} only on the CPU")
    is_norm = name == "native_batch_norm_backward"
    if (
        gpu.device.type == "mps" and is_norm and not args[1].is_contiguous()
    ):  # pytorch/pytorch#175189
        raise RuntimeError("on MPS, BatchNorm's gradients are wrong unless its input is contiguous")
    if gpu.device.type == "mps" and name.startswith("_fused_") and "found_inf" in kwargs:
        kwargs = kwargs | {"found_inf": None}  # As in torch 2.11: pytorch/pytorch#186360.

    draws = torch.Tag.nondeterministic_seeded in operator.tags and not kwargs.get("generator")
    with drawing_from(gpu.generator) if draws else nullcontext():
        result = operator(*args, **kwargs)
    if name.startswith("_foreach_") and name.endswith("_"):
        gpu.adopt(args[0])  # It returns nothing, and a sparse tensor may have got new memory.
    return gpu.adopt(result)


def _refuse_mixed(gpu: SimulatedGpu, name: str, tensors: list[Tensor]) -> None:
    for position, tensor in enumerate(tensors):
        is_written = position == 0 and name.endswith("_")
        if not gpu.holds(tensor) and (tensor.ndim or is_written or name in _REFUSE_CPU_SCALARS):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} was given one of "
                f"shape {list(tensor.shape)} on the CPU and another on {gpu.device}"
            )


def _refuse_nondeterministic(name: str, args: Any) -> None:
    adds_nothing = name == "nll_loss2d_forward" and not args[3]  # reduction = "none"
    if torch.get_deterministic_debug_mode() == 2 and not adds_nothing:  # On, and not only to warn.
        raise RuntimeError(f"{name} does not have a deterministic implementation")
