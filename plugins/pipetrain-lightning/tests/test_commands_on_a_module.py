"""`load_model`, `export` and `find-lr` on the run or the pipeline of a LightningModule."""

import json
from pathlib import Path

import pytest
import torch
from lightning_kit import POINTS
from pipeline_kit import in_empty_folder  # noqa: F401

import pipetrain
from pipetrain.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CODE = """
import torch
from lightning_kit import Classifier, Splits

class Cooling(Classifier):
    def __init__(self, temperature: float = 1.0, shift: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.shift = shift

    def forward(self, points, mask=None):
        return self.layers(points) / self.hparams.temperature + self.shift

    def on_train_epoch_start(self):
        self.hparams.temperature /= 2

class WholeBatch(Classifier):
    def forward(self, batch):
        points, labels = batch
        return self.layers(points)

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self(batch), batch[1])

class Constant(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)

class WarmingUp(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
"""


def pipeline(module):
    Path("modules.py").write_text(CODE)
    Path("p.toml").write_text(f"""
        run.length = "2 epochs"
        data = {{ use = "lightning.data", source.use = "./modules.py:Splits" }}
        model.use = "./modules.py:{module}"
        optimizer.use = "lightning.optimizer"
        step.use = "lightning.steps"
    """)
    return "p.toml"


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    assert not stop.value.code


def test_what_a_hook_sets_in_hparams_is_saved_and_a_new_option_wins():
    pipetrain.train(pipeline("Cooling"), out="run", until="7 steps")
    pipetrain.train("p.toml", out="run", resume=True)
    module = pipetrain.load_model("run", checkpoint="last", overrides={"model.shift": 3.0})
    assert (module.hparams.temperature, module.hparams.shift, module.shift) == (0.25, 3, 3)


@pytest.mark.parametrize(("name", "count"), [("Cooling", 1), ("WholeBatch", 2)])
def test_an_export_takes_the_same_arguments_as_forward(name, count):
    pipetrain.train(pipeline(name), out="run")
    command("export", "run", "--out", "model.pt2")
    parts = [POINTS, torch.zeros(len(POINTS), dtype=torch.long)][:count]
    expected = pipetrain.load_model("run")(parts if count > 1 else POINTS)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(*parts), expected)


def test_the_modules_own_scheduler_does_not_change_the_rates_that_find_lr_tries(capsys):
    def losses(name):
        command("find-lr", pipeline(name), "--steps", "50", "--json")
        return json.loads(capsys.readouterr().out)["losses"]

    assert losses("WarmingUp") == losses("Constant")
