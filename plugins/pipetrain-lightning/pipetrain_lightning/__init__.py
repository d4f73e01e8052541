"""Trains an unchanged LightningModule: its data, its optimizer, and its steps and hooks.

The factories import torch only when they are called, which keeps `pipetrain check` quick.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pipetrain
from pipetrain import Batch, Data, InputError, Metric, MetricMethods, Predicted, RunView, Span, Step
from pipetrain.toolkit import Count
from pipetrain_lightning.rules import LightningRule

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

__all__ = ["fit"]


def fit(
    module: nn.Module,
    train: Any,
    valid: Any = None,
    *,
    out: str | Path,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    resume: bool = False,
    until: Span | str | None = None,
) -> pipetrain.Run:
    """Train `module` in place. `train` is a DataLoader, a LightningDataModule or the module itself.

    The other arguments are those of `pipetrain.train`, as in overrides={"run.length": "5 epochs"}.
    The module ends with its last weights, as after `Trainer.fit`, unless the saver has a `monitor`.
    """
    given = {"train": train, "valid": valid}
    if hasattr(train, "train_dataloader"):
        source = {"ref": "models.main"} if train is module else {"use": lambda: train}
        given = {"source": source, "valid": valid}
    pipeline = {
        "data": {"use": "lightning.data"}
        | {option: value for option, value in given.items() if value is not None},
        "model": module,
        "optimizer": {"use": "lightning.optimizer"},
        "step": {"use": "lightning.steps"},
    }
    if not any(re.fullmatch(r"savers?\..*monitor", key) for key in _keys(overrides or {})):
        pipeline["savers"] = {"checkpoint": {"use": "checkpoint", "use_best": False}}
    return pipetrain.train(pipeline, out=out, overrides=overrides, resume=resume, until=until)


def _keys(overrides: Mapping[str, Any] | Sequence[str]) -> Iterator[str]:
    for key in overrides:
        if isinstance(overrides, Mapping) and isinstance(overrides[key], Mapping):
            yield from (f"{key}.{inner}" for inner in _keys(overrides[key]))
        else:
            yield key.partition("=")[0].strip()


def data(
    run: RunView, *, source: Any = None, train: Any = None, valid: Any = None, test: Any = None
) -> Data:
    """The DataLoaders of `source`, a LightningDataModule or a module, or those given by split.

    Each batch reaches the module whole, as its DataLoader would have given it.
    """
    if (source is None) == (train is None):
        raise InputError("set either `source`, a LightningDataModule, or `train`, a DataLoader")

    import torch.distributed

    from pipetrain_lightning.loaders import Source
    from pipetrain_lightning.trainer import Trainer

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise InputError("a LightningModule in several processes is not supported")
    data_source = Source(source, {"train": train, "valid": valid, "test": test})
    return data_source.load(Trainer(run, data_source))


def optimizer(params: Any, run: RunView) -> Optimizer:
    """The optimizers and schedulers that the module's `configure_optimizers` gives."""
    tables = run.pipeline["optimizers"]
    if len(tables) > 1 or any(table.keys() - {"use"} for table in tables.values()):
        raise InputError("the module configures its optimizer, so write one table with `use` alone")
    if run.pipeline["step"]["use"] != "lightning.steps":
        raise InputError('it needs [step] with use = "lightning.steps", which steps the schedulers')

    from pipetrain_lightning.optimizing import optimizer_for_host
    from pipetrain_lightning.stepping import trainer_of

    return optimizer_for_host(trainer_of(run), run)


def steps(run: RunView, *, accumulate_grad_batches: Count = 1, logger: Any = None) -> Step:
    """Calls the module's training_step, validation_step and test_step, and its hooks.

    Args:
        accumulate_grad_batches: How many batches make one step of the optimizer. Each is a row,
            and counts as a step in `run.length`.
        logger: The module's `self.logger`, or `false` for none. The default is Lightning's, in the
            run's folder. It gets what the module sends it, such as pictures, and not `self.log`.
    """
    from pipetrain_lightning.stepping import Steps
    from pipetrain_lightning.stored_steps import StoredSteps

    if not LightningRule.TRAINER_HOOKS.applies():
        return StoredSteps(Steps(run))
    return Steps(run, logger)


def _restore_models(
    run: RunView, state: Mapping[str, Any], build_data: Callable[[], object]
) -> None:
    from pipetrain_lightning.saving import restore_models

    restore_models(run, state, build_data)


def _predict(
    run: RunView, batches: Iterable[Batch] | None, data_option: Callable[[str], Any]
) -> Iterator[Predicted]:
    from pipetrain_lightning.predicting import predict

    return predict(run, batches, data_option)


# Lightning leaves a layer in evaluation mode if it starts so, whether or not it is frozen.
vars(steps).update(keeps_modes=True, restore_models=_restore_models, predict=_predict)


class Logged(MetricMethods):
    """Lets a saver or a schedule watch what the module logs, by this table's name.

    Args:
        name: What the module logs it as, such as "val/acc". The default is the table's name.
    """

    def __init__(self, *, name: str | None = None, higher_is_better: bool | None = None) -> None:
        self.higher_is_better = higher_is_better

    # The step puts the value into the summary, so there is nothing to do here.
    def update(self, output: Any, target: Any) -> None: ...
    def reset(self) -> None: ...

    def compute(self) -> dict[str, float]:
        return {}


@pipetrain.hookimpl
def pipetrain_data() -> pipetrain.Factories[Data]:
    return {"data": data}


@pipetrain.hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    return {"whole_batches": "pipetrain_lightning.loaders:Source"}


@pipetrain.hookimpl
def pipetrain_optimizers() -> pipetrain.Factories[Optimizer]:
    return {"optimizer": optimizer}


@pipetrain.hookimpl
def pipetrain_steps() -> pipetrain.Factories[Step]:
    return {"steps": steps}


@pipetrain.hookimpl
def pipetrain_metrics() -> pipetrain.Factories[Metric]:
    return {"logged": Logged}
