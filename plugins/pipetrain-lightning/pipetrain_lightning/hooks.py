"""Which of Lightning's hooks a class defines, and which of those are supported."""

from typing import Any

from pipetrain import InputError

_PACKAGES = ("lightning", "pytorch_lightning")
_CLIP = "set run.clip_norm"
_STATE = "attributes that hold tensors, numbers, lists and dicts are saved without it"
_TRANSFER = "use on_after_batch_transfer"
_IN_THE_STEP = "pipetrain runs the backward pass and the optimizer itself"
_MODES = "pipetrain switches between training and evaluation itself"
UNSUPPORTED = {
    **dict.fromkeys(
        ("on_before_zero_grad", "on_before_backward", "on_after_backward"), _IN_THE_STEP
    ),
    **dict.fromkeys(("on_before_optimizer_step", "backward", "optimizer_step"), _IN_THE_STEP),
    "optimizer_zero_grad": _IN_THE_STEP,
    **dict.fromkeys(("configure_gradient_clipping", "clip_gradients"), _CLIP),
    **dict.fromkeys(("on_save_checkpoint", "on_load_checkpoint"), _STATE),
    **dict.fromkeys(("on_before_batch_transfer", "transfer_batch_to_device"), _TRANSFER),
    **dict.fromkeys(("on_validation_model_eval", "on_validation_model_train"), _MODES),
    **dict.fromkeys(("on_test_model_eval", "on_test_model_train"), _MODES),
    "on_validation_model_zero_grad": _IN_THE_STEP,
    **dict.fromkeys(("configure_model", "configure_sharded_model"), "build the layers in __init__"),
    "configure_callbacks": "use the pipeline's schedules, reporters and savers",
    "on_exception": "catch the exception around the call that trains",
}


def is_lightning(value: Any, name: str) -> bool:
    """By name, so that the classes of both of Lightning's packages will do."""
    return any(kind.__name__ == name and _is_theirs(kind) for kind in type(value).__mro__)


def defines(owner: Any, hook: str) -> bool:
    """Whether the user's own code does, and not only Lightning's base class."""
    if hook in vars(owner):
        return True
    first = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), None)
    return first is not None and not _is_theirs(first)


def refuse_unsupported(owner: Any) -> None:
    found = [f"{hook} ({advice})" for hook, advice in UNSUPPORTED.items() if defines(owner, hook)]
    if not getattr(owner, "automatic_optimization", True):
        found.append("manual optimisation (write a pipetrain step, which may update several times)")
    if found:
        raise InputError(f"{type(owner).__name__} has what is not supported: {'; '.join(found)}")


def _is_theirs(kind: type) -> bool:
    package, _, rest = kind.__module__.partition(".")
    return package in _PACKAGES and "demos" not in rest
