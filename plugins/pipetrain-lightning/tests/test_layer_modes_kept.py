"""A layer that starts in evaluation mode stays in that mode, as under Lightning."""

import copy

import lightning
import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from pipetrain_lightning import fit
from torch import nn
from torch.utils.data import DataLoader
from training_kit import points


class WithBackbone(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.BatchNorm1d(4).eval(), nn.Linear(4, 3)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_backbone_in_evaluation_mode_trains_as_under_lightnings_trainer():
    ours, loader = WithBackbone(), DataLoader(points(20), 5)
    theirs = copy.deepcopy(ours)
    fit(ours, loader, out="run")
    lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(theirs, loader)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
