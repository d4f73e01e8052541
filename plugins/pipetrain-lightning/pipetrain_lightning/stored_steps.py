"""The step of a run from before reading version 3, which must go on as it began.

In such a run the host updates the weights, and an epoch ends before its validation.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, InputError, Outcome, StepMethods, Update
from pipetrain_lightning.hooks import STEP_METHODS
from pipetrain_lightning.stepping import HOOK_PREFIXES, Steps
from pipetrain_lightning.trainer_attributes import EPOCH


class StoredSteps(StepMethods):
    """Does not implement `LoopHooks`, so the host switches between training and evaluation mode."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._trainer, self._module = steps, steps.trainer, steps.module
        self._schedulers = steps.trainer.lr_scheduler_configs
        self._trainer.logged.stored_run_totals = {
            config.monitor.removesuffix("_epoch") for config in self._schedulers if config.monitor
        }
        self._waiting: list[int] = []
        """The positions of the schedulers that are due, and wait for a validation."""

    def _enter(self, split: str, is_new_step: bool = False) -> None:
        run, trainer = self._steps.run, self._trainer
        trainer.enter(split)
        trainer.global_step = run.step
        trainer.current_epoch = int(run.passed(EPOCH)) if is_new_step else run.epoch - 1

    def __call__(self, batch: Batch, update: Update) -> None:
        split, index, module, logged = (
            update.split,
            update.index,
            self._module,
            self._trainer.logged,
        )
        if (takes_batch_idx := self._steps.takes_batch_idx[split]) is None:
            return
        prefix, step, returned = HOOK_PREFIXES[split], getattr(module, STEP_METHODS[split]), None

        def objective(micro_batch: Batch) -> Outcome:
            nonlocal returned
            logged.begin_batch(None, micro_batch.size)
            given = self._trainer.source.transfer(micro_batch.input)
            returned = step(given, index) if takes_batch_idx else step(given)
            logged.end_batch()
            loss = returned.get("loss") if isinstance(returned, Mapping) else returned
            loss = loss if split == "train" or logged.loss is None else logged.loss
            is_loss = isinstance(loss, Tensor) and (split == "train" or not loss.ndim)
            return Outcome({"main": loss} if is_loss else {})  # type: ignore[dict-item]

        self._enter(split, update.training)
        with self._trainer.attached():
            if index == 0:
                if split == "test" and self._trainer.source.owner is not module:
                    module.setup(stage="test")
                for hook in ("start", "epoch_start")[split == "train" :]:
                    getattr(module, f"on_{prefix}_{hook}")()
            if getattr(module, f"on_{prefix}_batch_start")(batch.input, index) == -1:
                raise InputError("ending an epoch from on_train_batch_start is not supported")
            update(objective)
            if update.training:
                self._trainer.global_step += 1
                self._steps.optimization.step_schedulers("step", index + 1, plateaus=False)
            if split == "train" and isinstance(returned, Tensor):
                returned = {"loss": returned.detach()}
            getattr(module, f"on_{prefix}_batch_end")(returned, batch.input, index)

    def end_pass(self, split: str) -> dict[str, float]:
        module, run, is_train = self._module, self._steps.run, split == "train"
        if self._steps.takes_batch_idx[split] is None:
            return {}
        self._enter(split)
        modes = {} if is_train else {layer: layer.training for layer in module.modules()}
        for layer in modes:
            layer.training = False
        forked = torch.random.fork_rng(devices=[], enabled=not is_train)
        with self._trainer.attached(), torch.set_grad_enabled(is_train), forked:
            getattr(module, f"on_{HOOK_PREFIXES[split]}_epoch_end")()
            values = self._trainer.logged.close(split)
            if not is_train:
                getattr(module, f"on_{HOOK_PREFIXES[split]}_end")()
            if split == "test":
                self._trainer.source.teardown("test")
            elif split == "valid":
                self._step_waiting()
            elif run.passed(EPOCH).is_integer():
                self._step_waiting()  # No validation has come since they fell due.
                self._waiting = [
                    position
                    for position, config in enumerate(self._schedulers)
                    if config.interval == "epoch" and run.epoch % config.frequency == 0
                ]
                validates = "valid" in run.data.sizes
                self._step_waiting(validates and self._steps.takes_batch_idx["valid"] is not None)
        for layer, was_training in modes.items():
            layer.training = was_training
        return values

    def _step_waiting(self, skip_plateaus: bool = False) -> None:
        due, self._waiting = self._waiting, []
        for position in due:
            if skip_plateaus and self._schedulers[position].reduce_on_plateau:
                self._waiting.append(position)
            else:
                self._steps.optimization.step_scheduler(self._schedulers[position])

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
