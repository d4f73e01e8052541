"""The module's `self.trainer`, which calls the hooks that come outside the steps."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric, MetricCollection

from pipetrain import InputError, RunView
from pipetrain_lightning.hooks import is_lightning, overrides_hook
from pipetrain_lightning.rules import LightningRule
from pipetrain_lightning.trainer_attributes import TrainerAttributes

_STAGES = {"train": "train", "valid": "validate", "test": "test", "predict": "predict"}


class Trainer(TrainerAttributes):
    """Attaches itself to the module, and takes it through setup as Lightning's Trainer does."""

    def __init__(self, run: RunView, source: Any) -> None:
        super().__init__(run, source)
        self.layer_hooks: list[str] = []
        """The hooks that added or replaced layers before training."""
        self._layers = _layers_of(self.lightning_module)
        self._is_on_device = self._has_started = self._has_optimizers = self._may_log = False
        self._lightning_modules: list[Any] = []
        self._attach_depth = 0
        self._connect()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Routes `self.log` here only for the block, so the module can return to Lightning."""
        modules = () if self._attach_depth else self._lightning_modules
        for module in modules:
            vars(module).update(log=self._log, _trainer=self)
        self._attach_depth += 1
        try:
            yield
        except self.package.utilities.exceptions.MisconfigurationException as error:
            raise InputError(str(error)) from error
        finally:
            self._attach_depth -= 1
            for module in modules:
                del vars(module)["log"]

    def enter(self, split: str) -> None:
        """Sets the stage, which `training`, `validating` and the like report."""
        self.state.fn = self._states.TrainerFn(split if split in ("test", "predict") else "fit")
        self.state.stage = self._states.RunningStage(_STAGES[split])
        self.logged.split, self._may_log = split, True

    @contextmanager
    def outside_loop(self, fn: str) -> Iterator[None]:
        """The context for hooks such as `setup`, with the state that Lightning gives them.

        `fn` is "fit", "test", "predict", or "valid" for the validation of a fit.
        """
        module, outer = self.lightning_module, (copy.copy(self.state), self.logged.split)
        may_log, is_fit = self._may_log, fn in ("fit", "valid")
        self.enter("train" if fn == "fit" else fn)
        self._may_log = False
        may_add_layers = any(overrides_hook(module, hook) for hook in ("setup", "configure_model"))
        if (
            may_add_layers
            and is_fit
            and not self._is_on_device
            and LightningRule.TRAINER_HOOKS.applies()
        ):
            _move_back_to_cpu(module, self._run.device)
        # As under Trainer.test(ckpt_path=...), what is scored is the trained weights.
        keeps_weights = may_add_layers and not is_fit and self._has_started
        trained = copy.deepcopy(module.state_dict()) if keeps_weights else None
        try:
            with self.attached():
                yield
        finally:
            (self.state, self.logged.split), self._may_log = outer, may_log
        if trained is not None:
            module.load_state_dict(trained, strict=False)
        if may_add_layers and not is_fit:
            self._move_to_device()

    def before_loaders(self, fn: str = "fit") -> None:
        """What Lightning does between `setup` and its request for the loaders."""
        self._note_layers("setup")
        with self.outside_loop(fn):
            self.configure_model()
        self._move_to_device()
        # A logger or an optimizer of the pipeline's is built later, and the hooks must see it.
        pipeline = self._run.pipeline
        uses = [table["use"] for table in pipeline["optimizers"].values()]
        if fn == "fit" and uses == ["lightning.optimizer"] and not pipeline["step"].get("logger"):
            self.configure_optimizers()
            self.start_fit()

    def set_up_stored_run(self) -> None:
        """In a run from before version 3, the module's `setup` comes after the data is loaded."""
        if not self._is_on_device:
            self._is_on_device = True
            if self.source.owner is not self.lightning_module:
                with self.outside_loop("fit"):
                    self.lightning_module.prepare_data()
                    self.lightning_module.setup(stage="fit")
            self._move_to_device()

    def configure_model(self) -> None:
        for hook in ("configure_sharded_model", "configure_model"):
            if overrides_hook(self.lightning_module, hook):
                getattr(self.lightning_module, hook)()
                self._note_layers(hook)

    def configure_optimizers(self) -> list[Any]:
        """Calls the module's hook once, and again if the pipeline has changed an epoch's length."""
        reported = self._reported_epoch_length
        if not self._has_optimizers or (
            reported is not None and reported != self.num_training_batches
        ):
            if not overrides_hook(self.lightning_module, "configure_optimizers"):
                raise InputError("the module defines no configure_optimizers")
            try:
                with self.outside_loop("fit"):
                    self.strategy.setup_optimizers(self)
            except RuntimeError as error:
                if "multiple optimizers" not in str(error):
                    raise
                raise InputError(str(error)) from error  # Lightning's own refusal.
            self._has_optimizers = True
        return self.optimizers

    def start_fit(self) -> None:
        if not self._has_started:
            with self.outside_loop("fit"):
                self.lightning_module.on_fit_start()
            self._note_layers("on_fit_start")
            self._has_started = True

    def start_training(self) -> None:
        self.start_fit()
        self.enter("train")
        self.lightning_module.zero_grad()
        with self.attached(), torch.enable_grad():
            self.lightning_module.on_train_start()
        self._note_layers("on_train_start")

    def _note_layers(self, hook: str) -> None:
        before, self._layers = self._layers, _layers_of(self.lightning_module)
        if self._layers != before and self.state.fn != "test":
            self.layer_hooks.append(hook)

    def _move_to_device(self) -> None:
        self.lightning_module.to(self._run.device)
        self._is_on_device = True
        self._connect()

    def _connect(self) -> None:
        modules = self.lightning_module.modules()
        self._lightning_modules = [
            module for module in modules if is_lightning(module, "LightningModule")
        ]
        for module in self._lightning_modules:
            vars(module)["_trainer"] = self
        if self.source is not None and self.source.datamodule is not None:
            self.source.datamodule.trainer = self

    def _log(self, name: str, *arguments: Any, **options: Any) -> None:
        if not self._may_log:
            raise InputError(f'the module logs "{name}" outside training and evaluation')
        self.logged.log(name, *arguments, **options)


def _move_back_to_cpu(module: Any, device: torch.device) -> None:
    """In `setup`, Lightning has the weights on the CPU, and `self.device` is where they will go."""
    module.cpu()
    for submodule in module.modules():
        if is_lightning(submodule, "LightningModule"):
            vars(submodule)["_device"] = device


def _layers_of(module: nn.Module) -> dict[str, Any]:
    """The class of each layer that is no metric, and the shape of each weight."""
    classes: dict[str, Any] = {
        name: type(layer)
        for name, layer in module.named_modules()
        if not isinstance(layer, Metric | MetricCollection)
    }
    return classes | {
        name: weight.shape
        for name, weight in module.state_dict(keep_vars=True).items()
        if isinstance(weight, Tensor) and not is_lazy(weight)
    }
