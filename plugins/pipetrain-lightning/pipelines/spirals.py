"""An ordinary LightningModule and its data, which know nothing of pipetrain."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy


class Classifier(lightning.LightningModule):
    def __init__(self, width=32, lr=0.03):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
        )
        self.accuracy = BinaryAccuracy()

    def forward(self, points):
        return self.layers(points)

    def training_step(self, batch, batch_idx):
        points, labels = batch
        return nn.functional.cross_entropy(self(points), labels)

    def validation_step(self, batch, batch_idx):
        points, labels = batch
        scores = self(points)
        self.accuracy.update(scores.argmax(1), labels)
        self.log("val_loss", nn.functional.cross_entropy(scores, labels))
        self.log("val_acc", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Spirals(lightning.LightningDataModule):
    def __init__(self, batch_size=32):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(spirals(2000, seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(spirals(400, seed=1), self.batch_size)

    def predict_dataloader(self):
        return DataLoader(spirals(8, seed=2).tensors[0], self.batch_size)


def spirals(count, seed):
    radii = 0.3 + 2 * torch.rand(count, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(count) % 2
    return TensorDataset(
        torch.view_as_real(torch.polar(radii, 3 * radii + torch.pi * labels)), labels
    )
