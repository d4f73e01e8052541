"""Replaces `torch.cuda` and `torch.mps`, and installs the whole simulation."""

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
from pipetrain.testing.simulation.functions import FunctionMode
from pipetrain.testing.simulation.gpu import SimulatedGpu
from pipetrain.testing.simulation.operators import run_operator
from pipetrain.torch_utils import compat


@contextmanager
def installed(gpu: SimulatedGpu) -> Iterator[None]:
    """Makes `gpu` the machine's only accelerator. A real one is hidden and never used."""
    is_cuda, functions = gpu.device.type == "cuda", FunctionMode(gpu)
    absent = {"is_available": _returning(False), "device_count": _returning(0)}
    replacements: list[tuple[Any, dict[str, Any]]] = [
        (torch.cuda, _common_api(gpu) | _cuda_api(gpu) if is_cuda else absent),
        (torch.mps, absent if is_cuda else _common_api(gpu)),
        (torch.backends.mps, {"is_available": _returning(not is_cuda)}),
        # These would lead torch's own C++ to the driver.
        (
            torch.accelerator,
            {"is_available": _returning(False), "current_accelerator": _returning(None)},
        ),
        (torch.backends.cudnn, {"is_acceptable": _returning(False)}),
        (torch, {"compile": _uncompiled, "Generator": _generator_class(gpu)}),
        (saved_tensors_hooks, {"__init__": _watching_hooks(functions)}),
        (Tensor, {"record_stream": _record_stream}),
        (torch.UntypedStorage, {"to": _storage_mover(gpu)}),
    ]
    with ExitStack() as stack:
        stack.enter_context(compat.intercept_kernels(partial(run_operator, gpu)))
        for owner, values in replacements:
            stack.enter_context(patch.multiple(owner, create=True, **values))
        stack.enter_context(patch.dict(os.environ, {DEVICE_VARIABLE: "auto"}))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument")
        stack.enter_context(compat.patch_device_grouping(lambda tensor: tensor.device))
        stack.enter_context(compat.wrap_backward(functions.wrapping))
        stack.enter_context(functions)
        yield


def _common_api(gpu: SimulatedGpu) -> dict[str, Any]:
    def manual_seed(seed: int) -> None:
        gpu.generator.manual_seed(seed)
        gpu.rnn_generator = None

    def set_rng_state(state: Tensor, device: Any = None) -> None:
        gpu.generator.set_state(state)
        gpu.rnn_generator = None

    return {
        "is_available": _returning(True),
        "device_count": _returning(1),
        "manual_seed": manual_seed,
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": set_rng_state,
        "synchronize": lambda device=None: gpu.sync("synchronize()"),
        "empty_cache": _returning(None),
    }


def _cuda_api(gpu: SimulatedGpu) -> dict[str, Any]:
    """Every call runs at once, so streams and events have nothing to order."""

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

        __init__ = wait_stream = wait_event = _returning(None)

        def synchronize(self) -> None:
            gpu.sync("a stream's synchronize()")

    properties = SimpleNamespace(name="Simulated GPU", major=8, minor=0, total_memory=gpu.memory)
    return {
        "initial_seed": gpu.generator.initial_seed,
        "manual_seed_all": _common_api(gpu)["manual_seed"],
        "current_device": _returning(0),
        "set_device": _returning(None),
        "device": nullcontext,
        compat.CUDA_HAS_STARTED: True,
        "get_device_name": _returning(properties.name),
        "get_device_capability": _returning((properties.major, properties.minor)),
        "get_device_properties": _returning(properties),
        "reset_peak_memory_stats": _returning(None),
        "is_bf16_supported": _returning(True),
        "is_current_stream_capturing": _returning(False),
        "mem_get_info": lambda device=None: (gpu.free_memory(), gpu.memory),
        **dict.fromkeys(
            ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"),
            lambda device=None: gpu.memory - gpu.free_memory(),
        ),
        "Event": Event,
        "Stream": Stream,
        **dict.fromkeys(("current_stream", "default_stream"), _returning(Stream())),
        "stream": _returning(nullcontext()),
    }


def _generator_class(gpu: SimulatedGpu) -> type:
    """`torch.Generator`, which also makes generators that say they are on the GPU."""
    real = torch.Generator
    on_gpu = type("Generator", (real,), {"device": gpu.device})

    class GeneratorMeta(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return real() if torch.device(device).type == "cpu" else on_gpu()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    return GeneratorMeta("Generator", (), {})


def _watching_hooks(functions: FunctionMode) -> Any:
    """Activation checkpointing notes each tensor's device in such hooks."""
    init = saved_tensors_hooks.__init__
    return lambda self, pack_hook, unpack_hook: init(
        self, functions.wrapping(pack_hook), functions.wrapping(unpack_hook)
    )


def _storage_mover(gpu: SimulatedGpu) -> Any:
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


def _returning(result: Any) -> Any:
    return lambda *args, **kwargs: result
