"""Saves and restores a module's state besides its weights: attributes, hparams and hooks."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from pipetrain import RunView
from pipetrain_lightning.hooks import base_of, overrides_hook
from pipetrain_lightning.trainer import Trainer
from pipetrain_lightning.trainer_attributes import NeedsData, module_of


def attributes_of(module: Any) -> dict[str, Any]:
    """The module's plain attributes, such as a list of outputs that a stop left half full."""
    builtin = _lightning_attributes(base_of(module))
    return {
        name: value
        for name, value in vars(module).items()
        if name not in builtin and _is_plain(value)
    }


def settings_of(run: RunView) -> dict[str, Any]:
    """The module's `hparams`, which a hook may change, and the options that it was built with."""
    hparams = module_of(run).hparams
    items = hparams.items() if isinstance(hparams, dict) else ()  # Reading OmegaConf's may fail.
    return {
        "hparams": {name: value for name, value in items if _is_plain(value)},
        "options": _options(run),
    }


def load_attributes(run: RunView, state: Mapping[str, Any]) -> None:
    """Restores attributes and hparams, except those whose option has changed, as for `predict`."""
    module, options = module_of(run), _options(run)
    saved_options = state.get("options", options)
    changed = {name for name in options if options[name] != saved_options.get(name)}
    vars(module).update(
        {key: value for key, value in state["attributes"].items() if key not in changed}
    )
    for name, value in state.get("hparams", {}).items():
        if name not in changed:
            module.hparams[name] = value


def _options(run: RunView) -> dict[str, str]:
    [table] = run.pipeline["models"].values()
    return {name: repr(value) for name, value in table.items() if _is_plain(value)}


def on_save(trainer: Trainer) -> dict[str, Any] | None:
    """What `on_save_checkpoint` adds to a checkpoint like Lightning's, or changes in it."""
    module = trainer.lightning_module
    if not (
        overrides_hook(module, "on_save_checkpoint") or overrides_hook(module, "on_load_checkpoint")
    ):
        return None
    checkpoint = _checkpoint(trainer)
    given = {key: (value, _entry_ids(value)) for key, value in checkpoint.items()}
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
        or _entry_ids(value) != given[key][1]
    }


def on_load(trainer: Trainer, added: Mapping[str, Any] | None, **entries: Any) -> None:
    if added is not None:
        with trainer.attached():
            trainer.lightning_module.on_load_checkpoint(
                _checkpoint(trainer) | entries | dict(added)
            )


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
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
    } | ({"hyper_parameters": dict(module.hparams)} if module.hparams else {})


def _entry_ids(value: Any) -> Any:
    return {key: id(item) for key, item in value.items()} if isinstance(value, dict) else None


@cache
def _lightning_attributes(base: type) -> set[str]:
    return {*vars(base()), "_hparams", "_hparams_initial", "_hparams_name"}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict, set, deque):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, str, Tensor)
