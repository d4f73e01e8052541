"""Which of a module's values chooses its best weights."""

import lightning
import pytest
import torch
from pipetrain_lightning import fit
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric


class Line(lightning.LightningModule):
    """Its weight is 1 - 0.8 ** step, so at step 3 it is nearest to validation's 0.5."""

    def __init__(self, way):
        super().__init__()
        self.way, self.weight, self.mean = way, torch.nn.Parameter(torch.zeros(())), MeanMetric()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        return (self.weight - 1) ** 2

    def validation_step(self, batch):
        loss = (self.weight - 0.5) ** 2
        if self.way == "logged":
            self.log("val_loss", loss)
        elif self.way == "metric":
            self.mean.update(loss)
            self.log("val/loss", self.mean)
        return {"loss": loss} if self.way == "dict" else self.weight

    def on_validation_epoch_end(self):
        if self.way == "at the end":
            self.log("val_loss", (self.weight - 0.5) ** 2)


@pytest.mark.parametrize(
    ("way", "step"), [("logged", 3), ("metric", 3), ("dict", 3), ("at the end", 3), ("bare", 6)]
)
def test_only_what_is_called_a_loss_chooses_the_weights(tmp_path, way, step):
    train, valid = (DataLoader(TensorDataset(torch.arange(4.0) + at), 4) for at in (0, 10))
    module = Line(way)
    run = fit(module, train, valid, out=tmp_path / "run", overrides={"run.length": "6 epochs"})
    assert run.weights.step == step
    assert module.weight.item() == pytest.approx(1 - 0.8**step)
