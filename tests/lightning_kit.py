"""Small modules and data, and Lightning's own Trainer to compare with."""

import logging

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

POINTS = torch.cat(
    [torch.randn(n, 4, generator=torch.Generator().manual_seed(n % 2)) for n in (34, 9)]
)
LABELS = POINTS[:, :3].argmax(1)


def loader(rows, as_list=False, **options):
    dataset = TensorDataset(POINTS[rows], LABELS[rows])
    return DataLoader(list(dataset) if as_list else dataset, 5, **options)


def lightning_trainer(package=lightning, **options):
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    quiet = {
        "logger": False,
        "enable_checkpointing": "callbacks" in options,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, points):
        return self.layers(points)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Splits(lightning.LightningDataModule):
    """An epoch has five batches, and the last is short."""

    def train_dataloader(self):
        return loader(slice(22))

    def val_dataloader(self):
        return loader(slice(22, 34))

    def test_dataloader(self):
        return loader(slice(34, 43))
