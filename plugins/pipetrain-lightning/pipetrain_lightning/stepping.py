"""The step, which calls a module's own steps and its hooks in Lightning's order."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, InputError, Outcome, RunView, StepMethods, Update
from pipetrain_lightning import saving
from pipetrain_lightning.combined_loaders import SequentialBatch
from pipetrain_lightning.hooks import STEP_METHODS, overrides_hook, takes_batch_idx
from pipetrain_lightning.loaders import Source
from pipetrain_lightning.optimizing import MicroBatch, Optimization
from pipetrain_lightning.rules import LightningRule
from pipetrain_lightning.trainer import Trainer
from pipetrain_lightning.trainer_attributes import EPOCH

HOOK_PREFIXES = {"train": "train", "valid": "validation", "test": "test"}


def trainer_of(run: RunView) -> Trainer:
    if not isinstance(source := run.data.preprocess, Source):
        raise InputError('it needs [data] with use = "lightning.data"')
    trainer: Trainer = source.trainer
    if not LightningRule.TRAINER_HOOKS.applies():
        trainer.set_up_stored_run()
    return trainer


class Steps(StepMethods):
    """Implements `LoopHooks`, and updates the weights itself. The host gets only the loss."""

    def __init__(self, run: RunView, logger: Any = None) -> None:
        if run.losses or len(run.optimizers) > 1:
            raise InputError(
                "the module computes its own loss; give no [loss], and one [optimizer]"
            )
        self.run, self.trainer = run, (trainer := trainer_of(run))
        self.module = trainer.lightning_module
        if logger is not None:
            trainer.logger = logger or None
        if not trainer.optimizers:
            trainer.strategy.optimizers = list(run.optimizers.values())
            run.log(
                "The pipeline's [optimizer] is used, and not the module's configure_optimizers."
            )
        self._has_micro_batches = bool(run.pipeline["loader"].get("micro_batch_size"))
        self.optimization = Optimization(trainer, self._has_micro_batches)
        self.takes_batch_idx = {
            split: takes_batch_idx(self.module, name) for split, name in STEP_METHODS.items()
        }
        """By split, whether the module's step takes `batch_idx`. None if there is no such step."""
        if self.takes_batch_idx["train"] is None:
            raise InputError("the module defines no training_step")
        for split in run.data.sizes.keys() & STEP_METHODS.keys():
            if self.takes_batch_idx[split] is None:
                run.log(
                    f"The module has no {STEP_METHODS[split]}, so the {split} split gets no scores."
                )
        self._begun_epoch: int | None = None
        self._plateau_batch: int | None = None
        """The number of a batch whose plateau schedulers wait for the validation after it."""
        self._modes: dict[str, bool] | None = None
        """Each layer's training flag from before the current evaluation."""
        self._evaluates_with_grad = self._has_ended = False
        self._initial_flags = _flags(self.module)
        # Before a checkpoint is loaded, so that the hooks cannot undo its state.
        trainer.start_training()

    def enter(self, split: str, is_new_step: bool = False) -> None:
        """Sets the stage and the epoch. Lightning ends an epoch only after its validation."""
        run = self.run
        self.trainer.enter(split)
        if is_new_step:
            self.trainer.current_epoch = int(run.passed(EPOCH))
        else:
            self.trainer.current_epoch = run.epoch - (split != "test")

    def begin_pass(self, split: str) -> None:
        if self.takes_batch_idx[split] is None:
            return
        module, prefix = self.module, HOOK_PREFIXES[split]
        self.enter(split, is_new_step=split == "train")
        with self.trainer.attached():
            if split == "train":
                # A stop may come between this hook and the epoch's first batch.
                if self._begun_epoch != self.trainer.current_epoch:
                    self._begun_epoch = self.trainer.current_epoch
                    module.on_train_epoch_start()
                return
            self.trainer.logged.discard(split)
            if split == "test":
                module.zero_grad()
            elif not self.optimization.is_accumulating:
                with torch.enable_grad():
                    module.on_validation_model_zero_grad()
            self._modes = self._modes or {
                name: layer.training for name, layer in module.named_modules()
            }
            with torch.no_grad():
                for hook in ("model_eval", "start", "epoch_start"):
                    getattr(module, f"on_{prefix}_{hook}")()
                self._evaluates_with_grad = torch.is_grad_enabled()

    def begin_batch(self, split: str, is_last: bool) -> None:
        if split == "train":
            self._step_plateaus()
            self.trainer.is_last_batch, self._has_ended = is_last, False

    def __call__(self, batch: Batch, update: Update) -> None:
        split, trainer = update.split, self.trainer
        if self.takes_batch_idx[split] is None:
            return
        self.enter(split, update.training)
        with trainer.attached():
            if update.training and self._has_micro_batches and not trainer.should_stop:
                self._train_micro_batches(batch, update)
                return
            if update.training:
                loss = self._train(batch, update.index, MicroBatch())
            else:
                with torch.set_grad_enabled(self._evaluates_with_grad):
                    loss = self._evaluate(split, batch, update.index)
        trainer.logged.end_batch()
        if loss is not None:
            losses = {"main": loss.detach().reshape(())}
            update(lambda _: Outcome(losses), optimizers=())

    def _train_micro_batches(self, batch: Batch, update: Update) -> None:
        """The module sees each micro-batch as a batch, and their gradients are accumulated."""
        trainer, ends_epoch, done = self.trainer, self.trainer.is_last_batch, 0

        def train(samples: Batch) -> Outcome:
            nonlocal done
            micro_batch = MicroBatch(
                samples.size / batch.size, done == 0, done + samples.size == batch.size
            )
            done += samples.size
            trainer.is_last_batch = ends_epoch and micro_batch.is_last
            # Lightning autocasts the step alone, and not the backward pass or the update.
            with torch.autocast(self.run.device.type, enabled=False):
                loss = self._train(samples, update.index, micro_batch)
            trainer.logged.end_batch()
            return Outcome({} if loss is None else {"main": loss})

        update(train, optimizers=())

    def _train(self, batch: Batch, index: int, micro_batch: MicroBatch) -> Tensor | None:
        trainer, module, optimization = self.trainer, self.module, self.optimization
        # If should_stop was set at the epoch's start, Lightning trains no batch.
        if trainer.should_stop and micro_batch.is_first:
            trainer.is_last_batch = False
            return None
        given, outputs, loss = trainer.source.transfer(batch.input), None, None
        trainer.logged.begin_batch(given, batch.size)
        if given is not None:
            if module.on_train_batch_start(given, index) == -1:
                raise InputError("ending an epoch from on_train_batch_start is not supported")
            arguments = (given, index) if self.takes_batch_idx["train"] else (given,)
            step = partial(trainer.strategy.training_step, *arguments)
            outputs = optimization.run(step, index, micro_batch)
            loss = optimization.loss
        optimization.step_schedulers("step", index + 1, plateaus=False)
        if trainer.is_last_batch:
            optimization.step_schedulers("epoch", trainer.current_epoch + 1, plateaus=False)
        module.on_train_batch_end(outputs, given, index)
        self._plateau_batch = index + 1 if optimization.has_plateaus else None
        return loss

    def _evaluate(self, split: str, batch: Batch, index: int) -> Tensor | None:
        trainer, module, prefix = self.trainer, self.module, HOOK_PREFIXES[split]
        if split == "train" and not module.automatic_optimization:
            raise InputError("with manual optimisation, training_step cannot run without training")
        given = batch.input
        loader_args: list[int] = []
        if isinstance(given, SequentialBatch):
            given, index, *loader_args = given
        given = trainer.source.transfer(given, *loader_args)
        trainer.logged.begin_batch(given, batch.size, *loader_args)
        getattr(module, f"on_{prefix}_batch_start")(given, index, *loader_args)
        arguments = (given, index) if self.takes_batch_idx[split] else (given,)
        returned = getattr(trainer.strategy, STEP_METHODS[split])(*arguments, *loader_args)
        if split == "train" and isinstance(returned, Tensor):
            returned = {"loss": returned}
        getattr(module, f"on_{prefix}_batch_end")(returned, given, index, *loader_args)
        if split != "train" and trainer.logged.loss is not None:
            return trainer.logged.loss
        # Lightning gives a bare value no meaning, and it may be an accuracy.
        loss = returned.get("loss") if isinstance(returned, Mapping) else None
        return loss if isinstance(loss, Tensor) and not loss.ndim else None

    def end_pass(self, split: str) -> dict[str, float]:
        if self.takes_batch_idx[split] is None:
            return {}
        return self._end_epoch() if split == "train" else self._end_evaluation(split)

    def _end_epoch(self) -> dict[str, float]:
        trainer, is_whole = self.trainer, self.trainer.is_last_batch
        self._step_plateaus()
        self.enter("train")
        with trainer.attached():
            trainer.logged.before_epoch_end("train")
            self.module.on_train_epoch_end()
            values = trainer.logged.close("train", may_go_on=not is_whole)
            if is_whole:
                self.optimization.step_schedulers("epoch", self.run.epoch, plateaus=True)
        return values

    def _end_evaluation(self, split: str) -> dict[str, float]:
        trainer, module, prefix = self.trainer, self.module, HOOK_PREFIXES[split]
        self.enter(split)
        with trainer.attached(), torch.set_grad_enabled(self._evaluates_with_grad):
            trainer.may_lack_validation = False
            trainer.logged.before_epoch_end(split)
            getattr(module, f"on_{prefix}_epoch_end")()
            values = trainer.logged.close(split, resets=False)
            getattr(module, f"on_{prefix}_end")()
            trainer.logged.reset_metrics()
            modes, self._modes = self._modes or {}, None
            if overrides_hook(module, hook := f"on_{prefix}_model_train"):
                getattr(module, hook)()
            else:
                for name, layer in module.named_modules():
                    layer.training = modes.get(name, layer.training)
        if split == "test":
            self._tear_down("test")
        return values

    def _step_plateaus(self) -> None:
        number, self._plateau_batch = self._plateau_batch, None
        if number is not None:
            self.enter("train")
            with self.trainer.attached():
                self.optimization.step_schedulers("step", number, plateaus=True)

    def stop_reason(self) -> str | None:
        return "the module set trainer.should_stop" if self.trainer.should_stop else None

    def end_training(self) -> None:
        if self._has_ended:  # The run was stopped in its test.
            return
        self.trainer.current_epoch = self.run.epoch
        with self.trainer.outside_loop("fit"):
            self.module.on_train_end()
            self.module.on_fit_end()
        self._tear_down("fit")
        self._has_ended, self.trainer.should_stop = True, False

    def _tear_down(self, stage: str) -> None:
        with torch.enable_grad():
            self.trainer.source.teardown(stage)
        for logger in self.trainer.loggers:
            if vars(logger).get("_experiment", logger) is not None:  # Avoids making a folder.
                logger.finalize("success")

    def state_dict(self) -> dict[str, Any]:
        trainer, optimization = self.trainer, self.optimization
        parameters = self.module.named_parameters() if optimization.reads_old_gradients else ()
        return self.module_state() | {
            **{name: vars(trainer)[name] for name in _SAVED_TRAINER_ATTRIBUTES},
            **{name[1:]: vars(self)[name] for name in _SAVED_STEP_ATTRIBUTES},
            **saving.settings_of(self.run),
            "epoch": self.run.epoch,
            "is_accumulating": optimization.is_accumulating,
            "gradients": {
                name: parameter.grad for name, parameter in parameters if parameter.grad is not None
            },
            "scaler": trainer.precision_plugin.state_dict(),
            "checkpoint": saving.on_save(trainer),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self.trainer
        # A checkpoint stores flags relative to the built model, and on_train_start has run again.
        for owner, name, flag in self._initial_flags:
            setattr(owner, name, flag)
        vars(trainer).update({name: state[name] for name in _SAVED_TRAINER_ATTRIBUTES})
        vars(self).update({name: state[name[1:]] for name in _SAVED_STEP_ATTRIBUTES})
        self.optimization.is_accumulating = state["is_accumulating"]
        for name, parameter in self.module.named_parameters():
            saved = state["gradients"].get(name)
            parameter.grad = None if saved is None else saved.to(parameter.device, copy=True)
        if state["scaler"]:
            trainer.precision_plugin.load_state_dict(state["scaler"])
        saving.on_load(trainer, state["checkpoint"])
        self.load_module_state(state)

    def module_state(self) -> dict[str, Any]:
        """The part of the state that runs of every release have."""
        return {
            "schedulers": [
                config.scheduler.state_dict() for config in self.trainer.lr_scheduler_configs
            ],
            "logbook": self.trainer.logged.state_dict(),
            "attributes": saving.attributes_of(self.module),
        }

    def load_module_state(self, state: Mapping[str, Any]) -> None:
        for config, saved in zip(
            self.trainer.lr_scheduler_configs, state["schedulers"], strict=True
        ):
            config.scheduler.load_state_dict(saved)
        self.trainer.logged.load_state_dict(state["logbook"])
        saving.load_attributes(self.run, state)


# These names are keys of checkpoints.
_SAVED_TRAINER_ATTRIBUTES = (
    *("global_step", "current_epoch", "is_last_batch", "should_stop"),
    *("accumulate_grad_batches", "layer_hooks"),
)
_SAVED_STEP_ATTRIBUTES = (
    "_begun_epoch",
    "_plateau_batch",
    "_modes",
    "_evaluates_with_grad",
    "_has_ended",
)


def _flags(module: Any) -> list[tuple[Any, str, bool]]:
    modes = [(layer, "training", layer.training) for layer in module.modules()]
    return modes + [
        (parameter, "requires_grad", parameter.requires_grad) for parameter in module.parameters()
    ]
