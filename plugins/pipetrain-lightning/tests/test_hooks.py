"""Every hook of a module and its data module, against Lightning's own Trainer."""

import copy
import inspect
import signal
from contextlib import suppress
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.core import hooks
from lightning_kit import POINTS, Classifier, Splits, assert_same_weights, lightning_trainer, loader
from pipeline_kit import in_empty_folder  # noqa: F401
from pipetrain_lightning import fit
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics import MeanMetric
from training_kit import assert_same_run

import pipetrain
from pipetrain.testing import simulated_gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")

DATA_HOOKS = [name for name in vars(hooks.DataHooks) if name[0] != "_" and "predict" not in name]
MODULE_HOOKS = [
    *(name for name in vars(hooks.ModelHooks) if name[0] != "_" and "sharded" not in name),
    *("prepare_data", "setup", "teardown", "configure_optimizers", "lr_scheduler_step"),
    *("training_step", "validation_step", "test_step", "backward", "optimizer_step"),
    *("optimizer_zero_grad", "configure_gradient_clipping", "clip_gradients"),
]


class Logging(Classifier):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("by_step", loss)
        self.log("by_both", loss, on_epoch=True)
        self.log("by_epoch", loss, on_step=False, on_epoch=True)
        return {"loss": loss, "extra": batch_idx}

    def validation_step(self, batch, batch_idx):
        self.mean.update(loss := self.loss(batch))
        self.log_dict({"val_loss": loss, "val_mean": self.mean})
        return loss

    def on_train_epoch_end(self):
        self.log("gap", self.trainer.callback_metrics["by_epoch"] - 1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2)
        plateau = {"monitor": "by_step", "interval": "step", "frequency": 2}
        return [optimizer], [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"},
            lr_scheduler.StepLR(optimizer, 1, 0.5),
            {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "gap"},
            {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), **plateau},
        ]


class Manual(Logging):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.layers[position].parameters(), 0.1) for position in (0, 3)]


def describe(value):
    if isinstance(value, torch.Tensor):
        return value.sum().item()
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, int | float | str | None):
        return value
    return "a closure" if callable(value) else type(value).__name__


def with_recorded_hooks(base, names, calls):
    """A `base` whose hooks append their arguments and the trainer's state to `calls`."""

    def recording(name):
        def hook(self, *arguments, **options):
            trainer, original = self.trainer, getattr(base, name)
            module = trainer.lightning_module
            given = inspect.signature(original).bind(self, *arguments, **options).arguments
            seen = [trainer.state.fn, trainer.state.stage, trainer.current_epoch]
            takes_gradients = name == "test_dataloader" or torch.is_grad_enabled()
            seen += [trainer.global_step, module.training, takes_gradients]
            if name.endswith(("epoch_end", "batch_end", "train_end", "validation_end")):
                seen += [trainer.callback_metrics, trainer.is_last_batch]
                seen += [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]
            if trainer.testing and "_end" in name:  # Trainer.test starts with no values.
                seen = seen[:6]
            calls.append((base.__name__, name, describe([*given.values()][1:] + seen)))
            return original(self, *arguments, **options)

        return hook

    return type(base.__name__, (base,), {name: recording(name) for name in names})()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "overrides"),
    [
        (Logging, {}, {}),
        (
            Logging,
            {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
            {"step.accumulate_grad_batches": 2, "run.clip_norm": 0.5},
        ),
        (Logging, {"check_val_every_n_epoch": 2}, {"run.validate_every": "2 epochs"}),
        (Manual, {}, {}),
    ],
    ids=["automatic", "accumulating", "some validations", "manual"],
)
def test_every_hook_comes_in_lightnings_order_and_sees_the_same_state(kind, options, overrides):
    def pair(calls):
        return with_recorded_hooks(kind, MODULE_HOOKS, calls), with_recorded_hooks(
            Splits, DATA_HOOKS, calls
        )

    ours, theirs, trainer = [], [], lightning_trainer(max_epochs=2, **options)
    trainer.fit(*(given := pair(theirs)))
    trainer.test(*given, verbose=False)
    fit(*pair(ours), out="run", overrides={"run.length": "2 epochs", **overrides})
    if "check_val_every_n_epoch" in options:  # Lightning asks for that loader only when it is due.
        ours, theirs = (
            [call for call in calls if call[1] != "val_dataloader"] for calls in (ours, theirs)
        )
    assert len(theirs) > 200
    for position, call in enumerate(theirs):
        assert ours[position] == call, theirs[position - 3 : position]
    assert len(ours) == len(theirs)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_should_stop_ends_the_run_where_lightning_does(hook):
    def stop(self, *_):
        self.trainer.should_stop = self.global_step >= 7

    ours, theirs = (type("Stops", (Classifier,), {hook: stop})() for _ in range(2))
    (trainer := lightning_trainer(max_epochs=4)).fit(theirs, Splits())
    run = fit(ours, Splits(), out="run", overrides={"run.length": "4 epochs"})
    assert len(run.train) == trainer.global_step < 20
    assert run.summary["valid"]["loss"].iloc[-1] == trainer.callback_metrics["val_loss"].item()
    assert_same_weights(ours, theirs)


def test_should_stop_at_an_epochs_start_lets_no_batch_train():
    def stop(self):
        self.trainer.should_stop = self.current_epoch == 1

    ours, theirs = (
        type("Stops", (Classifier,), {"on_train_epoch_start": stop})() for _ in range(2)
    )
    lightning_trainer(max_epochs=4).fit(theirs, Splits())
    fit(ours, Splits(), out="run", overrides={"run.length": "4 epochs"})
    assert_same_weights(ours, theirs)


class Swapping(Logging):
    """Swaps in other weights for validation, by means of hooks."""

    stop_at = None

    def on_validation_start(self):
        self.layers[0].weight.data *= 2

    def on_validation_end(self):
        self.layers[0].weight.data /= 2

    def on_train_end(self):
        self.layers[3].weight.data += 1

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        if (self.trainer.state.stage, self.global_step, batch_idx) == type(self).stop_at:
            signal.raise_signal(signal.SIGINT)

    on_test_batch_end = on_validation_batch_end


@pytest.mark.slow
@pytest.mark.parametrize("place", [("validate", 5, 0), ("validate", 12, 1), ("test", 12, 0)])
def test_a_signal_inside_an_evaluation_changes_nothing(place, monkeypatch):
    def train(out, **options):
        return fit(Swapping(), Splits(), out=out, overrides={"run.length": "12 steps"}, **options)

    whole = train("whole")
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Swapping, "stop_at", place)
        train("run")
    assert pipetrain.open_run("run").status == "interrupted"
    assert_same_run(train("run", resume=True), whole)


class TrainModeValidation(Classifier):
    """Validates with BatchNorm in training mode, and with gradients enabled."""

    def on_validation_model_eval(self):
        self.eval()
        self.layers[1].train()
        torch.set_grad_enabled(True)

    def validation_step(self, batch, batch_idx):
        (slope,) = torch.autograd.grad(self.loss(batch), self.layers[0].bias)
        self.log("slope", slope.norm())


def test_a_hook_may_choose_the_modes_of_an_evaluation():
    ours, theirs, trainer = (
        TrainModeValidation(),
        TrainModeValidation(),
        lightning_trainer(max_epochs=2),
    )
    trainer.fit(theirs, Splits())
    run = fit(ours, Splits(), out="run", overrides={"run.length": "2 epochs"})
    assert run.summary["valid"]["slope"].iloc[-1] == trainer.callback_metrics["slope"].item()
    assert_same_weights(ours, theirs)


class LateHead(Classifier):
    """Creates the last layer in a hook, at every call of that hook."""

    def __init__(self, hook):
        super().__init__()
        self.hook, self.shift = hook, 0.0

    def add_head(self, hook):
        if hook == self.hook or (hook == "setup" and self.hook == "from the data"):
            width = self.trainer.datamodule.classes if self.hook == "from the data" else 3
            self.head = nn.Linear(3, width, bias=False)
            nn.init.eye_(self.head.weight)

    def setup(self, stage):
        self.add_head("setup")

    def configure_model(self):
        self.add_head("configure_model")

    def on_train_start(self):
        self.add_head("on_train_start")

    def on_train_epoch_end(self):
        self.shift += 0.5

    def forward(self, points):
        return self.head(self.layers(points + self.shift))


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["setup", "from the data", "configure_model", "on_train_start"])
def test_layers_that_a_hook_adds_are_trained_tested_and_loaded(hook):
    ours, theirs, data = LateHead(hook), LateHead(hook), type("Data", (Splits,), {"classes": 3})
    lightning_trainer(max_epochs=2).fit(theirs, data())
    run = fit(ours, data(), out="run", overrides={"run.length": "2 epochs"})
    assert_same_weights(ours, theirs)
    given = {"model": LateHead(hook)} | (
        {"data.source.use": data} if hook == "from the data" else {}
    )
    loaded = pipetrain.load_model("run", overrides=given)
    assert torch.equal(loaded(POINTS), theirs.eval()(POINTS))
    (whole,) = torch.utils.data.DataLoader(data().test_dataloader().dataset, 9)
    assert run.summary["test"]["loss"].item() == pytest.approx(loaded.loss(whole).item())


def test_setup_comes_before_the_move_to_the_gpu_and_the_optimizer_after_it():
    seen = []

    class Probing(Classifier):
        def setup(self, stage):
            seen.append((self.device.type, self.layers[0].weight.device.type))
            self.mean = MeanMetric()

        def configure_optimizers(self):
            seen.append((self.mean.device.type, self.layers[0].weight.device.type))
            return super().configure_optimizers()

    with simulated_gpu():
        fit(Probing(), loader(slice(10)), out="run", overrides={"run.device": "cuda"})
    assert seen == [("cuda", "cpu"), ("cuda", "cuda")]


class Averaging(Classifier):
    """Validates with averaged weights, which only the checkpoint hooks can save."""

    def __init__(self):
        super().__init__()
        vars(self)["average"] = copy.deepcopy(self.layers).eval()

    def on_before_zero_grad(self, optimizer):
        for average, weight in zip(self.average.parameters(), self.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.3)

    def forward(self, points):
        return self.layers(points) if self.training else self.average(points)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.average.load_state_dict(checkpoint["average"])


@pytest.mark.slow
def test_state_from_the_checkpoint_hooks_is_restored():
    def train(out, **options):
        module = Averaging()
        return module, fit(
            module, Splits(), out=out, overrides={"run.length": "2 epochs"}, **options
        )

    trained, whole = train("whole")
    train("run", until="7 steps")
    assert_same_run(train("run", resume=True)[1], whole)
    loaded = pipetrain.load_model("run", overrides={"model": Averaging()})
    assert torch.equal(loaded(POINTS), trained.eval()(POINTS))


def test_a_module_of_the_package_pytorch_lightning_trains_too():
    members = {name: vars(Classifier)[name] for name in ("forward", "loss", "training_step")}
    members["configure_optimizers"] = Classifier.configure_optimizers
    ours = type("Old", (pytorch_lightning.LightningModule,), members)()
    ours.layers = Classifier().layers
    theirs = copy.deepcopy(ours)
    fit(ours, loader(slice(22)), out="run")
    lightning_trainer(pytorch_lightning, max_epochs=1).fit(theirs, loader(slice(22)))
    assert_same_weights(ours, theirs)


def test_self_logger_writes_the_modules_metrics():
    def send(self):
        self.logger.log_metrics({"sent": 7.0})

    sends = type("Sends", (Classifier,), {"on_fit_start": send})
    logger = {"use": lambda: lightning.pytorch.loggers.CSVLogger("own", version=0)}
    fit(sends(), loader(slice(10)), out="a", overrides={"step.logger": logger})
    assert "7.0" in Path("own/lightning_logs/version_0/metrics.csv").read_text()
    fit(sends(), loader(slice(10)), out="b")
    assert any(
        b"sent" in file.read_bytes() for file in Path("b/lightning_logs/version_0").iterdir()
    )
    fit(Classifier(), loader(slice(10)), out="c")
    assert not Path("c/lightning_logs").exists()
