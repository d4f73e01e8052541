"""Answers for `torch.cuda` or `torch.mps`, and sets the whole simulation up."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pipetrain.build.devices import DEVICE_VARIABLE
from pipetrain.testing.simulation.functions import Functions
from pipetrain.testing.simulation.gpu import Gpu
from pipetrain.testing.simulation.operators import run_operator
from pipetrain.torch_utils import compat


@contextmanager
def installed(gpu: Gpu) -> Iterator[None]:
    """Inside, it is the machine's only accelerator. A real one is hidden, and is left alone."""
    is_cuda, functions = gpu.device.type == "cuda", Functions(gpu)
    absent = {"is_available": _gives(False), "device_count": _gives(0)}
    replacements: list[tuple[Any, dict[str, Any]]] = [
        (torch.cuda, _any_gpu(gpu) | _cuda(gpu) if is_cuda else absent),
        (torch.mps, absent if is_cuda else _any_gpu(gpu)),
        (torch.backends.mps, {"is_available": _gives(not is_cuda)}),
        # These would lead torch's own C++ to the driver.
        (torch.accelerator, {"is_available": _gives(False), "current_accelerator": _gives(None)}),
        (torch.backends.cudnn, {"is_acceptable": _gives(False)}),
        (torch, {"compile": _uncompiled, "Generator": _generator_class(gpu)}),
        (saved_tensors_hooks, {"__init__": _watching_hooks(functions)}),
        (Tensor, {"record_stream": _record_stream}),
        (torch.UntypedStorage, {"to": _storage_mover(gpu)}),
    ]
    with ExitStack() as stack:
        stack.enter_context(compat.intercepting(partial(run_operator, gpu)))
        for owner, values in replacements:
            stack.enter_context(patch.multiple(owner, create=True, **values))
        stack.enter_context(patch.dict(os.environ, {DEVICE_VARIABLE: "auto"}))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument")
        stack.enter_context(compat.grouping_by(lambda tensor: tensor.device))
        stack.enter_context(compat.around_backward(functions.around))
        stack.enter_context(functions)
        yield


def _any_gpu(gpu: Gpu) -> dict[str, Any]:
    def manual_seed(seed: int) -> None:
        gpu.generator.manual_seed(seed)
        gpu.rnn_generator = None

    def set_rng_state(state: Tensor, device: Any = None) -> None:
        gpu.generator.set_state(state)
        gpu.rnn_generator = None

    return {
        "is_available": _gives(True),
        "device_count": _gives(1),
        "manual_seed": manual_seed,
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": set_rng_state,
        "synchronize": lambda device=None: gpu.sync("synchronize()"),
        "empty_cache": _gives(None),
    }


def _cuda(gpu: Gpu) -> dict[str, Any]:
    """Work is done as it is asked for, so streams have nothing to put in order."""

    class Event:
        def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
            self.seconds = 0.0

        def record(self, stream: Any = None) -> None:
            self.seconds = perf_counter()

        def synchronize(self) -> None:
            gpu.sync("an event's synchronize()")

        def elapsed_time(self, end: "Event") -> float:
            return 1000 * (end.seconds - self.seconds)

    class Stream:
        """A class, since a library that is imported meanwhile may write `Stream | None`."""

        __init__ = wait_stream = wait_event = _gives(None)

        def synchronize(self) -> None:
            gpu.sync("a stream's synchronize()")

    model = SimpleNamespace(name="Simulated GPU", major=8, minor=0, total_memory=gpu.memory)
    return {
        "initial_seed": gpu.generator.initial_seed,
        "manual_seed_all": _any_gpu(gpu)["manual_seed"],
        "current_device": _gives(0),
        "set_device": _gives(None),
        "device": nullcontext,
        compat.CUDA_HAS_STARTED: True,
        "get_device_name": _gives(model.name),
        "get_device_capability": _gives((model.major, model.minor)),
        "get_device_properties": _gives(model),
        "reset_peak_memory_stats": _gives(None),
        "is_bf16_supported": _gives(True),
        "is_current_stream_capturing": _gives(False),
        "mem_get_info": lambda device=None: (gpu.free_memory(), gpu.memory),
        **dict.fromkeys(
            ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"),
            lambda device=None: gpu.memory - gpu.free_memory(),
        ),
        "Event": Event,
        "Stream": Stream,
        **dict.fromkeys(("current_stream", "default_stream"), _gives(Stream())),
        "stream": _gives(nullcontext()),
    }


def _generator_class(gpu: Gpu) -> type:
    """`torch.Generator`, which also makes generators that say they are on the GPU."""
    real = torch.Generator
    on_gpu = type("Generator", (real,), {"device": gpu.device})

    class Either(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return real() if torch.device(device).type == "cpu" else on_gpu()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    return Either("Generator", (), {})


def _watching_hooks(functions: Functions) -> Any:
    """Activation checkpointing notes each tensor's device in such hooks."""
    init = saved_tensors_hooks.__init__
    return lambda self, pack_hook, unpack_hook: init(
        self, functions.around(pack_hook), functions.around(unpack_hook)
    )


def _storage_mover(gpu: Gpu) -> Any:
    """`torch.load` places tensors with this."""

    def to(storage: torch.UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
        moved = storage.clone()
        if torch.device(device).type != "cpu":
            gpu.storages.add(moved)
        return moved

    return to


def _record_stream(tensor: Tensor, stream: Any) -> None:
    if not tensor.is_cuda or tensor.layout != torch.strided:
        raise NotImplementedError("record_stream takes a dense tensor on the GPU")


def _uncompiled(function: Any = None, **options: Any) -> Any:
    return _uncompiled if function is None else function


def _gives(result: Any) -> Any:
    return lambda *args, **kwargs: result
