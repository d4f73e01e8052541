"""A GPU's rules, applied to each of torch's kernels, those of the backward pass included."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pipetrain.testing.simulation.gpu import Gpu, drawing_from
from pipetrain.testing.simulation.waits import INDEXING, kernel_wait
from pipetrain.torch_utils.nested import tensors_in

# They take lengths that lie on the host, or only change which memory a tensor looks at.
_MAY_MIX = ("_pack_padded_sequence", "_ctc_loss", "_ctc_loss_backward", "set_")
# Most others take a tensor with no dimensions from the host, as they would a number.
_NO_NUMBERS = ("cat", "stack")
# The commonest that CUDA has no deterministic form of.
_NOISY = ("nll_loss2d_forward", "grid_sampler_2d_backward", "_adaptive_avg_pool2d_backward")


def run_operator(gpu: Gpu, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, tensors = operator.overloadpacket.__name__, tensors_in((args, kwargs))
    if name == "copy_":
        if gpu.holds(args[0]) != gpu.holds(args[1]) and not any(args[2:]) and args[0].numel():
            gpu.sync("a blocking copy between the CPU and the GPU")
        return operator(*args, **kwargs)
    # The number in `x[i] = 1` stays on the host, and a list there does not.
    is_list = name == "lift_fresh" and tensors[0].ndim > 0
    is_made = gpu.is_computing and (not tensors or is_list)
    if not (is_made or any(map(gpu.holds, tensors))):
        return operator(*args, **kwargs)

    if name in INDEXING:
        _check_indexing(gpu, name, args[0], *tensors_in(args[2:3]))
    elif not is_made and name not in _MAY_MIX:
        _refuse_mixed(gpu, name, tensors)
    if is_made and is_list:
        gpu.sync("a list of Python's copied to the GPU")
    elif cause := kernel_wait(gpu, operator, args, kwargs):
        gpu.sync(cause)
    if gpu.device.type == "cuda" and name in _NOISY:
        _refuse_noisy(name, args)
    if gpu.device.type == "cuda" and name.lstrip("_").startswith("upsample_bi"):
        _refuse_integers(name, args[0])
    if gpu.device.type == "mps" and name == "native_batch_norm_backward":
        _refuse_strided(args[1])
    if gpu.device.type == "mps" and name.startswith("_fused_") and "found_inf" in kwargs:
        kwargs = kwargs | {"found_inf": None}  # As in torch 2.11: pytorch/pytorch#186360.

    draws = torch.Tag.nondeterministic_seeded in operator.tags and not kwargs.get("generator")
    with drawing_from(gpu.generator) if draws else nullcontext():
        result = operator(*args, **kwargs)
    if name.startswith("_foreach_") and name.endswith("_"):
        gpu.take(args[0])  # It returns nothing, and a sparse tensor may have got new memory.
    return gpu.take(result)


def _refuse_mixed(gpu: Gpu, name: str, tensors: list[Tensor]) -> None:
    for position, tensor in enumerate(tensors):
        is_written = position == 0 and name.endswith("_")
        if not gpu.holds(tensor) and (tensor.ndim or is_written or name in _NO_NUMBERS):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} was given one of "
                f"shape {list(tensor.shape)} on the CPU and another on {gpu.device}"
            )


def _check_indexing(gpu: Gpu, name: str, tensor: Tensor, *values: Tensor) -> None:
    if not gpu.holds(tensor):
        raise RuntimeError(f"a tensor on the CPU cannot take indices or values on {gpu.device}")
    _refuse_mixed(gpu, name, [tensor, *values])


def _refuse_noisy(name: str, args: Any) -> None:
    adds_nothing = name == "nll_loss2d_forward" and not args[3]  # reduction = "none"
    if torch.get_deterministic_debug_mode() == 2 and not adds_nothing:  # On, and not only to warn.
        raise RuntimeError(f"{name} does not have a deterministic implementation")


def _refuse_integers(name: str, images: Tensor) -> None:
    if not images.is_floating_point():
        raise NotImplementedError(f"{name} takes {images.dtype} only on the CPU")


def _refuse_strided(inputs: Tensor) -> None:
    if not inputs.is_contiguous():  # pytorch/pytorch#175189
        raise RuntimeError("on MPS, BatchNorm's gradients are wrong unless its input is contiguous")
