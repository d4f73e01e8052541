"""Which logged or returned value selects a module's best weights."""

import lightning
import pytest
import torch
from pipetrain_lightning import fit
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

import pipetrain


class Line(lightning.LightningModule):
    """The weight is 1 - 0.8 ** step, which is nearest to validation's target of 0.5 at step 3."""

    def __init__(self, reporting):
        super().__init__()
        self.reporting, self.weight, self.mean = (
            reporting,
            torch.nn.Parameter(torch.zeros(())),
            MeanMetric(),
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        return (self.weight - 1) ** 2

    def validation_step(self, batch):
        loss = (self.weight - 0.5) ** 2
        if self.reporting == "logged":
            self.log("val_loss", loss)
        elif self.reporting == "metric":
            self.mean.update(loss)
            self.log("val/loss", self.mean)
        return {"loss": loss} if self.reporting == "dict" else self.weight

    def test_step(self, batch):
        self.log("weight", self.weight)

    def on_validation_epoch_end(self):
        if self.reporting == "at the end":
            self.log("val_loss", (self.weight - 0.5) ** 2)


def train(reporting, folder, overrides=None, **options):
    train, valid, test = (
        DataLoader(TensorDataset(torch.arange(4.0) + start), 4) for start in (0, 9, 19)
    )
    module = Line(reporting)
    overrides = {"run.length": "6 epochs", "data.test": test, **(overrides or {})}
    return module, fit(module, train, valid, out=folder / "run", overrides=overrides, **options)


@pytest.mark.parametrize(
    ("reporting", "step"),
    [("logged", 3), ("metric", 3), ("dict", 3), ("at the end", 3), ("bare", 6)],
)
def test_only_a_value_named_loss_selects_the_best_weights(tmp_path, reporting, step):
    module, run = train(reporting, tmp_path, {"savers.checkpoint.use_best": True})
    assert run.weights.step == step
    assert module.weight.item() == pytest.approx(1 - 0.8**step)


@pytest.mark.parametrize(
    "overrides", [{"savers.checkpoint.monitor": "loss"}, {"savers.checkpoint": {"monitor": "loss"}}]
)
def test_an_explicit_monitor_selects_the_weights(tmp_path, overrides):
    module, _ = train("logged", tmp_path, overrides)
    assert module.weight.item() == pytest.approx(1 - 0.8**3)


@pytest.mark.slow
def test_fit_leaves_and_tests_the_last_weights_and_keeps_the_best_beside_them(tmp_path):
    train("at the end", tmp_path, until="4 steps")
    module, run = train("at the end", tmp_path, resume=True)
    last, best = (
        pipetrain.load_model(tmp_path / "run", checkpoint=name, overrides={"model": Line("")})
        for name in (None, "best")
    )
    assert run.weights.step == 6
    tested = run.summary["test"]["weight"].item()
    assert module.weight.item() == last.weight.item() == tested == pytest.approx(1 - 0.8**6)
    assert best.weight.item() == pytest.approx(1 - 0.8**3)
