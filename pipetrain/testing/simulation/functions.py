"""The simulated GPU as Python sees it: a tensor's `device`, and the calls that move a tensor."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from pipetrain.testing.simulation.gpu import SimulatedGpu
from pipetrain.testing.simulation.syncs import function_sync
from pipetrain.torch_utils import compat
from pipetrain.torch_utils.nested import tensors_in

_CPU = torch.device("cpu")
_FROM_VALUES = ("tensor", "as_tensor", "asarray", "new_tensor")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# Their second result, the lengths, is on the host whatever the device.
_PACKING = ("_pack_padded_sequence", "_pad_packed_sequence")


class FunctionMode(TorchFunctionMode):
    """Intercepts every torch function, and passes it on with the CPU as its device."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, *args)
        if name in ("device", "_parse_to", "__set__", "__hash__"):  # They only pass a device on.
            return func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and (method := getattr(self, f"_on_{name}", None)):
            return method(func, *args, **kwargs)
        return self._call(name, func, args, kwargs)

    def _attribute(self, getter: Any, tensor: Tensor) -> Any:
        name, device = getattr(getter.__self__, "__name__", ""), self._gpu.device
        answers = {"device": device, "is_cpu": False, f"is_{device.type}": True}
        return answers[name] if name in answers and self._gpu.holds(tensor) else getter(tensor)

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        gpu = self._gpu
        on_gpu = any(map(gpu.holds, tensors_in((args, kwargs))))
        requested = kwargs.get("device")
        if _is_meta(requested):
            return func(*args, **kwargs)
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return self._on_to(func, *args, device=requested, dtype=kwargs.get("dtype"))
        if name in _FROM_VALUES:
            return self._from_values(name, func, args, kwargs)
        if requested is not None:
            was_on_gpu, on_gpu, kwargs["device"] = on_gpu, self._is_gpu(requested), _CPU
            if was_on_gpu and not on_gpu:
                with gpu.computing(False):
                    return self._marked_as_cpu(func(*args, **kwargs))
        if (generator := kwargs.get("generator")) and on_gpu != (generator.device != _CPU):
            place = gpu.device if on_gpu else _CPU
            raise RuntimeError(f"{name} on {place} cannot draw from a generator on another device")
        if not on_gpu:
            with gpu.computing(False):
                return func(*args, **kwargs)
        if cause := function_sync(name, args, kwargs):
            gpu.sync(cause)
        with gpu.computing(True), ExitStack() as stack:
            if torch.is_autocast_enabled(gpu.device.type):
                if name == "binary_cross_entropy":
                    raise RuntimeError("binary_cross_entropy is unsafe to autocast")
                dtype = torch.get_autocast_dtype(gpu.device.type)
                stack.enter_context(torch.autocast("cpu", dtype, cache_enabled=False))
            if name in _RECURRENT and gpu.device.type == "cuda":
                self._as_cudnn(args, stack)
            if name == "one_hot":
                # The CPU's kernel reads the labels to check them, and a GPU's does not.
                stack.callback(setattr, gpu, "counts_syncs", gpu.counts_syncs)
                gpu.counts_syncs = False
            result = func(*args, **kwargs)
        if name in _RECURRENT and gpu.device.type == "cuda":
            _refuse_backward_in_eval(args, result[0])
        if name in _PACKING:
            return result[0], self._marked_as_cpu(result[1])
        return gpu.adopt(result) if requested is not None else result

    def _from_values(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """As `torch.tensor`, which copies a tensor, and reads anything else on the host."""
        gpu, values = self._gpu, args[-1] if args else None
        like = args[0] if name == "new_tensor" else values
        requested = kwargs.get("device")
        is_like_on_gpu = isinstance(like, Tensor) and gpu.holds(like)
        to_gpu = is_like_on_gpu if requested is None else self._is_gpu(requested)
        if not isinstance(values, Tensor) and any(map(gpu.holds, tensors_in(values))):
            gpu.sync("a list of tensors, read one number at a time")
        with gpu.computing(False):
            created: Tensor = func(*args, **kwargs | {"device": _CPU})
        needs_gradient = created.requires_grad
        return self._moved(created.detach(), to_gpu).requires_grad_(needs_gradient)

    def _as_cudnn(self, args: Any, stack: ExitStack) -> None:
        """Dropout between the layers draws from a generator that nobody can read or save."""
        gpu, (dropout, training) = self._gpu, _dropout_and_mode(args)
        if dropout and training:
            if gpu.rnn_generator is None:
                with gpu.computing(False):
                    seed = int(torch.randint(2**62, (), generator=gpu.generator))
                gpu.rnn_generator = torch.Generator().manual_seed(seed)
            stack.callback(setattr, gpu, "generator", gpu.generator)
            gpu.generator = gpu.rnn_generator

    def _is_gpu(self, device: Any) -> bool:
        simulated = self._gpu.device
        requested = (
            torch.device(simulated.type, device)
            if isinstance(device, int)
            else torch.device(device)
        )
        if requested.type != "cpu" and (requested.type != simulated.type or requested.index):
            raise RuntimeError(f"there is no {requested}; the simulated GPU is {simulated}")
        return requested.type != "cpu"

    def _moved(
        self,
        tensor: Tensor,
        to_gpu: bool,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Tensor:
        gpu = self._gpu
        crosses = to_gpu != gpu.holds(tensor)
        if crosses and not non_blocking and (is_lazy(tensor) or tensor.numel()):
            gpu.sync("a blocking copy to the GPU" if to_gpu else "a copy to the CPU")
        if crosses and not to_gpu:
            # Through the source's dtype, since the GPU may lack the one that is asked for.
            tensor, crosses, copy = self._marked_as_cpu(tensor.to(copy=True)), False, False
        dtype = dtype or tensor.dtype
        moved = tensor.to(dtype, copy=copy or crosses, memory_format=memory_format)
        return gpu.adopt(moved) if to_gpu else moved

    def _marked_as_cpu(self, tensor: Tensor) -> Tensor:
        if (storage := compat.storage_of(tensor)) is not None:
            self._gpu.storages.discard(storage)
        return tensor

    # `_on_NAME` replaces `Tensor.NAME`, for the methods that depend on the tensor's device.

    def _on_to(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        rest = list(args)
        if rest and isinstance(rest[0], Tensor):
            rest[:1] = (
                self._gpu.device if self._gpu.holds(rest[0]) else rest[0].device,
                rest[0].dtype,
            )
        names_device = rest and not isinstance(rest[0], torch.dtype | bool)
        device = rest.pop(0) if names_device else kwargs.get("device")
        if device is not None and _is_meta(device):
            return func(tensor, *args, **kwargs)
        to_gpu = self._gpu.holds(tensor) if device is None else self._is_gpu(device)
        options = {
            key: value for key, value in kwargs.items() if key != "device" and value is not None
        }
        return self._moved(tensor, to_gpu, *rest, **options)

    def _on_cpu(self, _: Any, tensor: Tensor, **options: Any) -> Tensor:
        return self._moved(tensor, False, **options)

    def _on_cuda(
        self, _: Any, tensor: Tensor, device: Any = None, *rest: Any, **options: Any
    ) -> Any:
        return self._moved(tensor, self._is_gpu(device or "cuda"), None, *rest, **options)

    def _on_type_as(self, _: Any, tensor: Tensor, other: Tensor) -> Tensor:
        return self._moved(tensor, self._gpu.holds(other), other.dtype)

    def _on_numpy(self, func: Any, tensor: Tensor, *, force: bool = False) -> Any:
        if self._gpu.holds(tensor) and not force:
            raise TypeError(f"NumPy cannot read a tensor on {self._gpu.device}; call .cpu() first")
        return func(self._moved(tensor, False), force=force)

    def _on___array__(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._on_numpy(Tensor.numpy, tensor)
        return func(tensor, *args, **kwargs)

    def _on_tolist(self, func: Any, tensor: Tensor) -> Any:
        return func(self._moved(tensor, False))

    def _on___repr__(self, func: Any, tensor: Tensor, **options: Any) -> Any:
        if self._gpu.holds(tensor):
            return f"{self._moved(tensor.detach(), False)!r} on {self._gpu.device}"
        return func(tensor, **options)

    def _on___deepcopy__(self, func: Any, tensor: Tensor, memo: Any) -> Any:
        copied = func(tensor, memo)
        return self._gpu.adopt(copied) if self._gpu.holds(tensor) else copied

    def _on_pin_memory(self, _: Any, tensor: Tensor, *ignored: Any) -> Tensor:
        if self._gpu.holds(tensor):
            raise RuntimeError("only a tensor on the CPU can be pinned")
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        self._gpu.pinned.add(pinned.untyped_storage())
        return pinned.copy_(tensor)

    def _on_is_pinned(self, _: Any, tensor: Tensor, *ignored: Any) -> bool:
        return compat.storage_of(tensor) in self._gpu.pinned

    def wrapping(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Enters this mode again for autograd's callbacks, which torch calls with it lifted."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return watched


def _dropout_and_mode(rnn_args: Any) -> tuple[float, bool]:
    is_packed = isinstance(rnn_args[3], list)
    return rnn_args[5 + is_packed], rnn_args[6 + is_packed]


def _refuse_backward_in_eval(rnn_args: Any, output: Tensor) -> None:
    def refuse(gradient: Tensor) -> None:
        raise RuntimeError("cuDNN's RNNs have a backward pass only in training mode")

    if output.requires_grad and torch.backends.cudnn.enabled and not _dropout_and_mode(rnn_args)[1]:
        output.register_hook(refuse)


def _is_meta(device: Any) -> bool:
    return str(device) == "meta"
