"""Which operations make the host wait for a CUDA device, as torch's source has them."""

from typing import Any

import torch
from torch import Tensor

from pipetrain.testing.simulation.gpu import SimulatedGpu
from pipetrain.torch_utils.nested import tensors_in

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
_MASKS = (torch.bool, torch.uint8)
# The shapes of their results depend on the values, though torch has not tagged them so.
_ALSO_DYNAMIC = ("_to_sparse", "_to_sparse_csr", "_coalesce", "masked_scatter_backward")
# They call .item() on the arguments at these places.
_READ_AS_NUMBERS = {
    **dict.fromkeys(("masked_fill", "masked_fill_"), slice(2, 3)),
    **dict.fromkeys(("index_fill", "index_fill_"), slice(3, 4)),
    **dict.fromkeys(("linspace", "logspace"), slice(2)),
}
# They read a status or a count back. The first stands for `inv`, `solve`, `cholesky` and others.
_READ_BACK = (
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "_linalg_eigvals", "linalg_eig"),
    *("linalg_pinv", "linalg_matrix_exp"),
)


def kernel_sync(gpu: SimulatedGpu, operator: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why a kernel with tensors on the GPU makes the host wait, or None if it does not."""
    name = operator.overloadpacket.__name__
    if name in INDEXING:
        return _indexing_sync(gpu, name, args)
    if torch.Tag.data_dependent_output in operator.tags:
        return "a value read by Python, as in .item(), float() or an if"
    if torch.Tag.dynamic_output_shape in operator.tags or name in _ALSO_DYNAMIC:
        has_output_size = kwargs.get("output_size") is not None
        return None if has_output_size else f"{name}, whose result's shape depends on the values"
    if name == "where" and not all(map(gpu.holds, tensors_in(args))):
        return "where, which copies a scalar tensor from the CPU; pass a Python number"
    if name in _READ_AS_NUMBERS and any(map(gpu.holds, tensors_in(args[_READ_AS_NUMBERS[name]]))):
        return f"{name}, which reads a tensor as a number"
    if name == "histc" and (bounds := (*args[2:], 0, 0))[0] == bounds[1]:
        return "histc, which reads the values' range unless it is given one"
    if name == "isin" and _is_sorted_for_isin(*args[:2]):
        return "isin, which calls unique for so many elements"
    return f"{name}, which reads a result back" if name in _READ_BACK else None


def function_sync(name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    """As `kernel_sync`, for functions that run other kernels on the CPU than on CUDA."""
    if name == "one_hot" and kwargs.get("num_classes", (*args, -1)[1]) == -1:
        return "one_hot, which reads the largest label unless it is given num_classes"
    if name in ("prod", "cumprod") and torch.is_grad_enabled() and args and args[0].requires_grad:
        return f"{name}, whose backward pass looks for zeros"
    if name == "cross_entropy" and not args[1].is_floating_point():
        is_weighted_mean = kwargs.get("weight") is not None and kwargs.get("reduction") == "mean"
        if is_weighted_mean and kwargs.get("label_smoothing"):
            return "cross_entropy's mean with weight and label_smoothing, which calls masked_select"
    return None


def _indexing_sync(gpu: SimulatedGpu, name: str, args: Any) -> str | None:
    indices = tensors_in(args[1])
    masks = [index for index in indices if index.dtype in _MASKS and gpu.holds(index)]
    if "put" in name and not gpu.holds(args[2]):
        if len(masks) == len(indices) == 1 and not any(args[3:4]):
            return None  # It becomes masked_fill, unless it accumulates.
        return "a number assigned by indices, which is first copied to the GPU"
    # A mask on the CPU is searched there, and copied through pinned memory.
    if any(index.dtype not in _MASKS and not gpu.holds(index) for index in indices):
        return "indices that lie on the CPU"
    return "indexing with a mask" if masks else None


def _is_sorted_for_isin(elements: Any, test_elements: Any) -> bool:
    if not (isinstance(elements, Tensor) and isinstance(test_elements, Tensor)):
        return False
    return test_elements.numel() >= int(10 * elements.numel() ** 0.145)
