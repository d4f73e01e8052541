"""The step, which calls a module's own steps and its hooks in Lightning's order."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, InputError, Outcome, RunView, Update
from pipetrain_lightning import saving
from pipetrain_lightning.hooks import STEPS, defines, takes_index
from pipetrain_lightning.loaders import Source
from pipetrain_lightning.optimizing import Optimization, Part
from pipetrain_lightning.rules import LightningRule
from pipetrain_lightning.several_loaders import FromSeveral
from pipetrain_lightning.trainer import EPOCH, Trainer

WORDS = {"train": "train", "valid": "validation", "test": "test"}


def trainer_of(run: RunView) -> Trainer:
    if not isinstance(source := run.data.preprocess, Source):
        raise InputError('it needs [data] with use = "lightning.data"')
    trainer: Trainer = source.trainer
    if not LightningRule.TRAINER_HOOKS.applies():
        trainer.set_up_stored_run()
    return trainer


class Steps:
    """It has the host's `LoopHooks`, and updates the weights itself.

    The host is only told each batch's loss.
    """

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
        self._has_parts = bool(run.pipeline["loader"].get("micro_batch_size"))
        self.optimization = Optimization(trainer, self._has_parts)
        self.takes_index = {split: takes_index(self.module, name) for split, name in STEPS.items()}
        """For each split, whether its step takes the batch's index. None if it has no step."""
        if self.takes_index["train"] is None:
            raise InputError("the module defines no training_step")
        for split in run.data.sizes.keys() & STEPS.keys():
            if self.takes_index[split] is None:
                run.log(f"The module has no {STEPS[split]}, so the {split} split gets no scores.")
        self._begun_epoch: int | None = None
        self._plateau_batch: int | None = None
        """The number of a batch whose plateau schedulers wait for the validation after it."""
        self._modes: dict[str, bool] | None = None
        """Each layer's from before the evaluation under way."""
        self._evaluates_with_grad = self._has_ended = False
        self._as_built = _flags(self.module)
        # Before a checkpoint is loaded, so that on a resume it cannot undo what that holds.
        trainer.start_training()

    def enter(self, split: str, is_new_step: bool = False) -> None:
        """Lightning counts an epoch as done only after its validation and its last hook."""
        run = self.run
        self.trainer.enter(split)
        if is_new_step:
            self.trainer.current_epoch = int(run.passed(EPOCH))
        else:
            self.trainer.current_epoch = run.epoch - (split != "test")

    def begin_pass(self, split: str) -> None:
        if self.takes_index[split] is None:
            return
        module, word = self.module, WORDS[split]
        self.enter(split, is_new_step=split == "train")
        with self.trainer.attached():
            if split == "train":
                # A stop may come between this hook and the epoch's first batch.
                if self._begun_epoch != self.trainer.current_epoch:
                    self._begun_epoch = self.trainer.current_epoch
                    module.on_train_epoch_start()
                return
            self.trainer.book.discard(split)
            if split == "test":
                module.zero_grad()
            elif not self.optimization.is_accumulating:
                with torch.enable_grad():
                    module.on_validation_model_zero_grad()
            self._modes = self._modes or {name: it.training for name, it in module.named_modules()}
            with torch.no_grad():
                for hook in ("model_eval", "start", "epoch_start"):
                    getattr(module, f"on_{word}_{hook}")()
                self._evaluates_with_grad = torch.is_grad_enabled()

    def begin_batch(self, split: str, is_last: bool) -> None:
        if split == "train":
            self._step_plateaus()
            self.trainer.is_last_batch, self._has_ended = is_last, False

    def __call__(self, batch: Batch, update: Update) -> None:
        split, trainer = update.split, self.trainer
        if self.takes_index[split] is None:
            return
        self.enter(split, update.training)
        with trainer.attached():
            if update.training and self._has_parts and not trainer.should_stop:
                self._train_in_parts(batch, update)
                return
            if update.training:
                loss = self._train(batch, update.index, Part())
            else:
                with torch.set_grad_enabled(self._evaluates_with_grad):
                    loss = self._evaluate(split, batch, update.index)
        trainer.book.end_batch()
        if loss is not None:
            losses = {"main": loss.detach().reshape(())}
            update(lambda _: Outcome(losses), optimizers=())

    def _train_in_parts(self, batch: Batch, update: Update) -> None:
        """The module sees each micro-batch as a batch, and they add up to the whole's gradient."""
        trainer, ends_epoch, done = self.trainer, self.trainer.is_last_batch, 0

        def train(some: Batch) -> Outcome:
            nonlocal done
            part = Part(some.size / batch.size, done == 0, done + some.size == batch.size)
            done += some.size
            trainer.is_last_batch = ends_epoch and part.is_last
            # Lightning autocasts the step alone, and not the backward pass or the update.
            with torch.autocast(self.run.device.type, enabled=False):
                loss = self._train(some, update.index, part)
            trainer.book.end_batch()
            return Outcome({} if loss is None else {"main": loss})

        update(train, optimizers=())

    def _train(self, batch: Batch, index: int, part: Part) -> Tensor | None:
        trainer, module, optimization = self.trainer, self.module, self.optimization
        # If it was set at the epoch's start, Lightning has no such batch.
        if trainer.should_stop and part.is_first:
            trainer.is_last_batch = False
            return None
        given, outputs, loss = trainer.source.transfer(batch.input), None, None
        trainer.book.begin_batch(given, batch.size)
        if given is not None:
            if module.on_train_batch_start(given, index) == -1:
                raise InputError("ending an epoch from on_train_batch_start is not supported")
            arguments = (given, index) if self.takes_index["train"] else (given,)
            step = partial(trainer.strategy.training_step, *arguments)
            outputs = optimization.run(step, index, part)
            loss = optimization.loss
        optimization.step_schedulers("step", index + 1, plateaus=False)
        if trainer.is_last_batch:
            optimization.step_schedulers("epoch", trainer.current_epoch + 1, plateaus=False)
        module.on_train_batch_end(outputs, given, index)
        self._plateau_batch = index + 1 if optimization.has_plateaus else None
        return loss

    def _evaluate(self, split: str, batch: Batch, index: int) -> Tensor | None:
        trainer, module, word = self.trainer, self.module, WORDS[split]
        if split == "train" and not module.automatic_optimization:
            raise InputError("with manual optimisation, training_step cannot run without training")
        given = batch.input
        of_loader: list[int] = []
        if isinstance(given, FromSeveral):
            given, index, *of_loader = given
        given = trainer.source.transfer(given, *of_loader)
        trainer.book.begin_batch(given, batch.size, *of_loader)
        getattr(module, f"on_{word}_batch_start")(given, index, *of_loader)
        arguments = (given, index) if self.takes_index[split] else (given,)
        returned = getattr(trainer.strategy, STEPS[split])(*arguments, *of_loader)
        if split == "train" and isinstance(returned, Tensor):
            returned = {"loss": returned}
        getattr(module, f"on_{word}_batch_end")(returned, given, index, *of_loader)
        if split != "train" and trainer.book.loss is not None:
            return trainer.book.loss
        # Lightning gives a bare value no meaning, and it may be an accuracy.
        loss = returned.get("loss") if isinstance(returned, Mapping) else None
        return loss if isinstance(loss, Tensor) and not loss.ndim else None

    def end_pass(self, split: str) -> dict[str, float]:
        if self.takes_index[split] is None:
            return {}
        return self._end_epoch() if split == "train" else self._end_evaluation(split)

    def _end_epoch(self) -> dict[str, float]:
        trainer, is_whole = self.trainer, self.trainer.is_last_batch
        self._step_plateaus()
        self.enter("train")
        with trainer.attached():
            trainer.book.before_last_hook("train")
            self.module.on_train_epoch_end()
            values = trainer.book.close("train", may_go_on=not is_whole)
            if is_whole:
                self.optimization.step_schedulers("epoch", self.run.epoch, plateaus=True)
        return values

    def _end_evaluation(self, split: str) -> dict[str, float]:
        trainer, module, word = self.trainer, self.module, WORDS[split]
        self.enter(split)
        with trainer.attached(), torch.set_grad_enabled(self._evaluates_with_grad):
            trainer.may_lack_validation = False
            trainer.book.before_last_hook(split)
            getattr(module, f"on_{word}_epoch_end")()
            values = trainer.book.close(split, resets=False)
            getattr(module, f"on_{word}_end")()
            trainer.book.reset_metrics()
            modes, self._modes = self._modes or {}, None
            if defines(module, hook := f"on_{word}_model_train"):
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
            if vars(logger).get("_experiment", logger) is not None:  # Or it would make a folder.
                logger.finalize("success")

    def state_dict(self) -> dict[str, Any]:
        trainer, optimization = self.trainer, self.optimization
        held = self.module.named_parameters() if optimization.reads_old_gradients else ()
        return self.module_state() | {
            **{name: vars(trainer)[name] for name in _OF_TRAINER},
            **{name[1:]: vars(self)[name] for name in _OF_STEP},
            **saving.settings_of(self.run),
            "epoch": self.run.epoch,
            "is_accumulating": optimization.is_accumulating,
            "gradients": {name: it.grad for name, it in held if it.grad is not None},
            "scaler": trainer.precision_plugin.state_dict(),
            "checkpoint": saving.on_save(trainer),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self.trainer
        # A checkpoint has how these differ from before on_train_start, which has run again.
        for owner, name, flag in self._as_built:
            setattr(owner, name, flag)
        vars(trainer).update({name: state[name] for name in _OF_TRAINER})
        vars(self).update({name: state[name[1:]] for name in _OF_STEP})
        self.optimization.is_accumulating = state["is_accumulating"]
        for name, parameter in self.module.named_parameters():
            saved = state["gradients"].get(name)
            parameter.grad = None if saved is None else saved.to(parameter.device, copy=True)
        if state["scaler"]:
            trainer.precision_plugin.load_state_dict(state["scaler"])
        saving.on_load(trainer, state["checkpoint"])
        self.load_module_state(state)

    def module_state(self) -> dict[str, Any]:
        """The part that runs of every release have."""
        return {
            "schedulers": [it.scheduler.state_dict() for it in self.trainer.lr_scheduler_configs],
            "logbook": self.trainer.book.state_dict(),
            "attributes": saving.attributes_of(self.module),
        }

    def load_module_state(self, state: Mapping[str, Any]) -> None:
        for each, saved in zip(self.trainer.lr_scheduler_configs, state["schedulers"], strict=True):
            each.scheduler.load_state_dict(saved)
        self.trainer.book.load_state_dict(state["logbook"])
        saving.load_attributes(self.run, state)


_OF_TRAINER = (
    *("global_step", "current_epoch", "is_last_batch", "should_stop"),
    *("accumulate_grad_batches", "layer_hooks"),
)
_OF_STEP = ("_begun_epoch", "_plateau_batch", "_modes", "_evaluates_with_grad", "_has_ended")


def _flags(module: Any) -> list[tuple[Any, str, bool]]:
    modes = [(each, "training", each.training) for each in module.modules()]
    return modes + [(each, "requires_grad", each.requires_grad) for each in module.parameters()]
