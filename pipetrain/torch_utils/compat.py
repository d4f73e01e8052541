"""Every use of a name that torch keeps private. Each has a fallback that costs only speed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

MODULE_CONTAINERS = ("_modules", "_buffers", "_parameters")
"""The attributes in which a module keeps its parts. Used only to shorten paths in messages."""

_optimizers = import_module("torch.optim.optimizer")
_CAPTURE_CHECK = "_accelerator_graph_capture_health_check"


def step_optimizer(optimizer: Optimizer) -> None:
    """`optimizer.step()`, without two overheads that cost a small model a quarter of its time.

    One is torch's wrapper for hooks and the profiler, which is skipped while neither is in use.
    The other is its check for CUDA graph capture, which looks for a driver in every step.
    """
    attributes, unwrapped = vars(optimizer), _unwrapped_step(optimizer)
    attributes[_CAPTURE_CHECK] = _no_op
    try:
        if unwrapped is None:
            optimizer.step()
        else:
            attributes["_opt_called"] = True  # All that a torch scheduler's own wrapper does.
            unwrapped(optimizer)
    finally:
        del attributes[_CAPTURE_CHECK]


def _unwrapped_step(optimizer: Optimizer) -> Any:
    wrapped: Any = type(optimizer).step
    replacement = vars(optimizer).get("step")
    try:
        needs_wrapper = (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _optimizers._global_optimizer_pre_hooks
            or _optimizers._global_optimizer_post_hooks
            or (replacement and not _is_scheduler_wrapper(replacement, wrapped))
            or not wrapped.__module__.startswith("torch.optim.")
            or torch._C._autograd._profiler_enabled()
        )
        return None if needs_wrapper else wrapped.__wrapped__
    except AttributeError:
        return None


def _is_scheduler_wrapper(replacement: Any, step: Any) -> bool:
    return bool(replacement._wrapped_by_lr_sched and replacement.__wrapped__ is step)


def _no_op() -> None:
    pass


def compile_in_place(model: nn.Module, mode: str | None) -> None:
    """As `model.compile()`, which keeps the state dict's keys."""
    call = getattr(model, "_call_impl", None)
    if call is None or not type(model).forward.__module__.startswith("torch."):
        model.compile(mode=mode)
        return

    # torch 2.11 starts no graph in its own code, so it would leave an `nn.Sequential` eager.
    def call_model(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    model._compiled_call_impl = torch.compile(call_model, mode=mode)


@contextmanager
def wrap_calls(module: nn.Module, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Route the module's calls through `wrap(call)`. Unlike a hook, no compiler or copy sees it."""
    compiled = getattr(module, "_compiled_call_impl", None)
    module._compiled_call_impl = wrap(compiled or getattr(module, "_call_impl", module.forward))
    try:
        yield
    finally:
        module._compiled_call_impl = compiled


@contextmanager
def unchecked_distributions() -> Iterator[None]:
    """torch's distributions look at the values of their arguments, which no trace can follow."""
    was_on = getattr(Distribution, "_validate_args", True)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_on)


def shut_down_workers(iterator: Any) -> None:
    """Dropping a DataLoader's iterator does this too, but a traceback may be keeping it alive."""
    for method in ("_shutdown_workers", "__del__"):
        if hasattr(iterator, method):
            getattr(iterator, method)()
            return


def version_counter(tensor: torch.Tensor) -> int:
    """The tensor's version counter, which in-place operations raise. 0 if it has none."""
    with suppress(AttributeError, RuntimeError):
        return int(tensor._version)
    return 0


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its state dict leaves out."""
    with suppress(AttributeError):
        return set(module._non_persistent_buffers_set)
    return {name for name, _ in module.named_buffers(recurse=False)} - set(module.state_dict())


def autograd_nodes(loss: torch.Tensor) -> set[Any] | None:
    """The nodes of a loss's graph. None if one may hide more, as a reentrant checkpoint's does."""
    custom_function = getattr(torch.autograd.function, "BackwardCFunction", object)
    reached, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            if isinstance(node, custom_function):
                return None
            reached.add(node)
            waiting += [source for source, _ in node.next_functions]
    return reached


def exclude_from_ddp(module: nn.Module, buffers: list[str]) -> bool:
    """Ask DistributedDataParallel not to broadcast these. False if it cannot be asked."""
    exclude = getattr(DistributedDataParallel, "_set_params_and_buffers_to_ignore_for_model", None)
    if exclude is not None:
        # The method itself would also mark the caller's own tensors.
        module._ddp_params_and_buffers_to_ignore = buffers  # type: ignore[assignment]
    return exclude is not None


# The rest is for the simulated GPU of `pipetrain.testing`. Training needs none of it.

CUDA_HAS_STARTED = "_initialized"
"""Until `torch.cuda` has this set, activation checkpointing leaves its generator alone."""


def intercept_kernels(
    run: Callable[[Any, Any, dict[str, Any]], Any],
) -> AbstractContextManager[Any]:
    """A dispatch mode that calls `run(operator, args, kwargs)` in place of every kernel."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError as error:
        raise RuntimeError(f"no GPU can be simulated with torch {torch.__version__}") from error

    # torch would import this at the first kernel, and it keeps the functions that it finds then.
    import_compiler()

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with _without_torch_function():
                return run(op, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The storage, bypassing modes and subclasses. A sparse tensor gives that of its values."""
    with _without_torch_function(), suppress(RuntimeError):
        if tensor.layout == torch.strided:
            return tensor.untyped_storage()
        with getattr(torch._C, "_DisableTorchDispatch", nullcontext)():
            return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()
    return None


def wrap_backward(wrap: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Wraps the function that runs every backward pass."""
    return _patched(torch.autograd, "_engine_run_backward", wrap)


def patch_device_grouping(
    device_of: Callable[[torch.Tensor], torch.device],
) -> AbstractContextManager[Any]:
    """Optimizers and clipping ask torch's C++ for their tensors' devices. This answers instead."""

    def wrap(group: Any) -> Any:
        return lambda *args: {
            (device_of(lists[0][0]), dtype): (lists, indices)
            for (_, dtype), (lists, indices) in group(*args).items()
        }

    return _patched(torch._C, "_group_tensors_by_device_and_dtype", wrap)


def _without_torch_function() -> AbstractContextManager[Any]:
    return getattr(torch._C, "DisableTorchFunction", nullcontext)()


def _patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    from unittest.mock import patch

    found = getattr(owner, name, None)
    return nullcontext() if found is None else patch.object(owner, name, wrap(found))


def import_compiler() -> None:
    """Import torch._dynamo, which takes seconds. torch would do so when an optimizer is made."""
    with suppress(ImportError):
        import_module("torch._dynamo")
