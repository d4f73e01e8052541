"""The attributes of Lightning's Trainer that a module or a data module may read."""

import math
from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any, NoReturn, Self

import torch

from pipetrain import InputError, RunView, Span
from pipetrain_lightning.combined_loaders import flatten_loaders
from pipetrain_lightning.hooks import is_lightning, overrides_hook, package_of, refuse_unsupported
from pipetrain_lightning.logged_metrics import LoggedMetrics
from pipetrain_lightning.rules import LightningRule

EPOCH = Span("1 epoch")
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
# A module may set these to steer Lightning, which would have no effect here.
_SETTINGS = {
    *("gradient_clip_val", "gradient_clip_algorithm", "val_check_interval", "val_check_batch"),
    *("check_val_every_n_epoch", "limit_train_batches", "limit_val_batches", "limit_test_batches"),
    *("reload_dataloaders_every_n_epochs", "callbacks", "datamodule", "optimizers"),
}
# Lightning's Trainer has these too, though its class does not show them.
_INSTANCE_ATTRIBUTES = {
    *("fit_loop", "validate_loop", "test_loop", "predict_loop", "val_check_batch"),
    *("limit_predict_batches", "_accelerator_connector", "_checkpoint_connector"),
    *("_data_connector", "_logger_connector"),
}


class NeedsData(Exception):
    """A hook has asked for the data while the module is being rebuilt without it."""


def module_of(run: RunView) -> Any:
    models = list(run.models.values())
    if len(models) != 1 or not is_lightning(models[0], "LightningModule"):
        raise InputError("it takes one model, which is a LightningModule")
    return models[0]


class TrainerAttributes:
    """The attributes of Lightning's Trainer. Reading an unsupported attribute is an error.

    `strategy` is Lightning's own, which calls the hooks around backward and an optimizer's step.
    `source` is the data's `Source`, or None where the module is rebuilt without the data.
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
        """True in a shortened run, such as that of `find-lr`, until its first validation."""
        self.current_epoch = self.global_step = 0
        self.should_stop = self.is_last_batch = False
        self.logged = LoggedMetrics(module, pipeline.get("metrics", {}))
        self._reported_epoch_length: float | None = None
        if (
            source is not None
            and "logger" not in pipeline["step"]
            and LightningRule.DEFAULT_LOGGER.applies()
        ):
            self.logger = _default_logger(package, run)

    def __getattr__(self, name: str) -> NoReturn:
        if name == "barebones":  # The first thing that Lightning's own `log` asks for.
            raise InputError("self.log was called outside the module's hooks")
        lightning_has_it = name in _INSTANCE_ATTRIBUTES or hasattr(self.package.Trainer, name)
        if lightning_has_it and not name.startswith("__"):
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
        return self.logged.callback_metrics()

    @property
    def logged_metrics(self) -> dict[str, torch.Tensor]:
        return self.logged.logged_metrics()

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
        return overrides_hook(self.lightning_module, "validation_step") and bool(
            self._data.has("valid")
        )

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
        self._reported_epoch_length = self._run.steps_in(EPOCH) or _length(
            self._data.host_loader("train")
        )
        return self._reported_epoch_length

    @property
    def num_val_batches(self) -> list[float]:
        return _lengths(self.val_dataloaders)

    @property
    def num_test_batches(self) -> list[float]:
        return _lengths(self.test_dataloaders)

    @property
    def estimated_stepping_batches(self) -> int:
        """The optimizer's steps. `run.length` counts batches."""
        length, accumulated = self._run.length, self.accumulate_grad_batches
        batches, in_epoch = self._run.steps_in(length), self.num_training_batches
        if batches is None and length.unit == "epochs" and math.isfinite(in_epoch):
            batches = math.ceil(length.count * in_epoch)  # The data is still being built.
        if batches is None:
            raise InputError("the module asks for the number of steps; give run.length in steps")
        if not math.isfinite(in_epoch):
            return batches // accumulated
        epochs, rest = divmod(batches, int(in_epoch))
        return epochs * math.ceil(in_epoch / accumulated) + rest // accumulated

    @property
    def max_steps(self) -> int:
        is_open = self._run.length.unit in ("epochs", "seconds")
        return -1 if is_open else self.estimated_stepping_batches

    @property
    def max_epochs(self) -> int:
        length = self._stated_length
        return math.ceil(length.count) if length.unit == "epochs" else -1


def _default_logger(package: Any, run: RunView) -> Any:
    """Lightning's default logger, which writes nothing until the module calls it."""
    try:
        return package.loggers.TensorBoardLogger(run.folder, flush_secs=5)
    except ModuleNotFoundError:
        return package.loggers.CSVLogger(run.folder)


def _length(loader: Any) -> float:
    with suppress(TypeError, NotImplementedError):
        if isinstance(loader, Sized):
            return len(loader)
    return math.inf


def _lengths(loaders: Any) -> list[float]:
    return list(map(_length, flatten_loaders(loaders)))
