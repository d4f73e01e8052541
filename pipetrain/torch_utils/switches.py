"""torch's global switches for threads, determinism, cuDNN and TF32, set while a run computes."""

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
    """`run.deterministic` is set, and torch cannot keep to it."""

    kernel = ""


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


def _attribute(owner: Any, name: str) -> _Switch:
    return _Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _older(switch: _Switch, default: Any) -> _Switch:
    """torch refuses to read these once only their newer forms have been set."""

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
    """Libraries read either of torch's two sets of switches. The older also write the newer."""
    matmul = _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    kernels: Any = (cuda.matmul, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined]
    on_cpu = _attribute(mkldnn.matmul, "fp32_precision")  # type: ignore[attr-defined]
    return {
        _older(matmul, "highest"): "high" if allowed else "highest",
        _older(_attribute(cudnn, "allow_tf32"), True): allowed,
        **{_attribute(each, "fp32_precision"): "tf32" if allowed else "ieee" for each in kernels},
        on_cpu: "none",
    }


def _cudnn(may_vary: bool) -> dict[_Switch, Any]:
    """Its fastest algorithms may give one seed several results."""
    return {
        _attribute(cudnn, "benchmark"): may_vary,
        _attribute(cudnn, "deterministic"): not may_vary,
    }


class TorchSwitches:
    """A run's values of the switches. Those that it has no opinion on are never touched."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        run = plan.run
        self._values: dict[_Switch, Any] = {}
        self._stated: dict[_Switch, Any] = {}
        """cuDNN's, if the pipeline has decided them. They outrank what a factory sets."""
        if (threads := _thread_count(run.threads)) != torch.get_num_threads():
            self._values[_THREADS] = threads
        if device.type == "cuda":
            of_cudnn = _cudnn(may_vary=bool(run.cudnn_benchmark) and not run.deterministic)
            self._values |= of_cudnn | ({} if run.tf32 is None else _tf32(run.tf32))
            if run.deterministic or run.cudnn_benchmark is not None:
                self._stated = of_cudnn
            elif cudnn.benchmark:
                logging.getLogger(__name__).warning(_BENCHMARK_IS_OFF)
        if run.deterministic:
            self._values[_ALGORITHMS] = (True, False)

    @contextmanager
    def applied(self, trained: Collection[nn.Module] = ()) -> Iterator[None]:
        """What a component sets meanwhile, such as `cudnn.benchmark`, holds for this run alone."""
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
    rnns = [it for model in models for it in model.modules() if isinstance(it, nn.RNNBase)]
    with ExitStack() as hooks:
        for layer in (each for each in rnns if cudnn.enabled and not each.training):
            hooks.enter_context(layer.register_forward_pre_hook(_cudnn_unless_backward))
            hooks.enter_context(layer.register_forward_hook(_cudnn_again, always_call=True))
        yield


def _cudnn_unless_backward(layer: nn.Module, inputs: Any) -> None:
    cudnn.enabled = layer.training or not any(it.requires_grad for it in nested.tensors_in(inputs))


def _cudnn_again(*_: Any) -> None:
    cudnn.enabled = True


def _write(values: dict[_Switch, Any]) -> None:
    for switch, value in values.items():
        switch.write(value)
