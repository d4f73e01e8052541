"""`vision.labelled`: photos that a table names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from image_kit import everything, write_images
from photo_kit import output_of, predicted, save
from PIL import Image
from pipeline_kit import in_empty_folder, write  # noqa: F401
from sklearn.metrics import accuracy_score, f1_score, root_mean_squared_error

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.vision.data import labelled

ROOT = Path("photos")


def read(text, target="label", **options):
    table = write("labels.csv", text)
    given = {"root": ROOT, "labels": table, "file": "file", "size": 4, "cache": Path("cache")}
    return labelled(target=target, **given | options)


@pytest.mark.parametrize(
    "names",
    [
        ["a/007.jpg", "a/x.1.png", "b/Über.png"],
        ["007", "x.1", "Über"],
        ["./a/007", "A\\X.1.PNG", "u\u0308ber.png"],
        ["C:\\work\\photos\\a\\007.jpg", "photos/a/x.1.png", "b/Über.jpeg"],
    ],
)
def test_a_name_may_be_spelt_in_many_ways(names):
    files = ["a/007.jpg", "a/x.1.png", "b/Über.png"]
    write_images(ROOT, *files, "a/7.jpg")
    data = read("file,label\n" + "".join(f"{name},{row % 2}\n" for row, name in enumerate(names)))
    assert data.sample_names["train"] == files
    assert any("1 image(s) have no row" in note for note in data.notes)


@pytest.mark.parametrize(
    ("text", "options", "classes", "targets"),
    [
        ("file,label\n0,dog\n1,cat\n2,dog", {}, ["cat", "dog"], [1, 0, 1]),
        ("Pets\n\nFile;Label\n0;10\n\n1;9\n2;10", {}, ["9", "10"], [1, 0, 1]),
        ("file,label\n0,07\n1,09\n2,07", {}, ["07", "09"], [0, 1, 0]),
        ("file;label\n0;1,5\n1;2\n2;-3", {}, None, [1.5, 2, -3]),
        ("file,label\n0,1\n1,2\n2,1", {"task": "regression"}, None, [1, 2, 1]),
        ("file,label\n0,b; a\n1,\n2,b", {"separator": ";"}, ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        (
            "file,label\n0,10  2\n1,2\n2,10",
            {"separator": " "},
            ["2", "10"],
            [[1, 1], [1, 0], [0, 1]],
        ),
        (
            "file,b,a\n0,1,no\n1,0,Yes\n2,1.0,yes",
            {"target": ["b", "a"]},
            ["b", "a"],
            [[1, 0], [0, 1], [1, 1]],
        ),
        (
            "file,b,a\n0,4,0.5\n1,5,1\n2,6,2",
            {"target": ["b", "a"]},
            None,
            [[4, 0.5], [5, 1], [6, 2]],
        ),
    ],
)
def test_each_form_of_label_gives_its_classes_and_targets(text, options, classes, targets):
    write_images(ROOT, "0.png", "1.png", "2.png")
    data = read(text, **options)
    assert data.classes == classes
    assert everything(data.train)[1].tolist() == targets


def test_the_whole_photo_is_kept_and_stands_upright():
    pixels = np.random.default_rng(0).integers(256, size=(10, 40, 3), dtype=np.uint8)
    save(ROOT / "0.png", pixels)
    save(ROOT / "1.png", pixels, orientation=6)
    expected = np.asarray(Image.fromarray(pixels).resize((4, 4), Image.Resampling.BILINEAR))
    for image in everything(read("file,label\n0,a\n1,b").train)[0]:
        assert (image.permute(1, 2, 0).numpy() == expected).all()


def test_every_fault_is_named_by_its_row():
    write_images(ROOT, *(f"{name}.png" for name in ["0", "1", "2", "3", "4", "a/5", "b/5"]))
    text = "file,label\n0,cat\n1,dog\ngone,cat\n2,\n5,cat\n0,dog\n,cat\n1,dog\nc/3.png,cat"
    valid = write("valid.csv", "file,label\n4,cow\n1,dog")
    with pytest.raises(InputError) as caught:
        read(text.replace("c/3.png", "c/5.png"), valid=valid)
    for words in [
        "8 fault(s)",
        "labels.csv, row 4: there is no image 'gone'",
        'labels.csv, row 5: column "label" has no label',
        "labels.csv, row 6: '5' could be any of a/5.png, b/5.png",
        "labels.csv, row 7: 0.png is also in labels.csv, row 2",
        "labels.csv, row 8: it names no image",
        "labels.csv, row 10: there is no image 'c/5.png'",
        "valid.csv, row 2: column \"label\" has 'cow', which is not a class",
        "valid.csv, row 3: 1.png is also in labels.csv, row 3",
    ]:
        assert words in str(caught.value)
    assert read(text, skip_faulty=True).sample_names["train"] == ["0.png", "1.png", "3.png"]
    with pytest.raises(InputError, match='row 4: column "b" has 2, which is not 0 or 1'):
        read("file,a,b\n0,1,0\n1,0,1\n2,1,2", target=["a", "b"])


@pytest.mark.parametrize("kind", ["class", "labels", "number"])
def test_scores_are_those_of_what_predict_writes(kind, capsys):
    random = np.random.default_rng(0)
    colours = random.integers(256, size=(60, 3), dtype=np.uint8)
    for number, colour in enumerate(colours):
        save(ROOT / f"{number:03}.png", np.full((6, 9, 3), colour))
    flags = colours[:, :2] > 127
    table = pd.DataFrame(
        {"file": [f"{number:03}" for number in range(60)], "owner": np.arange(60) // 3}
    )
    table["class"] = np.where(flags[:, 0], "red", "dull")
    table["labels"] = ["|".join(np.array(["red", "green"])[row]) for row in flags]
    table["number"] = 5000 + 10.5 * colours[:, 0]
    table.to_csv("labels.csv", index=False)
    loss, metric = {
        "class": ("cross_entropy", "accuracy"),
        "labels": ("bce", "f1"),
        "number": ("mse", "rmse"),
    }[kind]
    data = {"use": "vision.labelled", "root": "photos", "labels": "labels.csv", "file": "file"}
    data |= {"target": kind, "size": 4, "cache": "cache"} | (
        {"separator": "|"} if kind == "labels" else {}
    )
    tables = {
        "run": {"length": "10 epochs", "validate_every": "10 epochs", "device": "cpu"},
        "data": data,
        "split": {"valid": 0.3, "group": "owner"},
        "loader": {"batch_size": 8, "augment": [{"use": "vision.flip"}]},
        "model": {"use": "mlp", "hidden": [16]},
        "loss": {"use": loss},
        "optimizer": {"use": "adam", "lr": 0.01},
        "metrics": {"score": {"use": metric}},
    }
    score = pipetrain.train(tables, out="run").summary["valid"].iloc[-1]["score"]
    held_out = [
        sample["index"]
        for sample in output_of(capsys, "errors", "run", "--count", "99", "--json")["worst"]
    ]
    assert len(held_out) == 3 * table["owner"][held_out].nunique()
    Path("labels.csv").unlink()
    rows = predicted(capsys, "run", ROOT)
    got = [rows[number]["prediction"] for number in held_out]
    if kind == "class":
        assert 0.7 < score == pytest.approx(accuracy_score(table["class"][held_out], got))
    elif kind == "labels":
        chosen = [[name in answer.split(";") for name in ("red", "green")] for answer in got]
        assert 0.7 < score == pytest.approx(f1_score(flags[held_out], chosen, average="macro"))
    else:
        expected = root_mean_squared_error(
            table["number"][held_out], torch.tensor(list(map(float, got)))
        )
        assert 200 > score == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("separator", [None, " "])
def test_classes_that_are_spelt_alike_are_named(separator):
    write_images(ROOT, "0.png", "1.png", "2.png", "3.png")
    data = read("file,label\n0,cat\n1,Cat\n2,dog\n3,cat.", separator=separator)
    assert 'Some classes are spelt alike but kept apart: "Cat", "cat", "cat.".' in data.notes


def test_multiline_settles_a_cell_whose_lines_look_like_rows():
    write_images(ROOT, "0.png", "1.png", "2.png", "3.png")
    text = 'file,label,note\n0,a,x\n1,b,"y\n2,a,z"\n3,b,x\n'
    with pytest.raises(InputError, match="multiline = true"):
        read(text)
    assert read(text, multiline=True).sample_names["train"] == ["0.png", "1.png", "3.png"]
    assert len(read(text, multiline=False).train) == 4
