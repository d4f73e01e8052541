"""Which of Lightning's hooks a class defines, and which of those are supported."""

import inspect
from importlib import import_module
from typing import Any

from pipetrain import InputError

STEPS = {"train": "training_step", "valid": "validation_step", "test": "test_step"}
_PACKAGES = ("lightning", "pytorch_lightning")
UNSUPPORTED = {
    "configure_callbacks": "use the pipeline's schedules, reporters and savers",
    "on_exception": "catch the exception around the call that trains",
}


def base_of(module: Any) -> type:
    """The `LightningModule` of whichever package the module is written for."""
    kinds = type(module).__mro__
    return next(it for it in kinds if it.__name__ == "LightningModule" and _is_theirs(it))


def package_of(module: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whose classes do not mix."""
    return import_module(base_of(module).__module__.partition(".core")[0])


def is_lightning(value: Any, name: str) -> bool:
    """By name, so that the classes of both of Lightning's packages will do."""
    return any(kind.__name__ == name and _is_theirs(kind) for kind in type(value).__mro__)


def defines(owner: Any, hook: str) -> bool:
    """Whether the user's own code does, and not only Lightning's base class."""
    if hook in vars(owner):
        return True
    first = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), None)
    return first is not None and not _is_theirs(first)


def takes_index(module: Any, step: str) -> bool | None:
    """Whether that step takes the batch's index. None if the module has no such step."""
    if not defines(module, step):
        return None
    parameters = inspect.signature(getattr(module, step)).parameters
    if "dataloader_iter" in parameters:
        raise InputError(f"{step} takes a dataloader_iter, which is not supported")
    takes_any = any(it.kind is it.VAR_POSITIONAL for it in parameters.values())
    return takes_any or len(parameters) > 1


def require_loader_index(module: Any, step: str) -> None:
    """For a step that gets the batches of several loaders."""
    parameters = inspect.signature(getattr(module, step)).parameters.values()
    if not any(it.name == "dataloader_idx" or it.kind is it.VAR_POSITIONAL for it in parameters):
        raise InputError(f"there are several loaders, so {step} needs dataloader_idx")


def refuse_unsupported(owner: Any) -> None:
    found = [f"{hook} ({advice})" for hook, advice in UNSUPPORTED.items() if defines(owner, hook)]
    if found:
        raise InputError(f"{type(owner).__name__} has what is not supported: {'; '.join(found)}")


def _is_theirs(kind: type) -> bool:
    package, _, rest = kind.__module__.partition(".")
    return package in _PACKAGES and "demos" not in rest
