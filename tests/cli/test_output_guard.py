"""No command writes over or into a run's data, and `predict` replaces only its own files."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from image_kit import write_images
from photo_kit import write_masks
from PIL import Image
from pipeline_kit import in_empty_folder, write  # noqa: F401
from record_kit import command

import pipetrain

COMMON = """
drop = ["reporters.progress"]
run.length = "2 steps"
loader.batch_size = 4
loss.use = "cross_entropy"
optimizer.use = "adam"
"""
TABLE = """
data = { use = "table", path = "rows.csv", valid = "valid.csv", target = "y" }
model = { use = "mlp", hidden = [4] }
reporters.csv.use = "csv"
"""
MASKS = """
data = { use = "vision.masks", root = "ROOT", size = 8, cache = "cache" }
model.use = "./net.py:net"
"""


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def refusal(capsys, *arguments):
    before = contents()
    said = command(capsys, *arguments, status=2)
    assert contents() == before
    return said


@pytest.fixture
def table():
    rows = pd.DataFrame({"x": np.arange(24) / 7, "y": ["u", "v"] * 12})
    rows[:16].to_csv("rows.csv", index=False)
    rows[16:].to_csv("valid.csv", index=False)
    rows.to_csv("new.csv", index=False)
    pipetrain.train(write("p.toml", COMMON + TABLE), out="run")


def on_masks(root, out="run"):
    write_masks(Path(root), {"train": 4, "valid": 2})
    write("net.py", "import torch\ndef net(): return torch.nn.Conv2d(3, 4, 1)")
    return pipetrain.train(write("p.toml", COMMON + MASKS.replace("ROOT", root)), out=out)


def test_a_table_and_the_runs_own_files_are_kept(table, capsys):
    Path("link.csv").symlink_to("rows.csv")
    Path("hard.csv").hardlink_to("valid.csv")
    Path("record.csv").symlink_to("run/stats.h5")
    for out, cause in {
        "rows.csv": "the run's data",
        "run/../valid.csv": "the run's data",
        "link.csv": "the run's data",
        "hard.csv": "the run's data",
        "record.csv": "belongs to a run",
        "run/checkpoints/a.csv": "belongs to a run",
        "run/csv/train.csv": "not on record",
    }.items():
        assert cause in refusal(capsys, "records", "run", "--out", out)
        assert cause in refusal(capsys, "predict", "run", "new.csv", "--out", out)
    assert "belongs to a run" in refusal(capsys, "evaluate", "run", "--out", "run/checkpoints")
    assert "belongs to a run" in refusal(capsys, "run", "p.toml", "--out", "run/checkpoints/a")
    write("mine/csv/train.csv", "a,b")
    assert "reporters.csv would overwrite" in refusal(capsys, "run", "p.toml", "--out", "mine")
    for _ in range(2):
        command(capsys, "records", "run", "--out", "run/train.csv")


def test_data_that_has_moved_is_kept(table, capsys):
    command(capsys, "export", "run")
    assert "not on record" in refusal(
        capsys, "records", "run", "--out", write("copy/rows.csv", "x")
    )
    Path("rows.csv").rename("renamed.csv")
    assert "not on record" in refusal(capsys, "records", "run", "--out", "renamed.csv")
    for _ in range(2):
        command(capsys, "records", "run", "--out", "train.csv")
    command(capsys, "export", "run")


def test_predict_replaces_only_an_unedited_table_of_its_own(table, capsys):
    predict = ("predict", "run", "new.csv", "--out")
    command(capsys, *predict, "answers.csv")
    command(capsys, "predict", "run", "valid.csv", "--out", "answers.csv")
    assert len(pd.read_csv("answers.csv")) == 8
    assert "the input" in refusal(capsys, "predict", "run", "answers.csv", "--out", "answers.csv")
    with Path("answers.csv").open("a") as file:
        file.write("checked\n")
    assert "you have edited" in refusal(capsys, *predict, "answers.csv")
    assert "not on record" in refusal(capsys, *predict, write("mine.csv", "a,b"))


def test_records_replaces_its_own_table_but_no_other(table, capsys):
    assert "not on record" in refusal(capsys, "records", "run", "--out", "new.csv")
    for name in ("train", "summary/valid"):
        command(capsys, "records", "run", "--table", name, "--out", "steps.csv")
    assert list(pd.read_csv("steps.csv")["step"]) == [2]


@pytest.mark.slow
def test_no_command_writes_into_a_folder_of_data(capsys):
    Path("store").mkdir()
    Path("set/valid").mkdir(parents=True)
    Path("set/valid/masks").symlink_to(Path("store").absolute())
    Path("alias").symlink_to("set")
    on_masks("set")
    write("sweep.toml", Path("p.toml").read_text() + "sweep.seeds = 2")
    for arguments in (
        ("predict", "run", "set/train/images", "--out", "set/train/masks"),
        ("predict", "run", "set/train/images", "--out", "alias/predicted"),
        ("predict", "run", "set/train/images", "--out", "store"),
        ("plot", "run", "--out", "set/train/masks/s0_0.png"),
        ("plot", "run/stats.h5", "--out", "store/s0_0.png"),
        ("report", "run", "--out", "set/report.html"),
        ("records", "run", "--out", "set/rows.csv"),
        ("replay", "run", "--step", 1, "--out", "set/train/images/new.png"),
        ("find-lr", "p.toml", "--out", "set/train/images/new.png"),
        ("export", "run", "--out", "set/model.pt2"),
        ("evaluate", "run", "--out", "set/train/images"),
        ("fork", "run", "--step", 1, "--out", "set/train/fork"),
        ("run", "p.toml", "--out", "set/train/new/run"),
        ("sweep", "sweep.toml", "--out", "set/train/images"),
    ):
        assert "the run's data" in refusal(capsys, *arguments), arguments
    assert "holds the data" in refusal(capsys, "run", "p.toml", "--out", ".")
    shutil.move("set", "moved")
    arguments = ("predict", "run", "moved/valid/images/s0_0.png", "--out", "moved/train/images")
    assert "moved" in refusal(capsys, *arguments)


def test_corrected_masks_are_kept_and_a_refusal_writes_nothing(capsys):
    on_masks("set")
    predict = ("predict", "run", "set/train/images", "--out")
    for _ in range(2):
        command(capsys, *predict, "predicted")
    Path("predicted/s0_0.png").unlink()
    Image.new("L", (5, 5), 1).save("predicted/s1_3.png")
    assert "s1_3.png, which you have edited" in refusal(capsys, *predict, "predicted")
    command(capsys, "predict", "run", "set/valid/images", "--out", "predicted")

    shutil.copytree("set/train/images", "new/images")
    command(capsys, "predict", "run", "new/images", "--out", "new/masks")
    said = command(capsys, "run", "p.toml", "--set", "data.root=new", status=2)
    assert "are predictions; to train on them, delete" in said

    write_images(Path("mine"), "s1_2.png")
    assert "not on record" in refusal(capsys, *predict, "mine")
    Path("mine/s1_2.png").rename("mine/other.png")
    for _ in range(2):
        command(capsys, *predict, "mine")
    assert pipetrain.toolkit.list_data(Path("mine")) == [Path("mine/other.png")]


@pytest.mark.slow
def test_data_in_the_projects_own_folder_leaves_room_for_output(capsys):
    first = on_masks(".", out="runs/a")
    for _ in range(2):
        command(capsys, "predict", "runs/a", ".", "--out", "images")
        command(capsys, "records", "runs/a", "--out", "tables/train.csv")
    assert len(list(Path("images").rglob("*.png"))) == 12
    for out in ("train/masks", "valid/labels"):
        assert "the run's data" in refusal(capsys, "predict", "runs/a", "valid", "--out", out)
    second = pipetrain.train("p.toml", out="runs/b")
    assert second.attributes["data_fingerprint"] == first.attributes["data_fingerprint"]
