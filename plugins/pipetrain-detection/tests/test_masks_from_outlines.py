"""`detection.masks`: its pixels are pycocotools', and from there on it is `vision.masks`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from photo_kit import COLOURS, as_stored, output_of, save
from PIL import Image
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from pipetrain_detection import masks
from pycocotools import mask as coco
from sklearn.metrics import jaccard_score

import pipetrain
from pipetrain import InputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

ROOT, HEIGHT, WIDTH = Path("d"), 32, 64
NAMES = ["cat", "dog"]
SPLITS = {"train": range(4), "val": range(4, 6)}


def polygons(number):
    """One for each class, in its own half of the photo. Every format spells eighths exactly."""
    random = np.random.default_rng(number)
    corners = np.array([[2, 2], [22, 2], [22, 22], [2, 22]]) + random.integers(0, 56, (2, 4, 2)) / 8
    return [(points + np.array([32 * index, 0])) for index, points in enumerate(corners)]


def covered(points):
    return coco.decode(coco.frPyObjects([points.ravel().tolist()], HEIGHT, WIDTH))[..., 0]


def truth(number):
    return sum(
        covered(points) * np.uint8(index + 1) for index, points in enumerate(polygons(number))
    )


def runs(pixels):
    changes = np.flatnonzero(np.diff(pixels, prepend=0))
    return np.diff([0, *changes, len(pixels)]).tolist()


def photos(name="images/{split}/p{number}.png"):
    for split, numbers in SPLITS.items():
        for number in numbers:
            save(ROOT / name.format(split=split, number=number), COLOURS[truth(number)])


def write_coco(split, objects, size=(HEIGHT, WIDTH)):
    """`objects` has, for each photo's number, pairs of a category and a segmentation."""
    document = {
        "images": [
            {"id": number, "file_name": f"p{number}.png", "height": size[0], "width": size[1]}
            for number in objects
        ],
        "categories": [{"id": index + 1, "name": name} for index, name in enumerate(NAMES)],
        "annotations": [
            {
                "id": 9 * number + index,
                "image_id": number,
                "category_id": category,
                "bbox": [2, 2, 9, 9],
                "segmentation": outline,
            }
            for number, outlines in objects.items()
            for index, (category, outline) in enumerate(outlines)
        ],
    }
    write(ROOT / f"annotations/instances_{split}.json", json.dumps(document))


def coco_polygons(outline=lambda points: [points.ravel().tolist()]):
    photos()
    for split, numbers in SPLITS.items():
        write_coco(
            split,
            {number: list(enumerate(map(outline, polygons(number)), 1)) for number in numbers},
        )


def coco_runs():
    coco_polygons(
        lambda points: {"counts": runs(covered(points).T.ravel()), "size": [HEIGHT, WIDTH]}
    )


def packed(pixels):
    return {
        "counts": coco.encode(np.asfortranarray(pixels))["counts"].decode(),
        "size": pixels.shape,
    }


def coco_packed_runs():
    coco_polygons(lambda points: packed(covered(points)))


def yolo_segments():
    photos()
    write(ROOT / "data.yaml", "train: images/train\nval: images/val\nnames: [cat, dog]\n")
    for split, numbers in SPLITS.items():
        for number in numbers:
            normalized = (points / [WIDTH, HEIGHT] for points in polygons(number))
            lines = (
                " ".join(map(str, [index, *points.ravel()]))
                for index, points in enumerate(normalized)
            )
            write(ROOT / f"labels/{split}/p{number}.txt", "\n".join(lines))


def cvat_polygon(name, points, layer=0):
    listed = ";".join(f"{x},{y}" for x, y in points)
    return f'<polygon label="{name}" points="{listed}" z_order="{layer}"/>'


def cvat_polygons(shapes=lambda number: map(cvat_polygon, NAMES, polygons(number))):
    photos()
    images = (
        f'<image id="{number}" name="p{number}.png" subset="{split}" width="{WIDTH}" '
        f'height="{HEIGHT}">{"".join(shapes(number))}</image>'
        for split, numbers in SPLITS.items()
        for number in numbers
    )
    write(
        ROOT / "annotations.xml",
        f"<annotations><version>1.1</version><meta/>{''.join(images)}</annotations>",
    )


def cvat_strokes():
    def stroke(name, points):
        counts = ", ".join(map(str, runs(covered(points)[1:31, 2:].ravel())))
        return f'<mask label="{name}" rle="{counts}" left="2" top="1" width="62" height="30"/>'

    cvat_polygons(lambda number: map(stroke, NAMES, polygons(number)))


def studio_polygons(
    value=lambda name, points: {
        "points": (100 * points / [WIDTH, HEIGHT]).tolist(),
        "polygonlabels": [name],
    },
    kind="polygonlabels",
):
    photos()
    region = {"type": kind, "original_width": WIDTH, "original_height": HEIGHT, "from_name": "tag"}
    tasks = [
        {
            "id": number,
            "data": {"image": f"/data/upload/1/0a1b2c3d-p{number}.png"},
            "annotations": [
                {
                    "result": [
                        region | {"id": name, "value": value(name, points)}
                        for name, points in zip(NAMES, polygons(number), strict=True)
                    ]
                }
            ],
        }
        for number in range(6)
    ]
    write(ROOT / "project.json", json.dumps(tasks))


def brush(pixels):
    """Every run is coded as a repeat, with the widest of the four lengths."""
    lengths = runs(pixels.ravel().repeat(4))
    bits = f"{4 * pixels.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits += "".join(
        f"111{length - 1:016b}{index % 2 * 255:08b}"
        for index, length in enumerate(lengths)
        if length
    )
    bits += "0" * (-len(bits) % 8)
    return list(int(bits, 2).to_bytes(len(bits) // 8))


def studio_strokes():
    studio_polygons(
        lambda name, points: {
            "format": "rle",
            "rle": brush(covered(points)),
            "brushlabels": [name],
        },
        "brushlabels",
    )


def read(**options):
    return masks(root=ROOT, size=(16, 24), cache=Path("cache"), **options)


def drawn(dataset):
    return np.stack(dataset.full_size_targets(torch.arange(len(dataset))))


@pytest.mark.parametrize(
    ("export", "usual"),
    [
        *(
            (export, "boxes")
            for export in (coco_polygons, coco_runs, coco_packed_runs, yolo_segments)
        ),
        *((export, "boxes") for export in (cvat_polygons, studio_polygons)),
        *((export, "masks") for export in (cvat_strokes, studio_strokes)),
    ],
)
def test_every_format_gives_pycocotools_pixels_and_init_reaches_it(export, usual, capsys):
    export()
    data = read()
    assert data.classes == ["background", *NAMES]
    assert (drawn(data.train) == [truth(number) for number in SPLITS["train"]]).all()
    assert (drawn(data.valid) == [truth(number) for number in SPLITS["val"]]).all()
    out = output_of(capsys, "init", "--data", ROOT)
    other = "masks" if usual == "boxes" else "boxes"
    assert f"for detection.{usual}." in out
    assert f"--kind detection.{other}" in out
    output_of(capsys, "init", "other", "--data", ROOT, "--kind", "detection.masks")
    assert (
        tomllib.loads(Path("other/pipeline.toml").read_text())["model"]["use"] == "vision.segmenter"
    )


def test_it_trains_scores_and_predicts_as_pictures_of_the_same_masks_do(capsys):
    coco_polygons()
    photos("../pictures/images/{split}/p{number}.png")
    for split, numbers in SPLITS.items():
        for number in numbers:
            save(Path(f"pictures/masks/{split}/p{number}.png"), truth(number))
    tables = {
        "run": {"length": "6 epochs"},
        "loader": {"batch_size": 2, "augment": [{"use": "vision.flip"}]},
        "model": {"use": "torch.nn:Conv2d", "in_channels": 3, "out_channels": 3, "kernel_size": 1},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam", "lr": 0.2},
        "metrics": {"iou": {"use": "iou"}},
    }
    data = {"use": "vision.masks", "root": "pictures", "size": [16, 24], "cache": "cache"}
    reference = pipetrain.train(tables | {"data": data}, out="wanted")
    tables["data"] = data | {"use": "detection.masks", "root": "d"}
    pipetrain.train(tables, out="run", until="5 steps")
    run = pipetrain.resume("run")
    assert run.train["loss"].tolist() == reference.train["loss"].tolist()
    output_of(capsys, "predict", "run", ROOT / "images/val", "--out", "answers")
    answers = [np.asarray(Image.open(f"answers/p{number}.png")) for number in SPLITS["val"]]
    score = jaccard_score(
        np.ravel([truth(number) for number in SPLITS["val"]]), np.ravel(answers), average="macro"
    )
    assert 0.5 < run.summary["valid"]["iou"].iloc[-1] == pytest.approx(score, abs=1e-6)


SMALL, LARGE = (
    np.array([[gap, gap], [30 - gap, gap], [30 - gap, 30 - gap], [gap, 30 - gap]])
    for gap in (10, 2)
)


@pytest.mark.parametrize(("overlap", "middle"), [(None, 1), ("smaller", 1), ("later", 2)])
def test_a_small_object_is_not_hidden_by_a_large_one(overlap, middle):
    photos()
    write_coco("train", {0: [(1, [SMALL.ravel().tolist()]), (2, [LARGE.ravel().tolist()])]})
    assert drawn(read(overlap=overlap).train)[0, [15, 4, 0], 15].tolist() == [middle, 2, 0]


def test_cvats_upper_layer_wins():
    cvat_polygons(lambda _: [cvat_polygon("dog", LARGE, 1), cvat_polygon("cat", SMALL, 0)])
    assert drawn(read().train)[0, 15, 15] == 2


def test_a_box_without_an_outline_needs_plain_boxes():
    photos()
    write_coco("train", {0: [(1, []), (2, [SMALL.ravel().tolist()])]})
    with pytest.raises(InputError, match="has a box and no outline") as caught:
        read()
    assert caught.value.option == "plain_boxes"
    assert (drawn(read(plain_boxes="fill").train)[0, 2:11, 2:11] == 1).all()
    assert read(plain_boxes="skip").classes == ["background", "dog"]


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_runs_that_were_drawn_on_the_stored_photo_are_turned_with_it(orientation):
    save(ROOT / "images/train/p0.png", COLOURS[truth(0)], orientation)
    stored = np.asarray(as_stored(truth(0), orientation))
    write_coco(
        "train",
        {0: [(label, packed((stored == label).astype(np.uint8))) for label in (1, 2)]},
        stored.shape,
    )
    assert (drawn(read(exif="stored").train)[0] == truth(0)).all()


@pytest.mark.parametrize(
    ("outline", "cause"),
    [
        ({"counts": [5, 5], "size": [HEIGHT, WIDTH]}, "do not add up"),
        ({"counts": "\u00e9", "size": [HEIGHT, WIDTH]}, "not in COCO's coding"),
        ({"counts": [0, 4], "size": [2, 2]}, "it is for 2x2 pixels"),
        ([[0, 0, 900, 0, 900, 900]], "mostly outside"),
        ([[0, 0, 1e12, 0, 5, 0]], "pixels long"),
    ],
)
def test_a_damaged_outline_is_a_fault_of_its_whole_photo(outline, cause):
    photos()
    good = (1, [SMALL.ravel().tolist()])
    write_coco("train", {0: [good], 1: [good, (1, outline)]})
    with pytest.raises(InputError, match=cause):
        read()
    assert read(skip_faulty=True).sample_names == {"train": ["images/train/p0.png"]}
