"""The step of a run from before reading version 3, which must go on as it began.

There the host updates the weights, and an epoch ends before its validation.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, InputError, Outcome, Update
from pipetrain_lightning.hooks import STEPS
from pipetrain_lightning.stepping import WORDS, Steps
from pipetrain_lightning.trainer import EPOCH


class StoredSteps:
    """It lacks the host's `LoopHooks`, so the host switches the modes."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._trainer, self._module = steps, steps.trainer, steps.module
        self._schedulers = steps.trainer.lr_scheduler_configs
        self._trainer.book.only_totals_of = {
            each.monitor.removesuffix("_epoch") for each in self._schedulers if each.monitor
        }
        self._waiting: list[int] = []
        """The places of the schedulers that are due, and wait for a validation."""

    def _enter(self, split: str, is_new_step: bool = False) -> None:
        run, trainer = self._steps.run, self._trainer
        trainer.enter(split)
        trainer.global_step = run.step
        trainer.current_epoch = int(run.passed(EPOCH)) if is_new_step else run.epoch - 1

    def __call__(self, batch: Batch, update: Update) -> None:
        split, index, module, book = update.split, update.index, self._module, self._trainer.book
        if (takes_index := self._steps.takes_index[split]) is None:
            return
        word, step, returned = WORDS[split], getattr(module, STEPS[split]), None

        def objective(part: Batch) -> Outcome:
            nonlocal returned
            book.begin_batch(None, part.size)
            given = self._trainer.source.transfer(part.input)
            returned = step(given, index) if takes_index else step(given)
            book.end_batch()
            loss = returned.get("loss") if isinstance(returned, Mapping) else returned
            loss = loss if split == "train" or book.loss is None else book.loss
            is_loss = isinstance(loss, Tensor) and (split == "train" or not loss.ndim)
            return Outcome({"main": loss} if is_loss else {})  # type: ignore[dict-item]

        self._enter(split, update.training)
        with self._trainer.attached():
            if index == 0:
                if split == "test" and self._trainer.source.owner is not module:
                    module.setup(stage="test")
                for hook in ("start", "epoch_start")[split == "train" :]:
                    getattr(module, f"on_{word}_{hook}")()
            if getattr(module, f"on_{word}_batch_start")(batch.input, index) == -1:
                raise InputError("ending an epoch from on_train_batch_start is not supported")
            update(objective)
            if update.training:
                self._trainer.global_step += 1
                self._steps.optimization.step_schedulers("step", index + 1, plateaus=False)
            if split == "train" and isinstance(returned, Tensor):
                returned = {"loss": returned.detach()}
            getattr(module, f"on_{word}_batch_end")(returned, batch.input, index)

    def end_pass(self, split: str) -> dict[str, float]:
        module, run, is_train = self._module, self._steps.run, split == "train"
        if self._steps.takes_index[split] is None:
            return {}
        self._enter(split)
        modes = {} if is_train else {each: each.training for each in module.modules()}
        for each in modes:
            each.training = False
        forked = torch.random.fork_rng(devices=[], enabled=not is_train)
        with self._trainer.attached(), torch.set_grad_enabled(is_train), forked:
            getattr(module, f"on_{WORDS[split]}_epoch_end")()
            values = self._trainer.book.close(split)
            if not is_train:
                getattr(module, f"on_{WORDS[split]}_end")()
            if split == "test":
                self._trainer.source.teardown("test")
            elif split == "valid":
                self._step_waiting()
            elif run.passed(EPOCH).is_integer():
                self._step_waiting()  # No validation has come since they fell due.
                self._waiting = [
                    at
                    for at, each in enumerate(self._schedulers)
                    if each.interval == "epoch" and run.epoch % each.frequency == 0
                ]
                validates = "valid" in run.data.sizes
                self._step_waiting(validates and self._steps.takes_index["valid"] is not None)
        for each, was in modes.items():
            each.training = was
        return values

    def _step_waiting(self, but_plateaus: bool = False) -> None:
        due, self._waiting = self._waiting, []
        for at in due:
            if but_plateaus and self._schedulers[at].reduce_on_plateau:
                self._waiting.append(at)
            else:
                self._steps.optimization.step_scheduler(self._schedulers[at])

    def end_training(self) -> None:
        self._enter("train")
        with self._trainer.attached():
            self._module.on_train_end()
            self._module.on_fit_end()
        self._trainer.source.teardown("fit")

    def state_dict(self) -> dict[str, Any]:
        return self._steps.module_state() | {"waiting": self._waiting}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps.load_module_state(state)
        self._waiting = list(state["waiting"])
