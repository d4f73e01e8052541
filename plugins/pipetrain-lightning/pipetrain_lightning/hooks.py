"""Which of Lightning's hooks a class overrides, and which of those are supported."""

import inspect
from importlib import import_module
from typing import Any

from pipetrain import InputError

STEP_METHODS = {"train": "training_step", "valid": "validation_step", "test": "test_step"}
_PACKAGES = ("lightning", "pytorch_lightning")
_UNSUPPORTED = {
    "configure_callbacks": "use the pipeline's schedules, reporters and savers",
    "on_exception": "catch the exception around the call that trains",
}


def base_of(module: Any) -> type:
    """The `LightningModule` of whichever package the module is written for."""
    classes = type(module).__mro__
    return next(
        cls for cls in classes if cls.__name__ == "LightningModule" and _is_lightning_class(cls)
    )


def package_of(module: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whose classes do not mix."""
    return import_module(base_of(module).__module__.partition(".core")[0])


def is_lightning(value: Any, name: str) -> bool:
    """`isinstance` for Lightning's class `name`, from `lightning` or `pytorch_lightning`."""
    return any(cls.__name__ == name and _is_lightning_class(cls) for cls in type(value).__mro__)


def overrides_hook(owner: Any, hook: str) -> bool:
    """Whether the user's code defines the hook, and not only Lightning's base class."""
    if hook in vars(owner):
        return True
    first = next((cls for cls in type(owner).__mro__ if hook in vars(cls)), None)
    return first is not None and not _is_lightning_class(first)


def takes_batch_idx(module: Any, step: str) -> bool | None:
    """Whether that step takes the batch's index. None if the module has no such step."""
    if not overrides_hook(module, step):
        return None
    parameters = inspect.signature(getattr(module, step)).parameters
    if "dataloader_iter" in parameters:
        raise InputError(f"{step} takes a dataloader_iter, which is not supported")
    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
    return takes_any or len(parameters) > 1


def require_dataloader_idx(module: Any, step: str) -> None:
    """Refuses a step that gets the batches of several loaders and cannot tell them apart."""
    parameters = inspect.signature(getattr(module, step)).parameters.values()
    if not any(
        parameter.name == "dataloader_idx" or parameter.kind is parameter.VAR_POSITIONAL
        for parameter in parameters
    ):
        raise InputError(f"there are several loaders, so {step} needs dataloader_idx")


def refuse_unsupported(owner: Any) -> None:
    found = [
        f"{hook} ({advice})" for hook, advice in _UNSUPPORTED.items() if overrides_hook(owner, hook)
    ]
    if found:
        raise InputError(f"{type(owner).__name__} has what is not supported: {'; '.join(found)}")


def _is_lightning_class(cls: type) -> bool:
    package, _, rest = cls.__module__.partition(".")
    return package in _PACKAGES and "demos" not in rest
