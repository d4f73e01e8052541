"""Reads what `configure_optimizers` gives, and steps its schedulers when Lightning would."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipetrain import InputError, RunView
from pipetrain_lightning.hooks import defines, refuse_unsupported
from pipetrain_lightning.trainer import Trainer

# These leave the learning rate alone.
_FIT_BESIDE_SCHEDULERS = ("early_stop", "converged", "ema", "freeze")


@dataclass
class Scheduling:
    """One scheduler, with Lightning's keys and their defaults."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    name: str | None = None
    reduce_on_plateau: bool = False

    def step(self, module: Any, logged: Mapping[str, Any]) -> None:
        value = None
        if self.reduce_on_plateau and (value := logged.get(str(self.monitor))) is None:
            if self.strict:
                known = ", ".join(logged) or "nothing"
                raise InputError(
                    f'a scheduler watches "{self.monitor}", but the module logs {known}'
                )
            return
        module.lr_scheduler_step(self.scheduler, value)


def set_up(trainer: Trainer) -> None:
    """The hooks that come before the optimizer. The data has called those of its own source."""
    module = trainer.lightning_module
    refuse_unsupported(module)
    before = set(module.state_dict())
    if trainer.source is not module:
        with trainer.attached(_no_logging):
            module.prepare_data()
            module.setup(stage="fit")
    if set(module.state_dict()) != before:
        raise InputError("the module adds layers in setup, which is not supported; use __init__")


def configure(run: RunView) -> Optimizer:
    trainer = Trainer(run)
    set_up(trainer)
    if not defines(trainer.lightning_module, "configure_optimizers"):
        raise InputError("the module defines no configure_optimizers")
    with trainer.attached(_no_logging):
        optimizer, schedulings = _read(trainer.lightning_module.configure_optimizers())
    for name, table in run.pipeline.get("schedules", {}).items() if schedulings else ():
        if table["use"] not in _FIT_BESIDE_SCHEDULERS:
            raise InputError(f"schedules.{name} would undo the module's own scheduler; remove one")
    vars(optimizer)["lightning_schedulings"] = schedulings
    return optimizer


def _no_logging(name: str, *_: Any, **__: Any) -> NoReturn:
    raise InputError(f'the module logs "{name}" before training has begun')


def _read(given: Any) -> tuple[Optimizer, list[Scheduling]]:
    monitor, schedulers = None, []
    if isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[0], list):
        given, schedulers = given[0], given[1] if isinstance(given[1], list) else [given[1]]
    if isinstance(given, list | tuple) and len(given) == 1:
        (given,) = given
    if isinstance(given, Mapping):
        _refuse_unknown(given, {"optimizer", "lr_scheduler", "monitor"})
        schedulers = [given["lr_scheduler"]] if "lr_scheduler" in given else []
        given, monitor = given.get("optimizer"), given.get("monitor")
    if not isinstance(given, Optimizer):
        several = isinstance(given, list | tuple)
        found = f"{len(given)} optimizers" if several else f"a {type(given).__name__}"
        raise InputError(f"configure_optimizers gave {found}, and one optimizer is supported")
    return given, [_scheduling(each, monitor) for each in schedulers]


def _scheduling(given: Any, monitor: str | None) -> Scheduling:
    table = given if isinstance(given, Mapping) else {"scheduler": given}
    _refuse_unknown(table, {each.name for each in fields(Scheduling)})
    is_plateau = isinstance(table.get("scheduler"), ReduceLROnPlateau)
    found = Scheduling(
        **{"scheduler": None, "monitor": monitor, "reduce_on_plateau": is_plateau, **table}
    )
    if not hasattr(found.scheduler, "state_dict") or found.interval not in ("step", "epoch"):
        raise InputError('a scheduler needs a state_dict, and an interval of "step" or "epoch"')
    if found.reduce_on_plateau and (found.monitor is None or found.interval == "step"):
        raise InputError('ReduceLROnPlateau needs a "monitor", and is supported by epoch alone')
    return found


def _refuse_unknown(table: Mapping[str, Any], known: set[str]) -> None:
    if unknown := sorted(table.keys() - known):
        raise InputError(
            f'configure_optimizers gave the key "{unknown[0]}", which is not supported'
        )
