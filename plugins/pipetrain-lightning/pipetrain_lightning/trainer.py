"""What a module finds as `self.trainer`, and the swap that puts it there for a call."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from pipetrain import InputError, RunView, Span
from pipetrain_lightning.hooks import is_lightning
from pipetrain_lightning.loaders import Source

_EPOCH = Span("1 epoch")
# A module may set these to steer Lightning, and here nothing would happen.
_SETTINGS = {
    *("should_stop", "accumulate_grad_batches", "gradient_clip_val", "val_check_interval"),
    *("check_val_every_n_epoch", "limit_train_batches", "limit_val_batches"),
}


def module_of(run: RunView) -> Any:
    models = list(run.models.values())
    if len(models) != 1 or not is_lightning(models[0], "LightningModule"):
        raise InputError("it takes one model, which is a LightningModule")
    return models[0]


class Trainer:
    """Answers the questions that modules usually ask. Any other is refused by name."""

    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    is_global_zero = True
    sanity_checking = predicting = fast_dev_run = False
    logger = progress_bar_callback = None
    loggers: Sequence[Any] = ()
    lr_scheduler_configs: Sequence[Any] = ()

    def __init__(self, run: RunView) -> None:
        source = run.data.preprocess
        if not isinstance(source, Source):
            raise InputError('it needs [data] with use = "lightning.data"')
        self._run, self.lightning_module = run, module_of(run)
        self.datamodule = None if source.owner is self.lightning_module else source.owner
        self.source, self.train_dataloader = source.owner, source.train
        self.split, self.current_epoch, self.global_step = "train", 0, 0
        self._parts = [
            it for it in self.lightning_module.modules() if is_lightning(it, "LightningModule")
        ]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError(f"the module uses trainer.{name}, which is not supported")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            raise InputError(f"the module sets trainer.{name}, which is not supported")
        super().__setattr__(name, value)

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def validating(self) -> bool:
        return self.split == "valid"

    @property
    def testing(self) -> bool:
        return self.split == "test"

    @property
    def optimizers(self) -> list[Any]:
        return list(self._run.optimizers.values())

    @property
    def num_training_batches(self) -> float:
        return self._run.steps_in(_EPOCH) or math.inf

    @property
    def estimated_stepping_batches(self) -> int:
        if (steps := self._run.steps_in(self._run.length)) is None:
            raise InputError("the module asks for the number of steps; give run.length in steps")
        return steps

    @property
    def max_steps(self) -> int:
        return -1 if self._run.length.unit == "epochs" else self.estimated_stepping_batches

    @property
    def max_epochs(self) -> int:
        if self._run.length.unit != "epochs":
            raise InputError("the module asks for trainer.max_epochs; give run.length in epochs")
        return math.ceil(self._run.length.count)

    @contextmanager
    def attached(self, log: Callable[..., None]) -> Iterator[None]:
        """Only for the block, so that the module can be copied, or go back to Lightning."""
        swapped: Mapping[str, Any] = {"log": log, "optimizers": lambda *_, **__: self.optimizers[0]}
        before = [vars(part)["_trainer"] for part in self._parts]
        for part in self._parts:
            vars(part).update(swapped, _trainer=self)
        try:
            yield
        finally:
            for part, trainer in zip(self._parts, before, strict=True):
                vars(part)["_trainer"] = trainer
                for name in swapped:
                    del vars(part)[name]
