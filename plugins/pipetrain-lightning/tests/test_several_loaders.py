"""Several loaders for one split, against Lightning's own Trainer."""

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from lightning_kit import Classifier, Splits, assert_same_weights, lightning_trainer, loader
from pipeline_kit import in_empty_folder  # noqa: F401
from pipetrain_lightning import fit
from torch.utils.data import DistributedSampler
from training_kit import assert_same_run

from pipetrain import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")


class Domains(Splits):
    def val_dataloader(self):
        return [loader(slice(22, 29)), loader(slice(29, 35))]

    def test_dataloader(self):
        return {"near": loader(slice(35, 37)), "far": loader(slice(37, 43))}


class Comparing(Classifier):
    def __init__(self):
        super().__init__()
        self.calls = []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.calls.append(("transfer", dataloader_idx, batch[1].tolist()))
        return batch

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.calls.append(("end", batch_idx, dataloader_idx, self.trainer.num_val_batches))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))
        self.log(("first", "second")[dataloader_idx], batch_idx, add_dataloader_idx=False)

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("test_loss", self.loss(batch))


@pytest.mark.slow
def test_each_loader_has_its_own_calls_and_scores():
    def train(out, **options):
        module = Comparing()
        return module, fit(
            module, Domains(), out=out, overrides={"run.length": "2 epochs"}, **options
        )

    theirs, trainer = Comparing(), lightning_trainer(max_epochs=2)
    trainer.fit(theirs, Domains())
    logged = {"valid": dict(trainer.callback_metrics)}
    trainer.test(theirs, Domains(), verbose=False)
    logged["test"] = trainer.callback_metrics
    ours, whole = train("whole")
    assert_same_weights(ours, theirs)
    assert ours.calls == theirs.calls
    assert [len(values) for values in logged.values()] == [4, 2]
    for split, values in logged.items():
        for name, value in values.items():
            assert whole.summary[split][name].iloc[-1] == pytest.approx(value.item()), name
    train("run", until="7 steps")
    assert_same_run(train("run", resume=True)[1], whole)


def test_one_loaders_score_may_choose_the_best():
    name = "val_loss/dataloader_idx_1"
    overrides = {
        "run.length": "2 epochs",
        "metrics.far": {"use": "lightning.logged", "name": name},
        "savers.checkpoint.monitor": "max far",
    }
    run = fit(Comparing(), Domains(), out="run", overrides=overrides)
    assert run.weights.value == pytest.approx(run.summary["valid"][name].max())


class Paired(Classifier):
    def loss(self, batch):
        return super().loss(batch["long"]) + super().loss(batch["short"]) / 2

    def configure_optimizers(self):
        self.planned = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "min_size"])
def test_training_draws_from_all_of_its_loaders_at_once(mode):
    def data():
        loaders = {
            "long": loader(slice(22), sampler=DistributedSampler(range(22), 1, 0)),
            "short": loader(slice(22, 34), shuffle=True, generator=torch.Generator()),
        }
        return CombinedLoader(loaders, mode) if mode else loaders

    def train(out, **options):
        module = Paired()
        return module, fit(module, data(), out=out, overrides={"run.length": "3 epochs"}, **options)

    lightning_trainer(max_epochs=3).fit(theirs := Paired(), data())
    ours, whole = train("whole")
    assert_same_weights(ours, theirs)
    assert len(whole.train) == ours.planned == theirs.planned
    train("run", until="7 steps")
    assert_same_weights(train("run", resume=True)[0], theirs)


def test_a_step_that_cannot_tell_the_loaders_apart_is_refused():
    with pytest.raises(InputError, match="validation_step needs dataloader_idx"):
        fit(Classifier(), Domains(), out="run")
