"""What a module and its data module find as `self.trainer`."""

import copy
import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

import torch

from pipetrain import InputError, RunView, Span
from pipetrain_lightning.hooks import defines, is_lightning, package_of, refuse_unsupported
from pipetrain_lightning.layers import layers_of
from pipetrain_lightning.logbook import Logbook
from pipetrain_lightning.rules import LightningRule
from pipetrain_lightning.several_loaders import flattened

EPOCH = Span("1 epoch")
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
_STAGES = {"train": "train", "valid": "validate", "test": "test", "predict": "predict"}
# A module may set these to steer Lightning, and here nothing would happen.
_SETTINGS = {
    *("gradient_clip_val", "gradient_clip_algorithm", "val_check_interval", "val_check_batch"),
    *("check_val_every_n_epoch", "limit_train_batches", "limit_val_batches", "limit_test_batches"),
    *("reload_dataloaders_every_n_epochs", "callbacks", "datamodule", "optimizers"),
}
# Lightning's Trainer has these too, so `hasattr` must not say that it lacks them.
_NOT_IN_ITS_CLASS = {
    *("fit_loop", "validate_loop", "test_loop", "predict_loop", "val_check_batch"),
    *("limit_predict_batches", "_accelerator_connector", "_checkpoint_connector"),
    *("_data_connector", "_logger_connector"),
}


class NeedsData(Exception):
    """A hook has asked for the data, where a module is rebuilt without it."""


def module_of(run: RunView) -> Any:
    models = list(run.models.values())
    if len(models) != 1 or not is_lightning(models[0], "LightningModule"):
        raise InputError("it takes one model, which is a LightningModule")
    return models[0]


class Trainer:
    """Answers the questions that modules usually ask. Any other is refused by name.

    Its `strategy` is Lightning's own, which calls the hooks around backward and an optimizer's
    step. `source` is the data's `Source`, or None where the module is rebuilt without the data.
    """

    global_rank = local_rank = node_rank = num_sanity_val_steps = 0
    reload_dataloaders_every_n_epochs = overfit_batches = 0
    world_size = num_devices = num_nodes = 1
    limit_train_batches = limit_val_batches = limit_test_batches = 1.0
    log_every_n_steps = 50
    is_global_zero = True
    sanity_checking = fast_dev_run = interrupted = received_sigterm = False
    logger: Any = None
    predict_dataloaders: Any = None
    progress_bar_callback = checkpoint_callback = early_stopping_callback = None
    gradient_clip_algorithm = min_epochs = min_steps = ckpt_path = None
    callbacks = checkpoint_callbacks = early_stopping_callbacks = num_sanity_val_batches = ()

    def __init__(self, run: RunView, source: Any) -> None:
        self._run, self.source, pipeline = run, source, run.pipeline
        self.lightning_module = self.model = module = module_of(run)
        refuse_unsupported(module)
        self.package = package = package_of(module)
        self._states = package.trainer.states
        self.state = self._states.TrainerState(status=self._states.TrainerStatus.RUNNING)
        self.profiler = package.profilers.PassThroughProfiler()
        kind = {"cuda": "CUDAAccelerator", "mps": "MPSAccelerator"}.get(run.device.type)
        self.accelerator = accelerator = getattr(package.accelerators, kind or "CPUAccelerator")()
        self.strategy = package.strategies.SingleDeviceStrategy(run.device, accelerator)
        self.strategy.connect(module)
        plugins, mixed = package.plugins, _PRECISIONS.get(pipeline["run"]["precision"])
        self.strategy.precision_plugin = self.precision_plugin = (
            plugins.MixedPrecision(mixed, run.device.type) if mixed else plugins.Precision()
        )
        self.accumulate_grad_batches: int = pipeline["step"].get("accumulate_grad_batches", 1)
        self._clip_norm: float | None = pipeline["run"].get("clip_norm")
        self._stated_length = Span(str(pipeline["run"]["length"]))
        self._validate_every = Span(str(pipeline["run"]["validate_every"]))
        self.may_lack_validation = run.length != self._stated_length
        """Until it has had one, in a short trial such as that of `find-lr`."""
        self.current_epoch = self.global_step = 0
        self.should_stop = self.is_last_batch = False
        self.book = Logbook(module, pipeline.get("metrics", {}))
        self.layer_hooks: list[str] = []
        """Those before training that have added or replaced layers."""
        self._layers = layers_of(module)
        self._is_placed = self._has_started = self._has_optimizers = self._may_log = False
        self._parts: list[Any] = []
        self._depth = 0
        self._told_length: float | None = None
        if (
            source is not None
            and "logger" not in pipeline["step"]
            and LightningRule.DEFAULT_LOGGER.applies()
        ):
            self.logger = _default_logger(package, run)
        self._connect()

    def __getattr__(self, name: str) -> NoReturn:
        if name == "barebones":  # The first thing that Lightning's own `log` asks for.
            raise InputError("self.log was called outside the module's hooks")
        is_lightnings = name in _NOT_IN_ITS_CLASS or hasattr(self.package.Trainer, name)
        if is_lightnings and not name.startswith("__"):
            raise InputError(f"the module uses trainer.{name}, which is not supported")
        raise AttributeError(f"'Trainer' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            raise InputError(f"the module sets trainer.{name}, which is not supported")
        super().__setattr__(name, value)

    # A copy of the data module must not take the whole run with it.

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    # Calling the module.

    @contextmanager
    def attached(self) -> Iterator[None]:
        """`self.log` is swapped only for the block, so that the module can go back to Lightning."""
        parts = () if self._depth else self._parts
        for part in parts:
            vars(part).update(log=self._log, _trainer=self)
        self._depth += 1
        try:
            yield
        except self.package.utilities.exceptions.MisconfigurationException as error:
            raise InputError(str(error)) from error
        finally:
            self._depth -= 1
            for part in parts:
                del vars(part)["log"]

    def enter(self, split: str) -> None:
        """Sets what `training`, `validating` and the like say."""
        self.state.fn = self._states.TrainerFn(split if split in ("test", "predict") else "fit")
        self.state.stage = self._states.RunningStage(_STAGES[split])
        self.book.split, self._may_log = split, True

    @contextmanager
    def outside_loop(self, fn: str) -> Iterator[None]:
        """For hooks such as `setup`, of the Trainer's method `fn`: "fit", "test" or "predict".

        "valid" is the validation of a fit.
        """
        module, outer = self.lightning_module, (copy.copy(self.state), self.book.split)
        may_log, is_fit = self._may_log, fn in ("fit", "valid")
        self.enter("train" if fn == "fit" else fn)
        self._may_log = False
        builds = any(defines(module, hook) for hook in ("setup", "configure_model"))
        if builds and is_fit and not self._is_placed and LightningRule.TRAINER_HOOKS.applies():
            _as_before_the_move(module, self._run.device)
        # As under Trainer.test(ckpt_path=...), what is scored is the trained weights.
        keeps_weights = builds and not is_fit and self._has_started
        trained = copy.deepcopy(module.state_dict()) if keeps_weights else None
        try:
            with self.attached():
                yield
        finally:
            (self.state, self.book.split), self._may_log = outer, may_log
        if trained is not None:
            module.load_state_dict(trained, strict=False)
        if builds and not is_fit:
            self._place()

    def before_loaders(self, fn: str = "fit") -> None:
        """What Lightning does between `setup` and its request for the loaders."""
        self._note_layers("setup")
        with self.outside_loop(fn):
            self.configure_model()
        self._place()
        # A logger or an optimizer of the pipeline's is built later, and the hooks must see it.
        pipeline = self._run.pipeline
        uses = [table["use"] for table in pipeline["optimizers"].values()]
        if fn == "fit" and uses == ["lightning.optimizer"] and not pipeline["step"].get("logger"):
            self.configure_optimizers()
            self.start_fit()

    def set_up_stored_run(self) -> None:
        """In a run from before version 3, the module's `setup` comes after the data is loaded."""
        if not self._is_placed:
            self._is_placed = True
            if self.source.owner is not self.lightning_module:
                with self.outside_loop("fit"):
                    self.lightning_module.prepare_data()
                    self.lightning_module.setup(stage="fit")
            self._place()

    def configure_model(self) -> None:
        for hook in ("configure_sharded_model", "configure_model"):
            if defines(self.lightning_module, hook):
                getattr(self.lightning_module, hook)()
                self._note_layers(hook)

    def configure_optimizers(self) -> list[Any]:
        """It asks the module again only if the pipeline has changed the length of an epoch."""
        told = self._told_length
        if not self._has_optimizers or (told is not None and told != self.num_training_batches):
            if not defines(self.lightning_module, "configure_optimizers"):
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
        before, self._layers = self._layers, layers_of(self.lightning_module)
        if self._layers != before and self.state.fn != "test":
            self.layer_hooks.append(hook)

    def _place(self) -> None:
        self.lightning_module.to(self._run.device)
        self._is_placed = True
        self._connect()

    def _connect(self) -> None:
        modules = self.lightning_module.modules()
        self._parts = [each for each in modules if is_lightning(each, "LightningModule")]
        for part in self._parts:
            vars(part)["_trainer"] = self
        if self.source is not None and self.source.datamodule is not None:
            self.source.datamodule.trainer = self

    def _log(self, name: str, *arguments: Any, **options: Any) -> None:
        if not self._may_log:
            raise InputError(f'the module logs "{name}" outside training and evaluation')
        self.book.log(name, *arguments, **options)

    # The rest has the names and meanings of Lightning's Trainer.

    @property
    def training(self) -> bool:
        return bool(self.state.stage == "train")

    @property
    def validating(self) -> bool:
        return bool(self.state.stage == "validate")

    @property
    def testing(self) -> bool:
        return bool(self.state.stage == "test")

    @property
    def predicting(self) -> bool:
        return bool(self.state.stage == "predict")

    @property
    def evaluating(self) -> bool:
        return self.validating or self.testing

    @property
    def optimizers(self) -> list[Any]:
        return self.strategy.optimizers  # type: ignore[no-any-return]

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return self.strategy.lr_scheduler_configs  # type: ignore[no-any-return]

    @property
    def gradient_clip_val(self) -> float | None:
        return self._clip_norm

    @property
    def device_ids(self) -> list[int]:
        return [self._run.device.index or 0]

    @property
    def precision(self) -> str:
        return str(self.precision_plugin.precision)

    @property
    def scaler(self) -> Any:
        return vars(self.precision_plugin).get("scaler")

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return self.book.callback_metrics()

    @property
    def logged_metrics(self) -> dict[str, torch.Tensor]:
        return self.book.logged_metrics()

    @property
    def check_val_every_n_epoch(self) -> int | None:
        every = self._validate_every
        return math.ceil(every.count) if every.unit == "epochs" else None

    @property
    def val_check_interval(self) -> float | None:
        every = self._validate_every
        return min(float(every.count), 1.0) if every.unit == "epochs" else self._run.steps_in(every)

    @property
    def enable_validation(self) -> bool:
        return defines(self.lightning_module, "validation_step") and bool(self._data.has("valid"))

    @property
    def loggers(self) -> Sequence[Any]:
        return [] if self.logger is None else [self.logger]

    @property
    def default_root_dir(self) -> str:
        return str(self._run.folder)

    log_dir = default_root_dir

    def print(self, *values: Any, **options: Any) -> None:
        print(*values, **options)

    @property
    def _data(self) -> Any:
        if self.source is None:
            raise NeedsData
        return self.source

    @property
    def datamodule(self) -> Any:
        return self._data.datamodule

    @property
    def train_dataloader(self) -> Any:
        return self._data.loader("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._data.loader("valid")

    @property
    def test_dataloaders(self) -> Any:
        return self._data.loader("test") if self.testing else None

    @property
    def num_training_batches(self) -> float:
        self._told_length = self._run.steps_in(EPOCH) or _length(self._data.as_one("train"))
        return self._told_length

    @property
    def num_val_batches(self) -> list[float]:
        return _lengths(self.val_dataloaders)

    @property
    def num_test_batches(self) -> list[float]:
        return _lengths(self.test_dataloaders)

    @property
    def estimated_stepping_batches(self) -> int:
        """The optimizer's steps. `run.length` counts batches."""
        length, each = self._run.length, self.accumulate_grad_batches
        batches, in_epoch = self._run.steps_in(length), self.num_training_batches
        if batches is None and length.unit == "epochs" and math.isfinite(in_epoch):
            batches = math.ceil(length.count * in_epoch)  # The data is still being built.
        if batches is None:
            raise InputError("the module asks for the number of steps; give run.length in steps")
        if not math.isfinite(in_epoch):
            return batches // each
        epochs, rest = divmod(batches, int(in_epoch))
        return epochs * math.ceil(in_epoch / each) + rest // each

    @property
    def max_steps(self) -> int:
        is_open = self._run.length.unit in ("epochs", "seconds")
        return -1 if is_open else self.estimated_stepping_batches

    @property
    def max_epochs(self) -> int:
        length = self._stated_length
        return math.ceil(length.count) if length.unit == "epochs" else -1


def _default_logger(package: Any, run: RunView) -> Any:
    """Lightning's own choice. It writes nothing until the module sends it something."""
    try:
        return package.loggers.TensorBoardLogger(run.folder, flush_secs=5)
    except ModuleNotFoundError:
        return package.loggers.CSVLogger(run.folder)


def _as_before_the_move(module: Any, device: torch.device) -> None:
    """In `setup`, Lightning has the weights on the CPU, and `self.device` is where they will go."""
    module.cpu()
    for part in module.modules():
        if is_lightning(part, "LightningModule"):
            vars(part)["_device"] = device


def _length(loader: Any) -> float:
    with suppress(TypeError, NotImplementedError):
        if isinstance(loader, Sized):
            return len(loader)
    return math.inf


def _lengths(loaders: Any) -> list[float]:
    return list(map(_length, flattened(loaders)))
