"""A LightningModule under pipetrain, against Lightning's own Trainer."""

from pathlib import Path

import lightning
import pytest
import torch
from lightning_kit import lightning_trainer, loader
from pipeline_kit import in_empty_folder  # noqa: F401
from pipetrain_lightning import fit
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics.classification import MulticlassF1Score
from training_kit import assert_same_run

import pipetrain
from pipetrain import InputError
from pipetrain.testing import check_device, check_hooks, check_resume, check_state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")

PIPELINE = Path(__file__).parents[1] / "pipelines" / "spirals.toml"
EPOCHS = {"run.length": "4 epochs"}


class Module(lightning.LightningModule):
    def __init__(self, configure=lambda optimizer, trainer: optimizer, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 3)
        )
        self.f1, self.train_f1 = MulticlassF1Score(3), MulticlassF1Score(3)
        self.configure, self.gathered, self.rates, self.losses = configure, [], [], []

    def training_step(self, batch, batch_idx):
        scores = self.layers(batch[0])
        loss = nn.functional.cross_entropy(scores, batch[1]) * (1 + self.current_epoch / 10)
        self.train_f1(scores, batch[1])
        self.log("train_f1", self.train_f1, on_epoch=True)
        self.log("train_loss", loss, on_epoch=True)
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.losses.append(loss.item())
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        scores = self.layers(batch[0])
        self.f1.update(scores, batch[1])
        self.gathered.append(scores)
        self.log_dict({"val_loss": nn.functional.cross_entropy(scores, batch[1]), "f1": self.f1})
        self.log("largest", scores.max(), reduce_fx="max")
        self.log("firsts", (batch[1] == 0).sum().float(), reduce_fx=torch.sum)
        self.log("weighted", scores.mean(), batch_size=batch_idx + 1)
        return scores.std()

    def on_validation_epoch_end(self):
        self.log("median", torch.cat(self.gathered).median())
        self.gathered.clear()

    def test_step(self, batch, batch_idx):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return self.configure(torch.optim.SGD(self.parameters(), 0.2, momentum=0.5), self.trainer)


class Points(lightning.LightningDataModule):
    def setup(self, stage):
        self.rows = slice(22) if stage == "fit" else slice(34, 43)

    def train_dataloader(self):
        return loader(self.rows)

    def val_dataloader(self):
        return [loader(slice(22, 34), as_list=True)]

    def test_dataloader(self):
        return loader(self.rows)


def plateau(monitor, **options):
    def configure(optimizer, trainer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.2)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": monitor, **options},
        }

    return configure


def by_step(optimizer, trainer):
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, trainer.estimated_stepping_batches)
    return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 2}]


@pytest.mark.parametrize(
    "configure",
    [
        lambda optimizer, trainer: [optimizer],
        lambda optimizer, trainer: (
            [optimizer],
            [lr_scheduler.CosineAnnealingLR(optimizer, trainer.max_epochs)],
        ),
        by_step,
        plateau("val_loss"),
        plateau("train_loss_epoch"),
        plateau("median", frequency=2),
    ],
    ids=["none", "by epoch", "by step", "plateau", "on training", "on a hook's value"],
)
def test_losses_rates_and_logs_equal_lightnings(configure):
    theirs, trainer = Module(configure), lightning_trainer(max_epochs=4)
    trainer.fit(theirs, Points())
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    ours = Module(configure)
    run = fit(ours, Points(), out="run", overrides=EPOCHS)
    assert run.train["loss"].tolist() == theirs.losses
    assert run.train["lr"].tolist() == pytest.approx(theirs.rates)
    valid, train = (run.summary[split].iloc[-1] for split in ("valid", "train"))
    for name in ("val_loss", "f1", "largest", "firsts", "weighted", "median"):
        assert valid[name] == pytest.approx(logged[name], abs=1e-6), name
    assert valid["loss"] == pytest.approx(logged["val_loss"])
    assert train[["train_f1", "train_loss"]].tolist() == pytest.approx(
        [logged["train_f1_epoch"], logged["train_loss_epoch"]]
    )
    tested = trainer.test(theirs, Points(), verbose=False)[0]["accuracy"]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert run.summary["test"]["logged_accuracy"].item() == pytest.approx(tested)
    assert "log" not in vars(ours)


def test_a_new_module_resumes_exactly_from_the_middle_of_an_epoch():
    def train(out, **options):
        module = Module(plateau("val_loss"), dropout=0.3)
        data = loader(slice(22), shuffle=True), loader(slice(22, 34))
        return fit(module, *data, out=out, overrides=EPOCHS, **options), module.losses

    whole, losses = train("whole")
    train("run", until="12 steps")
    run, kept = train("run", resume=True)
    assert_same_run(run, whole, splits=("train", "valid"))
    assert kept == losses
    assert whole.train["lr"].nunique() > 1


def test_a_module_may_have_its_own_loaders():
    module = type("Whole", (Module,), {"train_dataloader": lambda self: loader(slice(12))})()
    assert fit(module, module, out="run").train["size"].tolist() == [5, 5, 2]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"configure_callbacks": lambda self: []}, "configure_callbacks"),
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
        (
            {"on_train_epoch_end": lambda self: self.trainer.fit_loop},
            "trainer.fit_loop",
        ),
        (
            {"on_train_epoch_end": lambda self: setattr(self.trainer, "limit_val_batches", 0)},
            "trainer.limit_val_batches",
        ),
        ({"on_train_batch_start": lambda self, batch, index: -1}, "ending an epoch"),
        (
            {
                "on_train_epoch_start": lambda self: self.trainer.strategy.setup_optimizers(
                    self.trainer
                )
            },
            "replacing optimizers",
        ),
        ({"configure_optimizers": lambda self: None}, "gave no optimizer"),
        ({"on_fit_start": lambda self: self.log("early", 1.0)}, 'logs "early" outside'),
        ({"optimizer_step": lambda self, *given: None}, "optimizer_closure"),
        (
            {"configure_optimizers": lambda self: [torch.optim.SGD(self.parameters())] * 2},
            "multiple optimizers",
        ),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(members, message):
    with pytest.raises(InputError, match=message):
        fit(type("Odd", (Module,), members)(), loader(slice(10)), out="run")


def test_the_trainer_has_the_same_attributes_as_lightnings():
    class Asking(Module):
        def on_train_epoch_end(self):
            trainer = self.trainer
            self.answers = (
                (hasattr(trainer, "my_flag"), getattr(trainer, "_mine", 3)),
                (trainer.check_val_every_n_epoch, trainer.val_check_interval),
                (trainer.enable_validation, type(trainer.accelerator)),
                {name: value.item() for name, value in trainer.logged_metrics.items()},
            )

    theirs, ours = Asking(), Asking()
    lightning_trainer(max_epochs=2, check_val_every_n_epoch=2).fit(theirs, Points())
    overrides = {"run.length": "2 epochs", "run.validate_every": "2 epochs"}
    fit(ours, Points(), out="run", overrides=overrides)
    assert ours.answers[:3] == theirs.answers[:3]
    assert ours.answers[3] == pytest.approx(theirs.answers[3])


def test_a_scheduler_that_monitors_an_unlogged_value_is_refused():
    with pytest.raises(InputError, match='watches "val_lose"'):
        fit(Module(plateau("val_lose")), Points(), out="c")


def test_the_default_step_points_to_this_plugin(capsys):
    module = type("Plain", (Module,), {"forward": lambda self, points: self.layers(points)})()
    tables = {
        "data": loader(slice(10)),
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam"},
    }
    pipetrain.train(tables | {"model": module})
    assert "use pipetrain-lightning" in capsys.readouterr().err


@pytest.mark.slow
def test_the_plugin_passes_the_test_kit():
    check_hooks("lightning")
    for check in (check_state, check_resume):
        check(PIPELINE)
    check_device(PIPELINE, allow_syncs=True)  # torchmetrics checks its inputs' values.


@pytest.mark.parametrize("as_list", [False, True])
def test_a_data_module_that_splits_anew_in_each_setup_tests_on_no_training_row(as_list):
    class Resplit(lightning.LightningDataModule):
        def setup(self, stage):
            self.rows = torch.randperm(40).split([30, 10])

        def train_dataloader(self):
            self.trained = set(self.rows[0].tolist())
            return loader(self.rows[0], as_list)

        def test_dataloader(self):
            return loader(self.rows[1], as_list)

    run = fit(Module(), data := Resplit(), out="run")
    unseen = set(data.rows[1].tolist()) - data.trained
    assert run.summary["test"]["size"].item() == len(unseen) < 10
