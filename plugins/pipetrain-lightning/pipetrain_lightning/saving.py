"""What a checkpoint holds of a module besides its weights, and how that comes back."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from pipetrain import RunView
from pipetrain_lightning.hooks import base_of, defines
from pipetrain_lightning.trainer import NeedsData, Trainer, module_of


def attributes_of(module: Any) -> dict[str, Any]:
    """Modules gather a pass's outputs in lists, and a stop may come in the middle of one."""
    theirs = _their_attributes(base_of(module))
    return {name: it for name, it in vars(module).items() if name not in theirs and _is_plain(it)}


def settings_of(run: RunView) -> dict[str, Any]:
    """The module's `hparams`, which a hook may change, and the options that it was built with."""
    held = module_of(run).hparams
    hparams = held.items() if isinstance(held, dict) else ()  # Reading OmegaConf's may fail.
    return {
        "hparams": {name: it for name, it in hparams if _is_plain(it)},
        "options": _options(run),
    }


def load_attributes(run: RunView, state: Mapping[str, Any]) -> None:
    """An option that is set anew, as for `predict`, wins over what is saved under its name."""
    module, now = module_of(run), _options(run)
    then = state.get("options", now)
    changed = {name for name in now if now[name] != then.get(name)}
    vars(module).update({key: it for key, it in state["attributes"].items() if key not in changed})
    for name, value in state.get("hparams", {}).items():
        if name not in changed:
            module.hparams[name] = value


def _options(run: RunView) -> dict[str, str]:
    [table] = run.pipeline["models"].values()
    return {name: repr(value) for name, value in table.items() if _is_plain(value)}


def on_save(trainer: Trainer) -> dict[str, Any] | None:
    """What `on_save_checkpoint` adds to a checkpoint like Lightning's, or changes in it."""
    module = trainer.lightning_module
    if not (defines(module, "on_save_checkpoint") or defines(module, "on_load_checkpoint")):
        return None
    checkpoint = _checkpoint(trainer)
    given = {key: (value, _shallow(value)) for key, value in checkpoint.items()}
    try:
        with trainer.attached():
            module.on_save_checkpoint(checkpoint)
    except Exception:
        if trainer.global_step:
            raise
        return None  # Lightning never saves before the first step, so a module need not allow it.
    return {
        key: value
        for key, value in checkpoint.items()
        if key in ("epoch", "global_step")
        or key not in given
        or value is not given[key][0]
        or _shallow(value) != given[key][1]
    }


def on_load(trainer: Trainer, added: Mapping[str, Any] | None, **own: Any) -> None:
    if added is not None:
        with trainer.attached():
            trainer.lightning_module.on_load_checkpoint(_checkpoint(trainer) | own | dict(added))


def restore_models(
    run: RunView, state: Mapping[str, Any], build_data: Callable[[], object]
) -> None:
    """Calls only the hooks that made layers in training, since `setup` may well load data."""
    if "global_step" not in state:  # A run from before version 3 is rebuilt from its weights alone.
        return
    trainer = Trainer(run, None)
    module, hooks = trainer.lightning_module, state["layer_hooks"]
    try:
        with trainer.outside_loop("fit"):
            for hook in hooks:
                getattr(module, hook)(**({"stage": "fit"} if hook == "setup" else {}))
    except NeedsData:
        build_data()
        trainer = module.trainer
        trainer.start_training()
    module.to(run.device)
    trainer.global_step = state["global_step"]
    trainer.current_epoch = state["epoch"]  # As in the test.
    load_attributes(run, state)

    def before_weights(_: Any, weights: Mapping[str, Any], *__: Any) -> None:
        handle.remove()
        on_load(trainer, state["checkpoint"], state_dict=dict(weights))

    handle = module.register_load_state_dict_pre_hook(before_weights)


def _checkpoint(trainer: Trainer) -> dict[str, Any]:
    module = trainer.lightning_module
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": trainer.package.__version__,
        "state_dict": module.state_dict(),
        "callbacks": {},
        "optimizer_states": [each.state_dict() for each in trainer.optimizers],
        "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
    } | ({"hyper_parameters": dict(module.hparams)} if module.hparams else {})


def _shallow(value: Any) -> Any:
    return {key: id(each) for key, each in value.items()} if isinstance(value, dict) else None


@cache
def _their_attributes(base: type) -> set[str]:
    return {*vars(base()), "_hparams", "_hparams_initial", "_hparams_name"}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict, set, deque):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, str, Tensor)
