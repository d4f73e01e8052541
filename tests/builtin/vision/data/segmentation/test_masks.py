"""`vision.masks`: how masks are read, and that scores are those of the files `predict` writes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from photo_kit import COLOURS, NAMES, as_stored, output_of, save, scene, write_masks
from PIL import Image, ImageFilter
from pipeline_kit import command, in_empty_folder  # noqa: F401
from sklearn.metrics import accuracy_score, f1_score, jaccard_score
from torch.nn import functional

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.core.tasks import segmentation_task
from pipetrain.builtin.vision.data import masks

ROOT = Path("scenes")
TABLE = dict(zip(NAMES, map(tuple, COLOURS.tolist()), strict=True))


def read(root=ROOT, pipeline=None, **options):
    run = SimpleNamespace(pipeline=pipeline or {})
    return masks(run, **{"root": root, "size": (16, 24), "cache": Path("cache")} | options)


def full_size_masks(dataset):
    return [mask.numpy() for mask in dataset.full_size_targets(torch.arange(len(dataset)))]


def pipeline(**tables):
    return {
        "run": {"length": "3 epochs", "device": "cpu"},
        "data": {"use": "vision.masks", "root": "scenes", "size": [16, 24], "cache": "cache"},
        "loader": {"batch_size": 4},
        "model": {"use": "torch.nn:Conv2d", "in_channels": 3, "out_channels": 3, "kernel_size": 1},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam", "lr": 0.2},
        "metrics": {"iou": {"use": "iou"}, "dice": {"use": "dice"}},
    } | tables


def with_void(mask, value=255):
    mask[-4:, :9] = value
    return mask


def palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(COLOURS.tobytes())
    return image


def shuffled_palette(mask):
    """As a program that shrinks PNG files leaves it: in another order in each file."""
    order = np.random.default_rng(mask.sum()).permutation(3).astype(np.uint8)
    image = Image.fromarray(order[mask])
    image.putpalette(COLOURS[order.argsort()].tobytes())
    return image


@pytest.mark.parametrize(
    ("draw", "classes", "names"),
    [
        (lambda mask: mask, None, ["0", "1", "2"]),
        (lambda mask: mask, 3, ["0", "1", "2"]),
        (lambda mask: mask.astype(np.uint16), NAMES, NAMES),
        (lambda mask: np.stack([mask] * 3, axis=2), NAMES, NAMES),
        (lambda mask: np.array([0, 128, 255], np.uint8)[mask], None, ["0", "128", "255"]),
        (lambda mask: mask * 100, NAMES, NAMES),
        (lambda mask: 9 - mask, {"a": 9, "b": 8, "c": 7}, ["a", "b", "c"]),
        (palette, NAMES, NAMES),
        (palette, TABLE, NAMES),
        (shuffled_palette, TABLE, NAMES),
        (COLOURS.__getitem__, TABLE, NAMES),
        (COLOURS.__getitem__, {"a": "#1e1e3c", "b": "#E62828", "c": "#28dc3c"}, ["a", "b", "c"]),
    ],
)
def test_every_way_to_save_a_mask_gives_the_same_labels(draw, classes, names):
    expected = list(write_masks(ROOT, {"train": 6}, draw)["train"].values())
    data = read(classes=classes)
    assert data.classes == names
    for index, (full_size, mask) in enumerate(
        zip(full_size_masks(data.train), expected, strict=True)
    ):
        assert (full_size == mask).all()
        small = Image.fromarray(mask).resize((24, 16), Image.Resampling.NEAREST)
        assert (data.train[index][1].numpy() == np.asarray(small)).all()


@pytest.mark.parametrize("draw", [COLOURS.__getitem__, shuffled_palette])
def test_colours_without_names_are_classes_in_order(draw):
    expected = write_masks(ROOT, {"train": 6}, draw)["train"]["s0_0"]
    data = read()
    assert data.classes == ["#1e1e3c", "#28dc3c", "#e62828"]
    assert (full_size_masks(data.train)[0] == np.array([0, 2, 1])[expected]).all()
    with pytest.raises(InputError, match=r"in colour.*#1e1e3c, #28dc3c"):
        read(classes=NAMES)


@pytest.mark.parametrize(
    ("draw", "suffix"),
    [
        (lambda mask: (mask > 0).astype(np.uint8) * 255, ".png"),
        (lambda mask: mask > 0, ".png"),
        (lambda mask: (mask > 0).astype(np.uint8) * 255, ".jpg"),
        (
            lambda mask: Image.fromarray((mask > 0) * np.uint8(255)).filter(
                ImageFilter.GaussianBlur(0.35)
            ),
            ".jpg",
        ),
    ],
)
def test_black_and_white_masks_are_two_classes_and_no_void(draw, suffix):
    expected = write_masks(ROOT, {"train": 4}, draw, suffix)["train"].values()
    data = read(classes=["ground", "thing"])
    assert data.preprocess.ignore_index is None
    for full_size, mask in zip(full_size_masks(data.train), expected, strict=True):
        assert (full_size == (mask > 0)).all()


@pytest.mark.parametrize(
    ("value", "options", "tables", "label"),
    [
        (255, {}, {}, -100),
        (255, {"classes": NAMES}, {"task": {"ignore_index": 255}}, 255),
        (3, {"void": 3}, {}, -100),
        (3, {}, {"task": {"ignore_index": 3}}, 3),
        (3, {"classes": NAMES}, {"losses": {"main": {"ignore_index": 3}}}, 3),
    ],
)
def test_void_is_no_class(value, options, tables, label):
    expected = write_masks(ROOT, {"train": 2}, lambda mask: with_void(mask, value))["train"]["s0_0"]
    data = read(pipeline=tables, **options)
    assert len(data.classes) == 3
    assert data.preprocess.ignore_index == label
    assert (
        full_size_masks(data.train)[0] == np.where(expected == value, label, expected.astype(int))
    ).all()
    assert f"{value} marks void" in data.notes[0]


@pytest.mark.parametrize(
    ("photo", "mask", "splits"),
    [
        ("images/{name}.png", "masks/{name}.png", ["train"]),
        ("Images/x/{name}.PNG", "Masks/x/{name}_mask.png", ["train"]),
        ("images/{split}/{name}.bmp", "masks/{split}/{name}.png", ["train", "valid"]),
        ("{split}/images/{name}.v2.png", "{split}/labels/{name}.v2.tif", ["train", "valid"]),
    ],
)
def test_each_layout_pairs_photos_with_their_masks(photo, mask, splits):
    for name, split in enumerate(["train", "train", "Val"]):
        pixels, labels, _ = scene(name)
        save(ROOT / photo.format(name=name, split=split), pixels)
        save(ROOT / mask.format(name=name, split=split), labels)
    data = read()
    assert list(data.sample_names) == splits
    found = [labels for split in splits for labels in full_size_masks(getattr(data, split))]
    assert [labels.tolist() for labels in found] == [scene(seed)[1].tolist() for seed in range(3)]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("drawn_on", ["upright", "stored", "own tag"])
def test_masks_agree_with_photos_that_exif_turns(drawn_on, suffix):
    for orientation in range(1, 9):
        pixels, mask, _ = scene(orientation, (32, 48))
        save(ROOT / "images" / f"{orientation}{suffix}", pixels, orientation)
        drawn = as_stored(mask, orientation) if drawn_on == "stored" else mask
        save(
            ROOT / "masks" / f"{orientation}.png",
            drawn,
            orientation if drawn_on == "own tag" else 1,
        )
    train = read(size=(32, 48)).train
    for index, full_size in enumerate(full_size_masks(train)):
        image, small = train[index]
        assert (full_size == scene(index + 1, (32, 48))[1]).all()
        assert (image.permute(1, 2, 0).numpy() == COLOURS[small]).all()


def test_every_fault_is_named_before_training():
    write_masks(ROOT, {"train": 8, "val": 2})
    photos, drawn = ROOT / "train/images", ROOT / "train/masks"
    (photos / "s0_0.png").unlink()
    (drawn / "s0_1.png").unlink()
    save(drawn / "s1_2.png", np.zeros((5, 7), np.uint8))
    (drawn / "s1_3.png").write_bytes(b"no image")
    (photos / "s2_4.png").write_bytes(b"")
    (drawn / "s2_5.png").rename(drawn / "s2_5.jpg")
    Image.open(drawn / "s2_5.jpg").convert("L").save(drawn / "s2_5.jpg", "JPEG")
    save(ROOT / "val/masks/s0_0.png", with_void(scene(8)[1], 7))
    with pytest.raises(InputError) as caught:
        read(classes=NAMES)
    for words in [
        "7 fault(s)",
        "train/masks/s0_0.png: train/images/ has no image",
        "train/images/s0_1.png: train/masks/ has no mask",
        "train/masks/s1_2.png: it is 7x5 pixels, but train/images/s1_2.png is",
        "train/masks/s1_3.png: it cannot be read",
        "train/images/s2_4.png: it cannot be read: it is empty",
        "train/masks/s2_5.jpg: it is a JPEG",
        "val/masks/s0_0.png: it has the unknown class 7",
    ]:
        assert words in str(caught.value)
    data = read(classes=NAMES, skip_faulty=True)
    assert [len(names) for names in data.sample_names.values()] == [2, 1]
    assert any("Left out for their faults (7)" in note for note in data.notes)


@pytest.mark.parametrize("case", ["plain", "bands", "micro-batches", "split off", "one score"])
def test_scores_are_those_of_the_files_that_predict_writes(case, capsys, monkeypatch):
    def draw(mask):
        mask[:] = mask > 0 if case == "one score" else mask
        return with_void(mask)

    truth = write_masks(ROOT, {"train": 12} | ({} if case == "split off" else {"valid": 7}), draw)
    tables = pipeline()
    tables["metrics"]["torchmetrics"] = {
        "use": "torchmetrics.classification:MulticlassJaccardIndex",
        "num_classes": 2 if case == "one score" else 3,
    }
    if case == "bands":
        monkeypatch.setattr(segmentation_task, "_MAX_BAND_VALUES", 1000)
    elif case == "micro-batches":
        tables["loader"]["micro_batch_size"] = 3
    elif case == "split off":
        tables["split"] = {"valid": 0.4, "group": "prefix"}
    elif case == "one score":
        tables |= {"loss": {"use": "bce"}, "model": tables["model"] | {"out_channels": 1}}
    run = pipetrain.train(tables, out="run")
    source = "train" if case == "split off" else "valid"
    output_of(capsys, "predict", "run", ROOT / source / "images", "--out", "masks")
    errors = output_of(capsys, "errors", "run", "--count", "99", "--json")
    stems = [Path(sample["name"]).stem for sample in errors["worst"]]
    if case == "split off":
        assert len(stems) == 2 * len({stem.split("_")[0] for stem in stems}) < 12
    answers = {stem: np.asarray(Image.open(f"masks/{stem}.png")) for stem in stems}
    assert all(answers[stem].shape == truth[source][stem].shape for stem in stems)
    true, got = (
        np.concatenate([by_stem[stem].ravel() for stem in stems])
        for by_stem in (truth[source], answers)
    )
    true, got = true[true != 255], got[true != 255]
    last = run.summary["valid"].iloc[-1]
    assert 0.5 < last["iou"] < 1
    average = "binary" if case == "one score" else "macro"
    assert last["iou"] == pytest.approx(jaccard_score(true, got, average=average), abs=1e-6)
    assert last["torchmetrics"] == pytest.approx(
        jaccard_score(true, got, average="macro"), abs=1e-6
    )
    assert last["dice"] == pytest.approx(f1_score(true, got, average=average), abs=1e-6)
    assert last["accuracy"] == pytest.approx(accuracy_score(true, got), abs=1e-6)
    by_class = [row["iou"] for row in errors["classes"]]
    assert by_class == pytest.approx(jaccard_score(true, got, average=None))


@pytest.mark.parametrize("size", [(50, 31), (7, 40), (9, 12), (3, 5)])
def test_resizing_in_bands_equals_torchs_interpolate(size, monkeypatch):
    monkeypatch.setattr(segmentation_task, "_MAX_BAND_VALUES", 2 * 4 * size[1])
    logits = torch.randn(4, 9, 12, generator=torch.Generator().manual_seed(0))
    bands = [band for _, band in segmentation_task._resized(logits, size, in_bands=True)]
    assert len(bands) > 1
    expected = functional.interpolate(logits[None], size, mode="bilinear")
    torch.testing.assert_close(torch.cat(bands, dim=2), expected)


def test_classes_in_another_order_are_scored_by_name(capsys):
    write_masks(ROOT, {"train": 8, "valid": 4}, COLOURS.__getitem__)
    tables = pipeline()
    tables["data"]["classes"] = {name: list(colour) for name, colour in TABLE.items()}
    first = pipetrain.train(tables, out="run").summary["valid"].iloc[-1]
    tables["data"]["classes"] = dict(reversed(tables["data"]["classes"].items()))
    tables["run"] |= {"weights": "run/checkpoints/last.pt", "length": "1 step"}
    tables["optimizer"]["lr"] = 0.0
    assert (
        pipetrain.train(tables, out="warm").summary["valid"].iloc[-1]["iou"] == first["iou"] > 0.5
    )


@pytest.mark.slow
def test_a_segmenter_goes_through_the_whole_product(capsys):
    pytest.importorskip("segmentation_models_pytorch")
    write_masks(ROOT, {"train": 8, "valid": 3}, with_void)
    model = {"use": "vision.segmenter", "encoder": "test_resnet", "pretrained": False}
    tables = pipeline(
        model=model | {"options": {"encoder_depth": 3, "decoder_channels": [8, 8, 8]}},
        losses={"pixels": {"use": "cross_entropy"}, "dice": {"use": "dice"}},
        reporters={"grid": {"use": "vision.grid", "show": "outputs", "split": "valid"}},
    )
    del tables["loss"]
    tables["loader"]["augment"] = [
        {"use": f"vision.{name}"} for name in ("resized_crop", "random_crop", "flip")
    ]
    unbroken = pipetrain.train(tables, out="whole")
    pipetrain.train(tables, out="run", until="3 steps")
    run = pipetrain.resume("run")
    assert run.train["loss_total"].tolist() == unbroken.train["loss_total"].tolist()
    assert run.summary["valid"]["iou"].tolist() == unbroken.summary["valid"]["iou"].tolist()
    # Three panels of 320 pixels for each photo.
    assert Image.open("run/images/outputs-valid-00000006.png").width == 3 * 320 + 4
    replayed = output_of(capsys, "replay", "run", "--step", "2", "--json")
    assert replayed["confirmed"]
    assert Image.open(replayed["picture"]).width >= 3 * 320
    exported = output_of(capsys, "export", "run", "--out", "model.pt2", "--json")
    assert {step["step"]: step for step in exported["recipe"]["steps"]}["resize"]["crop"] is None
    status, _, err = command(capsys, "predict", "run", ROOT / "valid/images")
    assert (status, "give --out FOLDER" in err) == (2, True)
