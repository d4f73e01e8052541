"""The step, which calls a module's own steps and its hooks in Lightning's order."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain import Batch, InputError, Outcome, RunView, Span, Update
from pipetrain.toolkit import reading_version
from pipetrain_lightning.hooks import defines
from pipetrain_lightning.logbook import Logbook
from pipetrain_lightning.optimizing import Scheduling, set_up
from pipetrain_lightning.trainer import Trainer

_EPOCH = Span("1 epoch")
_STEPS = {"train": "training_step", "valid": "validation_step", "test": "test_step"}
_WORDS = {"train": "train", "valid": "validation", "test": "test"}


class Steps:
    """Its state has the schedulers', the logbook's, and the module's own plain attributes."""

    def __init__(self, run: RunView) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise InputError("a LightningModule in several processes is not supported")
        if run.losses or len(run.optimizers) > 1:
            raise InputError(
                "the module computes its own loss; give no [loss], and one [optimizer]"
            )
        self._run, self._trainer = run, Trainer(run)
        self._module = module = self._trainer.lightning_module
        (optimizer,) = run.optimizers.values()
        schedulings = getattr(optimizer, "lightning_schedulings", None)
        if schedulings is None:
            set_up(self._trainer)
            run.log(
                "The pipeline's [optimizer] is used, and not the module's configure_optimizers."
            )
        self._schedulings: list[Scheduling] = schedulings or []
        self._trainer.lr_scheduler_configs = self._schedulings
        self._waiting: list[int] = []
        """The places of the schedulers that are due, and wait for a validation."""
        self._takes_index = {split: self._check_step(split) for split in run.data.sizes}
        watched = [each.monitor for each in self._schedulings if each.monitor]
        self._book = Logbook(module, watched, run.pipeline.get("metrics", {}).keys())
        owners = (self._trainer.datamodule, module)
        self._moves = next(
            (it for it in owners if it and defines(it, "on_after_batch_transfer")), None
        )
        self._has_batch_hooks = any(
            defines(module, f"on_{word}_batch_{end}")
            for word in _WORDS.values()
            for end in ("start", "end")
        )
        # Before a checkpoint is loaded, so that on a resume they cannot undo what it holds.
        with self._in("train"):
            module.on_fit_start()
            module.on_train_start()

    def _check_step(self, split: str) -> bool | None:
        """Whether the split's step takes the batch's index. None if the module has no such step."""
        if not defines(self._module, name := _STEPS[split]):
            if split == "train":
                raise InputError("the module defines no training_step")
            self._run.log(f"The module has no {name}, so the {split} split gets no scores.")
            return None
        parameters = inspect.signature(getattr(self._module, name)).parameters
        if "dataloader_iter" in parameters:
            raise InputError(f"{name} takes a dataloader_iter, which is not supported")
        return len(parameters) > 1

    @contextmanager
    def _in(self, split: str, is_new_step: bool = False) -> Iterator[None]:
        run, trainer = self._run, self._trainer
        trainer.split = self._book.split = split
        trainer.global_step = run.step
        trainer.current_epoch = int(run.passed(_EPOCH)) if is_new_step else run.epoch - 1
        with trainer.attached(self._book.log):
            yield

    def __call__(self, batch: Batch, update: Update) -> None:
        split, index, module = update.split, update.index, self._module
        if self._takes_index[split] is None:
            return
        word, step = _WORDS[split], getattr(module, _STEPS[split])
        returned = None

        def objective(part: Batch) -> Outcome:
            nonlocal returned
            self._book.size, self._book.loss = part.size, None
            given = (
                part.input
                if self._moves is None
                else self._moves.on_after_batch_transfer(part.input, 0)
            )
            returned = step(given, index) if self._takes_index[split] else step(given)
            self._book.size = None
            return Outcome(self._losses(returned, split))

        with self._in(split, update.training):
            if index == 0:
                self._begin_pass(split)
            if (
                self._has_batch_hooks
                and getattr(module, f"on_{word}_batch_start")(batch.input, index) == -1
            ):
                raise InputError("ending an epoch from on_train_batch_start is not supported")
            update(objective)
            if update.training:
                self._trainer.global_step += 1
                for each in self._schedulings:
                    if each.interval == "step" and (index + 1) % each.frequency == 0:
                        each.step(module, self._book.latest)
            if self._has_batch_hooks:
                if split == "train" and isinstance(returned, Tensor):
                    returned = {"loss": returned.detach()}
                getattr(module, f"on_{word}_batch_end")(returned, batch.input, index)

    def _losses(self, returned: Any, split: str) -> dict[str, Tensor]:
        loss = returned.get("loss") if isinstance(returned, Mapping) else returned
        if split != "train" and self._book.loss is not None:
            loss = self._book.loss
        # Lightning gives a bare value no meaning, and it may be an accuracy. Runs from before
        # version 3 take it for the loss.
        elif split != "train" and not isinstance(returned, Mapping) and reading_version() >= 3:
            loss = None
        if isinstance(loss, Tensor) and loss.numel() == 1 and (split == "train" or not loss.ndim):
            return {"main": loss}
        if split == "train":
            raise InputError(
                'training_step must return its loss, or a dict with "loss"; skipping a batch is '
                "not supported"
            )
        return {}

    def _begin_pass(self, split: str) -> None:
        if split == "test" and self._trainer.source is not self._module:
            self._module.setup(stage="test")
        if split != "train":
            getattr(self._module, f"on_{_WORDS[split]}_start")()
        getattr(self._module, f"on_{_WORDS[split]}_epoch_start")()

    def end_pass(self, split: str) -> dict[str, float]:
        module, run = self._module, self._run
        if self._takes_index[split] is None:
            return {}
        with self._in(split), _mode(module, training=split == "train"):
            getattr(module, f"on_{_WORDS[split]}_epoch_end")()
            values = self._book.close(split)
            if split != "train":
                getattr(module, f"on_{_WORDS[split]}_end")()
            if split == "test":
                self._tear_down("test")
            elif split == "valid":
                self._step_waiting()
            elif run.passed(_EPOCH).is_integer():
                self._step_waiting()  # No validation has come since they fell due.
                self._waiting = [
                    at
                    for at, each in enumerate(self._schedulings)
                    if each.interval == "epoch" and run.epoch % each.frequency == 0
                ]
                self._step_waiting(but_plateaus=self._takes_index.get("valid") is not None)
        return values

    def _step_waiting(self, but_plateaus: bool = False) -> None:
        due, self._waiting = self._waiting, []
        for at in due:
            if but_plateaus and self._schedulings[at].reduce_on_plateau:
                self._waiting.append(at)
            else:
                self._schedulings[at].step(self._module, self._book.latest)

    def end_training(self) -> None:
        with self._in("train"):
            self._module.on_train_end()
            self._module.on_fit_end()
            self._tear_down("fit")

    def _tear_down(self, stage: str) -> None:
        for owner in filter(None, (self._trainer.datamodule, self._module)):
            owner.teardown(stage=stage)

    def state_dict(self) -> dict[str, Any]:
        theirs = _their_attributes(type(self._module))
        return {
            "schedulers": [each.scheduler.state_dict() for each in self._schedulings],
            "waiting": self._waiting,
            "logbook": self._book.state_dict(),
            # Modules gather a pass's outputs in lists, and a stop may come in the middle of one.
            "attributes": {
                name: value
                for name, value in vars(self._module).items()
                if name not in theirs and _is_plain(value)
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for each, saved in zip(self._schedulings, state["schedulers"], strict=True):
            each.scheduler.load_state_dict(saved)
        self._waiting = list(state["waiting"])
        self._book.load_state_dict(state["logbook"])
        vars(self._module).update(state["attributes"])


@contextmanager
def _mode(module: nn.Module, training: bool) -> Iterator[None]:
    """The host has left evaluation by the time that a pass's last hooks are called."""
    before = [] if training else [(each, each.training) for each in module.modules()]
    for each, _ in before:
        each.training = False
    try:
        with torch.set_grad_enabled(training), torch.random.fork_rng(enabled=not training):
            yield
    finally:
        for each, was in before:
            each.training = was


def _their_attributes(kind: type) -> set[str]:
    base = next(each for each in kind.__mro__ if each.__name__ == "LightningModule")
    return {*vars(base()), "_hparams", "_hparams_initial", "_hparams_name"}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, str, Tensor)
