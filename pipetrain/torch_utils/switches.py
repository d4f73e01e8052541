"""torch's global flags for threads, determinism, cuDNN and TF32, set while a run computes."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.backends import cuda, cudnn, mkldnn

from pipetrain.api.errors import InputError
from pipetrain.pipeline.plan import Plan
from pipetrain.toolkit import usable_cores
from pipetrain.torch_utils import nested, rng

_NO_SUCH_KERNEL = " does not have a deterministic implementation"
_BENCHMARK_IS_OFF = (
    "torch.backends.cudnn.benchmark is turned off for this run, so that its results repeat. Set "
    "run.cudnn_benchmark = true to allow it, or false to do without this warning."
)


class NoDeterministicKernel(InputError):
    """`run.deterministic` is set, and torch has no deterministic kernel for an operation."""

    kernel = ""


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


def _attribute(owner: Any, name: str) -> _Switch:
    return _Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _legacy(switch: _Switch, default: Any) -> _Switch:
    """torch refuses to read a legacy flag once only its newer form has been set."""

    def read() -> Any:
        with suppress(RuntimeError):
            return switch.read()
        return default

    return _Switch(read, switch.write)


_ALGORITHMS = _Switch(
    lambda: (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    ),
    lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
)
_THREADS = _Switch(torch.get_num_threads, torch.set_num_threads)


def _thread_count(stated: int | None) -> int:
    """torch counts the machine's cores, even in a container that may use only a few of them."""
    if stated or os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        return stated or torch.get_num_threads()
    return min(torch.get_num_threads(), usable_cores())


def _tf32(allowed: bool) -> dict[_Switch, Any]:
    """Libraries read either of torch's two sets of TF32 flags. A legacy flag also sets the new."""
    matmul = _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    kernels: Any = (cuda.matmul, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined]
    on_cpu = _attribute(mkldnn.matmul, "fp32_precision")  # type: ignore[attr-defined]
    return {
        _legacy(matmul, "highest"): "high" if allowed else "highest",
        _legacy(_attribute(cudnn, "allow_tf32"), True): allowed,
        **{
            _attribute(kernel, "fp32_precision"): "tf32" if allowed else "ieee"
            for kernel in kernels
        },
        on_cpu: "none",
    }


def _cudnn(may_vary: bool) -> dict[_Switch, Any]:
    """cuDNN's fastest algorithms may give different results from one seed."""
    return {
        _attribute(cudnn, "benchmark"): may_vary,
        _attribute(cudnn, "deterministic"): not may_vary,
    }


class TorchSwitches:
    """A run's values of the flags. A flag that the run does not need is never touched."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        run = plan.run
        self._values: dict[_Switch, Any] = {}
        self._stated: dict[_Switch, Any] = {}
        """cuDNN's flags, if the pipeline states them. They override what a factory sets."""
        if (threads := _thread_count(run.threads)) != torch.get_num_threads():
            self._values[_THREADS] = threads
        if device.type == "cuda":
            cudnn_values = _cudnn(may_vary=bool(run.cudnn_benchmark) and not run.deterministic)
            self._values |= cudnn_values | ({} if run.tf32 is None else _tf32(run.tf32))
            if run.deterministic or run.cudnn_benchmark is not None:
                self._stated = cudnn_values
            elif cudnn.benchmark:
                logging.getLogger(__name__).warning(_BENCHMARK_IS_OFF)
        if run.deterministic:
            self._values[_ALGORITHMS] = (True, False)

    @contextmanager
    def applied(self, trained: Collection[nn.Module] = ()) -> Iterator[None]:
        """Set the flags for the block. What a component sets in it holds for this run alone."""
        is_strict, outer = self._plan.run.deterministic, self._read()
        with ExitStack() as stack:
            stack.callback(_write, outer)
            _write(self._values)
            if self._device.type == "cuda":
                # Handing each backward pass to the device's own thread slows a small model.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(_backward_through_frozen_rnns(trained))
                if is_strict:
                    stack.enter_context(rng.repeatable_rnn_dropout(trained, self._device))
            try:
                yield
            except RuntimeError as error:
                kernel, found, _ = str(error).partition(_NO_SUCH_KERNEL)
                if not (found and is_strict):
                    raise
                refusal = NoDeterministicKernel(
                    f"{self._plan.locate('run.deterministic')}: torch has no deterministic form of "
                    f"{kernel}; do without that operation, or without this setting"
                )
                refusal.kernel = kernel
                raise refusal from error
            self._values = self._read() | self._stated

    def _read(self) -> dict[_Switch, Any]:
        return {switch: switch.read() for switch in self._values}


@contextmanager
def _backward_through_frozen_rnns(models: Iterable[nn.Module]) -> Iterator[None]:
    """cuDNN has no backward pass for an RNN in evaluation mode, so such a call goes without it."""
    with ExitStack() as hooks:
        for layer in (module for model in models for module in model.modules()):
            if isinstance(layer, nn.RNNBase) and cudnn.enabled and not layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(_cudnn_unless_backward))
                hooks.enter_context(layer.register_forward_hook(_enable_cudnn, always_call=True))
        yield


def _cudnn_unless_backward(layer: nn.Module, inputs: Any) -> None:
    cudnn.enabled = layer.training or not any(
        tensor.requires_grad for tensor in nested.tensors_in(inputs)
    )


def _enable_cudnn(*_: Any) -> None:
    cudnn.enabled = True


def _write(values: dict[_Switch, Any]) -> None:
    for switch, value in values.items():
        switch.write(value)
