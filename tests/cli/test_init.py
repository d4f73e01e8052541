import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from chat_kit import tiny_chat_model
from example_kit import ROOT
from pipeline_kit import command, in_empty_folder, write  # noqa: F401

import pipetrain
from pipetrain import Span
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.starters import installed_starters

SHAPES = ROOT / "pipelines/shapes"
SMALL_ENCODER = {"model.encoder": "test_resnet", "model.pretrained": False, "data.size": 32}


def test_init_writes_a_sound_pipeline_into_a_new_folder(capsys):
    assert command(capsys, "init", "new/folder")[0] == 0
    assert load_plan("new/folder/pipeline.toml").run.length == Span("5 epochs")


def test_init_never_overwrites(capsys):
    path = write("pipeline.toml", "mine")
    status, _, err = command(capsys, "init")
    assert (status, path.read_text()) == (2, "mine")
    assert "already exists" in err


def table():
    return shutil.copy(ROOT / "pipelines/flats.csv", "~Flats.CSV")


def arrays(inputs, targets):
    np.savez("some.npz", x=inputs, y=targets)
    return "some.npz"


def photos(*parts):
    """The generated pictures, with only these of their labels."""
    shutil.copytree(SHAPES, "my photos")
    for labels in ("labels.csv", "masks", "images/*.json"):
        for path in () if labels in parts else Path("my photos").glob(labels):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return "my photos"


def class_folders():
    for name in ("cat", "train"):
        shutil.copytree(SHAPES / "masks", f"pets/{name}")
    write("pets/README.md", "Pets.")
    return "pets"


def text():
    return write("plays/one/a.txt", "To be, or not to be.\n" * 99).parts[0]


IMAGES, NUMBERS = np.zeros((20, 8, 8), np.uint8), np.arange(20) / 7
CASES = [
    (table, "price", "table", "mae", {}),
    (table, "heating", "table", "accuracy", {}),
    (lambda: arrays(IMAGES, np.arange(20) % 2), None, "arrays", "accuracy", {}),
    (lambda: arrays(np.ones((20, 3)), NUMBERS), "y", "arrays", "mae", {}),
    (class_folders, None, "vision.folder", "accuracy", {}),
    (lambda: photos("labels.csv"), "largest", "vision.labelled", "accuracy", {}),
    (lambda: photos("labels.csv"), "cover", "vision.labelled", "mae", {}),
    (lambda: photos("masks"), None, "vision.masks", "iou", SMALL_ENCODER),
    (lambda: photos("images/*.json"), None, "detection.boxes", "map50", SMALL_ENCODER),
    (text, None, "lm.text", "perplexity", {"model.layers": 1}),
]


@pytest.mark.parametrize(("make", "target", "kind", "score", "smaller"), CASES)
def test_init_tells_the_kind_of_data_and_its_pipeline_trains(
    make, target, kind, score, smaller, capsys
):
    if kind not in installed_starters():
        pytest.skip("its plugin is not installed")
    flags = ["--target", target] if target else []
    status, out, err = command(capsys, "init", "else/where", "--data", make(), *flags)
    assert status == 0, err
    assert f"for {kind}." in out
    run = pipetrain.train("else/where/pipeline.toml", overrides={"run.length": "1 step"} | smaller)
    assert np.isfinite(run.summary["valid"][score]).all()


@pytest.mark.slow
def test_init_tells_chats_and_their_pipeline_trains(capsys):
    pytest.importorskip("pipetrain_lm")
    write(
        "chats.jsonl", "".join(f'{{"prompt": "{n}?", "completion": "{n}."}}\n' for n in range(20))
    )
    assert "for lm.chats." in command(capsys, "init", "--data", "chats.jsonl")[1]
    smaller = {"run.length": "1 step", "model.name": str(tiny_chat_model(Path("base").resolve()))}
    run = pipetrain.train("pipeline.toml", overrides=smaller)
    assert np.isfinite(run.summary["valid"]["perplexity"]).all()


def test_a_name_that_starts_with_a_tilde_is_not_a_home_folder(capsys):
    assert command(capsys, "init", "--data", table(), "--target", "price")[0] == 0
    assert tomllib.loads(Path("pipeline.toml").read_text())["data"]["path"] == "./~Flats.CSV"


def test_every_kind_has_a_starter_that_needs_no_data(capsys):
    for kind in installed_starters():
        status, out, _ = command(capsys, "init", kind, "--kind", kind)
        assert (status, "Name your data" in out) == (0, True)
        assert command(capsys, "check", f"{kind}/pipeline.toml")[0] == 0
        assert tomllib.loads(Path(kind, "pipeline.toml").read_text())["data"]["use"] == kind


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", SHAPES], "fits several kinds; with --kind, choose from"),
        (["--data", SHAPES / "labels.csv"], "say which column to predict with --target"),
        (["--data", SHAPES / "labels.csv", "--target", "covr"], 'did you mean "cover"'),
        (["--data", SHAPES, "--kind", "table"], "does not hold what table takes"),
        (["--data", SHAPES, "--kind", "vision.masks", "--target", "a"], "takes no --target"),
        (["--data", SHAPES / "masks"], "holds no kind of data that is known here"),
        (["--data", "absent"], "does not exist"),
        (["--kind", "masks"], 'did you mean "vision.masks"'),
        (["--target", "price"], "needs --data or --kind"),
        ([SHAPES / "labels.csv"], "give it as --data"),
    ],
)
def test_init_guesses_nothing_and_then_writes_nothing(flags, message, capsys):
    status, _, err = command(capsys, "init", *map(str, flags))
    assert (status, list(Path().iterdir())) == (2, [])
    assert message in err
