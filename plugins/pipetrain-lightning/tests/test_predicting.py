"""`pipetrain predict` for a LightningModule, against `Trainer.predict`."""

import io
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning_kit import lightning_trainer
from pipeline_kit import command, in_empty_folder, write  # noqa: F401

import pipetrain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CODE = """
import lightning, torch
from torch.utils.data import DataLoader, TensorDataset

POINTS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))

class Plain(lightning.LightningModule):
    def setup(self, stage):
        self.layer = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.5))
    def forward(self, points):
        return self.layer(points)
    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Pairs(Plain):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        points, _ = batch
        scores = self(points)
        names = [f"class {label}" for label in scores.argmax(1).tolist()]
        return {"scores": scores, "best": names, "loader": dataloader_idx}

class First(Plain):
    def predict_step(self, batch):
        return self(batch[0]).numpy()

class Points(lightning.LightningDataModule):
    def __init__(self, kind="plain"):
        super().__init__()
        self.kind = kind
    def train_dataloader(self):
        return DataLoader(TensorDataset(POINTS, POINTS), 4)
    def predict_dataloader(self):
        if self.kind == "plain":
            return DataLoader(POINTS[:5], batch_size=2)
        parts = POINTS[:5].split(3)
        return [DataLoader(TensorDataset(part, part), batch_size=2) for part in parts]
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch if torch.is_tensor(batch) else [2 * batch[0], *batch[1:]]

def with_printed_hooks(base, names):
    def printing(name):
        def hook(self, *arguments, **options):
            if self.trainer.state.fn == "predict":
                print("hook", base.__name__, name, torch.is_inference_mode_enabled())
            return getattr(base, name)(self, *arguments, **options)
        return hook
    return type("Printing", (base,), {name: printing(name) for name in names})

BOTH = ["prepare_data", "setup", "teardown"]
SPANS = ("", "epoch_", "batch_")
ENDS = [f"on_predict_{span}{end}" for span in SPANS for end in ("start", "end")]
PrintingModule = with_printed_hooks(Plain, [*BOTH, *ENDS, "on_predict_model_eval", "predict_step"])
PrintingData = with_printed_hooks(Points, [*BOTH, "predict_dataloader", "on_before_batch_transfer"])
"""


def trained(module, source="Points", kind="plain"):
    """Trains a run, and returns the result of `Trainer.predict` with the run's weights."""
    write("code.py", CODE)
    tables = {
        "data": {"use": "lightning.data", "source": {"use": f"./code.py:{source}", "kind": kind}},
        "model": {"use": f"./code.py:{module}"},
        "optimizer": {"use": "lightning.optimizer"},
        "step": {"use": "lightning.steps"},
    }
    pipetrain.train(tables, out="run", quiet=True)
    checkpoint = {"state_dict": pipetrain.load_model("run").state_dict()}
    torch.save(checkpoint | {"pytorch-lightning_version": "2.0.0"}, "theirs.ckpt")
    code = runpy.run_path("code.py")
    return lightning_trainer().predict(code[module](), code[source](kind), ckpt_path="theirs.ckpt")


def table(capsys, *arguments):
    capsys.readouterr()
    status, out, errors = command(capsys, "predict", "run", *arguments)
    assert not status, errors
    return pd.read_csv(io.StringIO(out), dtype={"name": str}).set_index("name"), errors


def assert_close(columns, expected):
    np.testing.assert_allclose(columns.to_numpy(), expected, rtol=1e-6)


def test_forward_predicts_by_default_and_the_hooks_come_in_lightnings_order(capsys):
    theirs = torch.cat(trained("PrintingModule", "PrintingData"))
    lightning_hooks = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith("hook")
    ]
    rows, errors = table(capsys)
    assert list(rows) == ["prediction_0", "prediction_1", "prediction_2"]
    assert list(rows.index) == list("01234")
    assert_close(rows, theirs)
    assert [line for line in errors.splitlines() if line.startswith("hook")] == lightning_hooks

    assert not command(capsys, "predict", "run", "--out", "arrays")[0]
    np.testing.assert_array_equal(np.load("arrays/4.npy"), theirs[4])


def test_several_loaders_and_a_dict_of_predictions(capsys):
    theirs = [batch for loader in trained("Pairs", kind="pairs") for batch in loader]
    rows, _ = table(capsys)
    assert list(rows.index) == ["0/0", "0/1", "0/2", "1/0", "1/1"]
    assert_close(rows.filter(like="scores_"), torch.cat([answer["scores"] for answer in theirs]))
    assert rows["best"].tolist() == [name for batch in theirs for name in batch["best"]]
    assert rows["loader"].tolist() == [0, 0, 0, 1, 1]
    assert json.loads(command(capsys, "predict", "run", "--json")[1])[3]["name"] == "1/0"


@pytest.mark.parametrize(
    ("module", "kind"), [("Plain", "plain"), ("Pairs", "pairs"), ("First", "plain")]
)
def test_a_file_takes_the_form_that_predict_step_needs(module, kind, capsys):
    trained(module, kind=kind)
    points = runpy.run_path("code.py")["POINTS"][:3]  # As many rows as the module has outputs.
    expected = pipetrain.load_model("run")(2 * points).detach()
    np.save("new.npy", points.double())
    assert_close(table(capsys, "new.npy")[0].iloc[:, :3], expected)

    np.savez("new.npz", points, points)
    status, _, errors = command(capsys, "predict", "run", "new.npz")
    if module == "Plain":
        assert (status, "cannot take this file's rows" in errors) == (2, True)
    else:
        assert_close(table(capsys, "new.npz")[0].iloc[:, :3], expected)
    Path("new.csv").write_text("a,b,c\n1,2,3\n")
    assert "Give a .npy" in command(capsys, "predict", "run", "new.csv")[2]
