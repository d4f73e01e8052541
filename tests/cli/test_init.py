import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from chat_kit import tiny_chat_model
from example_kit import ROOT
from image_kit import write_images
from photo_kit import save, scene
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from split_kit import days, rows, saved

import pipetrain
from pipetrain import Span
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.starters import installed_starters

SHAPES = ROOT / "pipelines/shapes"
SMALL_ENCODER = {"model.encoder": "test_resnet", "model.pretrained": False, "data.size": 32}


def test_init_writes_a_valid_pipeline_into_a_new_folder(capsys):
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
        if labels in parts:
            continue
        for path in Path("my photos").glob(labels):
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
def test_init_detects_the_kind_of_data_and_its_pipeline_trains(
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
def test_init_detects_chats_and_their_pipeline_trains(capsys):
    pytest.importorskip("pipetrain_lm")
    write(
        "chats.jsonl",
        "".join(
            f'{{"prompt": "{row}?", "completion": "{row}.", "user": {row % 5}, '
            f'"at": "2024-01-{row + 10}"}}\n'
            for row in range(20)
        ),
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


def written(capsys, data, *flags):
    status, _, err = command(capsys, "init", "--data", data, *flags)
    assert status == 0, err
    return tomllib.loads(Path("pipeline.toml").read_text())


WHO = np.arange(40) % 8
DATES = days(range(40))


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({}, {}),
        ({"date": DATES}, {"time": "date"}),
        ({"date": DATES, "patient": WHO}, {"group": "patient", "time": False}),
        ({"date": DATES, "store_id": WHO}, {"group": False, "time": "date"}),
        ({"date": DATES, "user": np.where(WHO, WHO, np.nan)}, {"group": "user", "time": False}),
        ({"date": DATES.strftime("%Y%m%d")}, {"time": "date"}),
        ({"month": DATES.strftime("%b %Y")}, {"time": "month"}),
        ({"month": DATES.strftime("%b-%y")}, {"time": False}),
        ({"seen": DATES.where(WHO > 0)}, {"time": False}),
        ({'the "start"': DATES, "end": DATES[::-1]}, {"time": 'the "start"'}),
        ({"date": DATES, "y": ["a"] * 33 + ["b"] * 7}, {"time": False}),
    ],
)
def test_init_settles_the_split_and_says_how(columns, keys, capsys):
    saved(rows(40, **columns))
    assert written(capsys, "d.csv", "--target", "y")["split"] == {"valid": 0.2} | keys
    assert ("valid = 0.2\n# " in Path("pipeline.toml").read_text()) == bool(keys)
    assert (
        pipetrain.train("pipeline.toml", overrides={"run.length": "1 step"}).summary["valid"].size
    )


@pytest.mark.parametrize(
    ("labels", "loss", "monitor", "separator", "is_moved"),
    [
        (np.arange(12) / 7, "mse", "mae", None, False),
        ([0, 90, 180] * 4, "cross_entropy", "accuracy", None, False),
        (["turn left", "turn right"] * 6, "cross_entropy", "accuracy", None, False),
        (["red fox", "red wolf", "fox"] * 4, "cross_entropy", "accuracy", None, True),
        (["cat", "dog", "cat dog"] * 4, "bce", "f1", " ", True),
        (["cat|fish", "dog"] * 6, "bce", "f1", "|", True),
    ],
)
def test_init_suits_a_photos_labels(labels, loss, monitor, separator, is_moved, capsys):
    files = [f"{number}.png" for number in range(12)]
    write_images(Path("set"), *files)
    pd.DataFrame({"file": files, "y": labels}).to_csv("set/labels.csv", index=False)
    tables = written(capsys, "set", "--target", "y")
    assert (tables["loss"]["use"], tables["savers"]["checkpoint"]["monitor"]) == (loss, monitor)
    assert (tables["data"].get("separator"), "augment" in tables["loader"]) == (separator, is_moved)
    run = pipetrain.train("pipeline.toml", overrides={"run.length": "1 step", "data.size": 8})
    assert np.isfinite(run.summary["valid"][monitor]).all()


@pytest.mark.parametrize(
    ("targets", "task"),
    [
        (np.arange(120).reshape(40, 3) % 5 < 2, "multilabel"),
        ((np.arange(120).reshape(40, 3) % 5 < 2) * 1.0, "multilabel"),
        (np.eye(4)[WHO % 4], "classification"),
        (np.arange(120).reshape(40, 3), "regression"),
        (np.arange(40) * 100, "regression"),
    ],
)
def test_init_suits_an_arrays_targets(targets, task, capsys):
    written(capsys, arrays(np.arange(80.0).reshape(40, 2), targets))
    run = pipetrain.train("pipeline.toml", overrides={"run.length": "1 step"})
    assert run.attributes["task"]["use"] == task


@pytest.mark.parametrize(
    ("train", "valid", "group", "size"),
    [
        (WHO, WHO, False, 40),
        (WHO, WHO + 4, "patient", 20),
        (range(40), range(30, 70), "patient", 30),
    ],
)
def test_init_settles_ids_that_the_datas_own_splits_share(train, valid, group, size, capsys):
    x = np.arange(160.0).reshape(2, 40, 2)
    labels = dict.fromkeys(["y_train", "y_val"], np.arange(40) % 3)
    np.savez("d.npz", x_train=x[0], x_val=x[1], patient_train=train, patient_val=valid, **labels)
    assert written(capsys, "d.npz")["split"]["group"] == group
    run = pipetrain.train("pipeline.toml", overrides={"run.length": "1 step"})
    assert run.attributes["data"]["sizes"]["valid"] == size


@pytest.mark.parametrize("kind", ["vision.masks", "detection.boxes"])
def test_inits_split_of_a_roboflow_export_keeps_copies_together(kind, capsys):
    if kind not in installed_starters():
        pytest.skip("its plugin is not installed")
    for number in range(15):
        name = f"shot{number // 3}_jpg.rf.{number:032x}"
        pixels, mask, _ = scene(number)
        save(Path(f"d/train/images/{name}.png"), pixels)
        if kind == "vision.masks":
            save(Path(f"d/train/masks/{name}.png"), mask)
        else:
            write(f"d/train/labels/{name}.txt", "0 0.5 0.5 0.2 0.2")
    written(capsys, "d")
    run = pipetrain.train("pipeline.toml", overrides={"run.length": "1 step"} | SMALL_ENCODER)
    listed = pipetrain.read_runs(run, table="splits")
    held_out = listed["name"][listed["split"] == "valid"].str.extract(r"(shot\d)")[0]
    assert held_out.value_counts().tolist() == [3]


def test_a_table_of_photos_is_read_with_the_key_that_its_error_asks_for(capsys):
    write_images(Path("photos"), "0.png", "1.png", "2.png", "3.png")
    write("photos/labels.csv", 'file,label,note\n0,a,x\n1,b,"y\n2,a,z"\n3,b,x\n4,a,x\n')
    init = ("init", "--data", "photos", "--target", "label")
    status, _, err = command(capsys, *init)
    assert (status, "--set data.multiline=" in err) == (2, True)
    assert command(capsys, *init, "--set", "data.multiline=true")[0] == 0
    assert load_plan("pipeline.toml").data.options["multiline"] is True
