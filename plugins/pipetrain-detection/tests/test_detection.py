"""Boxes in three formats, and their scores against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from photo_kit import COLOURS, NAMES, as_stored, output_of, predicted, save, scene
from PIL import Image
from pipeline_kit import in_empty_folder, write  # noqa: F401
from pipetrain_detection import boxes
from pipetrain_detection.center_targets import paint
from pipetrain_detection.scores import MeanAveragePrecision, count_matches
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import pipetrain
from pipetrain import InputError
from pipetrain.testing import check_device, check_hooks, check_reporters, check_resume, check_state

PIPELINE = Path(__file__).parents[1] / "pipelines" / "blood-cells.toml"
SPLITS = {"train": range(12), "val": range(12, 18)}


def photo(number):
    """The fourth has no objects."""
    pixels, _, objects = scene(number)
    return (np.full_like(pixels, COLOURS[0]), []) if number == 3 else (pixels, objects)


def as_yolo(root, images="images/{}", labels="labels/{}"):
    write(root / "data.yaml", "names: [unused, red, green]\n")
    for split, numbers in SPLITS.items():
        for number in numbers:
            pixels, objects = photo(number)
            height, width, _ = pixels.shape
            save(root / images.format(split) / f"{number}.png", pixels)
            lines = [
                f"{label} {(a + c) / 2 / width:.6f} {(b + d) / 2 / height:.6f} "
                f"{(c - a) / width:.6f} {(d - b) / height:.6f}\n"
                for label, a, b, c, d in objects
            ]
            write(root / labels.format(split) / f"{number}.txt", "".join(lines))
    return root


def coco_document(numbers):
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": 10 * at, "name": name} for at, name in enumerate(NAMES)]
    for number in reversed(numbers):
        pixels, objects = photo(number)
        height, width, _ = pixels.shape
        document["images"].append(
            {"id": number, "file_name": f"{number}.png", "height": height, "width": width}
        )
        document["annotations"] += [
            {"id": 10 * number + label, "image_id": number, "category_id": 10 * label, "iscrowd": 0}
            | {"bbox": [a, b, c - a, d - b], "area": (c - a) * (d - b)}
            for label, a, b, c, d in reversed(objects)
        ]
    return document


def as_coco(root, images="{}2017", labels="annotations/instances_{}2017.json"):
    for split, numbers in SPLITS.items():
        write(root / labels.format(split), json.dumps(coco_document(numbers), indent=1))
        for number in numbers:
            save(root / images.format(split) / f"{number}.png", photo(number)[0])
    return root


def voc_text(height, width, objects):
    corners = "".join(f"<{key}>{{}}</{key}>" for key in ("xmin", "ymin", "xmax", "ymax"))
    form = f"<object><name>{{}}</name><bndbox>{corners}</bndbox></object>\n"
    lines = [form.format(NAMES[label], *corners) for label, *corners in objects]
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{size}\n{''.join(lines)}</annotation>"


def as_voc(root, images="JPEGImages", labels="Annotations"):
    for split, numbers in SPLITS.items():
        if images == "JPEGImages":
            write(root / f"ImageSets/Main/{split}.txt", "\r\n".join(map(str, numbers)))
        for number in numbers:
            pixels, objects = photo(number)
            save(root / images.format(split) / f"{number}.png", pixels)
            write(
                root / labels.format(split) / f"{number}.xml", voc_text(*pixels.shape[:2], objects)
            )
    return root


def read(root, **options):
    return boxes(root=root, size=(32, 48), cache=Path("cache"), **options)


def objects_of(data, split="train"):
    """For each photo, its boxes as `scene` gives them."""
    found = []
    for _, target in map(getattr(data, split).__getitem__, range(len(getattr(data, split)))):
        corners = (target["boxes"] * target["size"].flip(0).repeat(2)).round(decimals=3).tolist()
        pairs = zip(target["labels"].tolist(), corners, strict=True)
        found.append(sorted((NAMES.index(data.classes[it]), *box) for it, box in pairs if it >= 0))
    return found


def pipeline(root, **tables):
    return {
        "run": {"length": "2 epochs", "validate_every": "100 epochs", "device": "cpu"},
        "data": {"use": "detection.boxes", "root": str(root), "size": [32, 48], "cache": "cache"},
        "loader": {
            "batch_size": 4,
            "augment": [{"use": "vision.flip"}, {"use": "vision.resized_crop", "scale": [0.8, 1]}],
        },
        "model": {"use": "detection.centers", "encoder": "test_resnet", "pretrained": False}
        | {"stages": 3, "stride": 4, "width": 16, "max_boxes": 10},
        "loss": {"use": "detection.centers"},
        "optimizer": {"use": "adam", "lr": 0.01},
    } | tables


def coco_scores(document, results):
    truth = COCO()
    truth.dataset = document | {"info": {}}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


@pytest.mark.parametrize(
    ("layout", "folders"),
    [
        (as_yolo, ()),
        (as_yolo, ("{}/images", "{}/labels")),
        (as_yolo, ("{}", "{}")),
        (as_coco, ()),
        (as_coco, ("{}", "{}/_annotations.coco.json")),
        (as_coco, ("images", "{}.json")),
        (as_voc, ()),
        (as_voc, ("{}", "{}")),
        (as_voc, ("{}/images", "{}/annotations")),
    ],
)
def test_every_layout_gives_the_same_boxes(layout, folders):
    data = read(layout(Path("set"), *folders))
    assert data.classes == ["green", "red"]
    for split, numbers in zip(("train", "valid"), SPLITS.values(), strict=True):
        assert objects_of(data, split) == [photo(it)[1] for it in sorted(numbers, key=str)]


def test_the_three_formats_give_identical_runs():
    runs = [
        pipetrain.train(pipeline(it(Path(it.__name__))), out=f"run-{it.__name__}")
        for it in (as_yolo, as_coco, as_voc)
    ]
    for run in runs[1:]:
        assert run.train["loss"].tolist() == runs[0].train["loss"].tolist()
        assert (
            run.summary["valid"][["loss", "map"]].values.tolist()
            == runs[0].summary["valid"][["loss", "map"]].values.tolist()
        )


def test_yolo_as_people_save_it():
    root = Path("set")
    for name in "abcde":
        save(root / f"pictures/{name}.png", np.zeros((20, 40, 3), np.uint8))
    write(
        root / "pets.yml",
        "path: /far/away\ntrain: ../set/some.txt\nval: more.txt\nnames:\n  0: red\n  5: no\n",
    )
    write(
        root / "some.txt",
        "/far/away/pictures/a.png\n./pictures/b.png\npictures/c.png\npictures/d.png",
    )
    write(root / "more.txt", "pictures/e.png")
    (root / "pictures/a.txt").write_bytes(b"\xef\xbb\xbf0\t0,5\t0,5\t0,5\t0,5\r\n\r\n")
    write(root / "pictures/b.txt", "0.0,0.5,0.5,0.5,0.5")
    write(root / "pictures/c.txt", "0 0.25 0.5 0.5 0.25 0.75 0.75")
    write(root / "pictures/e.txt", "5 0.5 0.5 0.5 0.5")
    data = read(root)
    assert data.classes == ["no", "red"]
    assert objects_of(data) == [[(1, 10, 5, 30, 15)]] * 3 + [[]]
    assert any("taken to have no objects (1): pictures/d.png" in note for note in data.notes)


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_boxes_agree_with_photos_that_exif_turns(drawn_on):
    for orientation in range(1, 9):
        pixels, mask, _ = scene(orientation)
        save(Path(f"set/{orientation}.jpg"), pixels, orientation)
        mask = np.asarray(as_stored(mask, orientation)) if drawn_on == "stored" else mask
        objects = [(label, *Image.fromarray(mask == label).getbbox()) for label in (1, 2)]
        write(f"set/{orientation}.xml", voc_text(*mask.shape, objects))
    assert objects_of(read(Path("set"))) == [scene(it)[2] for it in range(1, 9)]


def faults_of(root):
    with pytest.raises(InputError) as caught:
        read(root)
    assert read(root, skip_faulty=True).train
    return str(caught.value)


def test_faults_in_yolo_are_named_by_file_and_line():
    root = as_yolo(Path("set"))
    write(
        root / "labels/train/0.txt",
        "1 .5 .5 .1 .1\n\n7 .5 .5 .1 .1\n1 20 20 8 8\n1 .5 .5\n1 .5 .5 -.1 .1",
    )
    (root / "images/train/1.png").unlink()
    message = faults_of(root)
    for words in [
        "labels/train/0.txt, line 3: class 7 is unknown",
        "labels/train/0.txt, line 4: the box from",
        "lies outside its image",
        "labels/train/0.txt, line 5: '1 .5 .5' is not",
        "line 6: the box from",
        "is empty",
        "labels/train/1.txt: it has no image",
    ]:
        assert words in message


def test_faults_in_coco_are_named_by_file_and_line():
    root, document = as_coco(Path("set")), coco_document(SPLITS["val"])
    document["annotations"][1] |= {"category_id": 99, "bbox": [1, 1, 2, 2.5]}
    document["images"][2]["file_name"] = "gone.png"
    document["images"][3]["width"] = 500
    text = write(
        root / "annotations/instances_val2017.json", json.dumps(document, indent=1)
    ).read_text()
    line = text[: text.index("gone.png")].count("\n") + 1
    box_line = text[: text.rindex("bbox", 0, text.index("2.5"))].count("\n") + 1
    message = faults_of(root)
    assert f"val2017.json, line {line}, image 15: there is no image 'gone.png'" in message
    assert f"line {box_line}, annotation 171: its category_id, 99, is an unknown class" in message
    assert "image 14: the labels are for 500x" in message


def test_faults_in_voc_are_named_by_file_and_line():
    root = as_voc(Path("set"))
    write(root / "Annotations/0.xml", "<annotation>\n<object>")
    (root / "Annotations/1.xml").unlink()
    (root / "JPEGImages/2.png").unlink()
    write(root / "Annotations/12.xml", voc_text(0, 0, [(1, 1, 1, 5, 5), (0, 1, 1, 5, 5)]))
    write(root / "Annotations/4.xml", voc_text(0, 0, [(1, 5, 5, 5, 9), (1, -4, 0, 20, 9)]))
    message = faults_of(root)
    for words in [
        "Annotations/0.xml, line 2: it is not valid XML",
        "ImageSets/Main/train.txt, line 2: there is no 1.xml",
        "Annotations/2.xml: there is no image '2'",
        "Annotations/12.xml, line 3: 'ground' is an unknown class",
    ]:
        assert words in message
    data = read(root, skip_faulty=True)
    assert "Boxes that are empty are left out (1): Annotations/4.xml, line 2." in data.notes
    assert [(1, 0, 0, 20, 9)] in objects_of(data)


@pytest.mark.parametrize(
    "augment",
    [
        {"use": "vision.flip"},
        {"use": "vision.flip", "direction": "vertical"},
        {"use": "vision.random_crop", "padding": 9},
        {"use": "vision.resized_crop"},
        {"use": "torchvision.transforms.v2:RandomResizedCrop", "size": [50, 70], "scale": [0.4, 1]},
        {"use": "torchvision.transforms:RandomHorizontalFlip"},
    ],
)
def test_boxes_move_with_their_pixels(augment):
    seen = []

    def step(batch, update):
        seen.append(batch)
        return

    tables = pipeline(
        as_voc(Path("set")), step={"use": lambda: step}, run={"length": "3 steps", "device": "cpu"}
    )
    tables["loader"]["augment"], tables["data"]["size"] = [augment], [64, 96]
    pipetrain.train(tables, out="run")
    checked = 0
    for images, target, _ in seen[:3]:
        sides = torch.tensor([images.shape[3], images.shape[2]] * 2)
        for image, corners, labels in zip(
            images, target["boxes"] * sides, target["labels"], strict=True
        ):
            for box, label in zip(corners[labels >= 0], labels[labels >= 0].tolist(), strict=True):
                is_lit = (image[1 - label] - image[label] > 1.2).numpy()  # Green is class 0.
                assert box.tolist() == pytest.approx(Image.fromarray(is_lit).getbbox(), abs=2.1)
                checked += 1
    assert checked > 15


@pytest.mark.parametrize("seed", range(3))
def test_scores_with_crowds_and_duplicates_are_those_of_pycocotools(seed):
    random = torch.Generator().manual_seed(seed)
    starts = torch.randint(40, (6, 8, 2), generator=random).float()
    true = {
        "boxes": torch.cat([starts, starts + torch.randint(8, 30, (6, 8, 2), generator=random)], 2),
        "labels": torch.randint(-1, 3, (6, 8), generator=random),
        "iscrowd": torch.rand(6, 8, generator=random) < 0.2,
    }
    found = {
        "boxes": true["boxes"].repeat(1, 3, 1) + 7 * torch.rand(6, 24, 4, generator=random) - 3.5,
        "labels": torch.cat(
            [true["labels"].repeat(1, 2), torch.randint(-1, 4, (6, 8), generator=random)], 1
        ),
        "scores": torch.rand(6, 24, generator=random),
    }

    def entries(objects, key, name):
        return [
            {
                "id": 100 * image + at + 1,
                "image_id": image,
                "category_id": int(objects["labels"][image, at]),
            }
            | {"bbox": [a, b, c - a, d - b], "area": 1, name: objects[key][image, at].item()}
            for image, at in (objects["labels"] >= 0).nonzero().tolist()
            for a, b, c, d in [objects["boxes"][image, at].tolist()]
        ]

    document = {
        "images": [{"id": it} for it in range(6)],
        "categories": [{"id": it} for it in range(4)],
    }
    theirs = coco_scores(
        document | {"annotations": entries(true, "iscrowd", "iscrowd")},
        entries(found, "scores", "score"),
    )
    for iou, wanted in zip((None, 0.5, 0.75), theirs.stats, strict=False):
        metric = MeanAveragePrecision(iou)
        metric.update(found, true)
        assert metric.compute() == pytest.approx(wanted, abs=1e-6)
    counts = torch.zeros(3, 6, 4, dtype=torch.int32)
    for each in theirs.evalImgs:
        if each and each["aRng"] == theirs.params.areaRng[0]:
            counted = ~each["dtIgnore"][0].astype(bool)
            own = [
                (each["gtIgnore"] == 0).sum(),
                counted.sum(),
                (each["dtMatches"][0][counted] > 0).sum(),
            ]
            counts[:, each["image_id"], each["category_id"]] = torch.tensor(own)
    assert torch.equal(torch.stack(count_matches(found, true, 4)), counts)


def test_each_object_has_one_centre_and_a_weight_of_one():
    target = {
        "boxes": torch.tensor(
            [[[0, 0, 0.5, 0.5], [0.7, 0.7, 0.72, 0.72], [0.5, 0, 1, 0.25], [0, 0, 0, 0]]]
        ),
        "labels": torch.tensor([[0, 1, 1, -1]]),
        "is_crowd": torch.tensor([[False, False, True, False]]),
    }
    heat, in_crowd, owners, weights = paint(target, 2, 8, 8)
    assert (heat == 1).view(2, 8, 8).nonzero().tolist() == [[0, 2, 2], [1, 5, 5]]
    assert in_crowd.sum(2).tolist() == [[0, 8]]
    assert owners[0].bincount(weights[0], 4).tolist() == pytest.approx([1, 1, 0, 0])


@pytest.mark.slow
def test_a_detector_goes_through_the_whole_product(capsys):
    tables = pipeline(
        as_yolo(Path("set")),
        reporters={"grid": {"use": "vision.grid", "show": "outputs", "every": "9 epochs"}},
    )
    tables["run"]["length"] = "15 epochs"
    last = pipetrain.train(tables, out="run").summary["valid"].iloc[-1]
    rows = predicted(capsys, "run", "set/images/val")
    assert list(rows[0]) == ["name", "prediction", "confidence", "x1", "y1", "x2", "y2"]
    results = [
        {
            "image_id": int(Path(row["name"]).stem),
            "category_id": 10 * NAMES.index(row["prediction"]),
        }
        | {"bbox": [a, b, c - a, d - b], "score": score}
        for row in rows
        for score, a, b, c, d in [map(float, list(row.values())[2:])]
    ]
    theirs = coco_scores(coco_document(SPLITS["val"]), results).stats
    assert [last["map"], last["map50"]] == pytest.approx(theirs[:2], abs=1e-6)
    assert last["map50"] > 0.8
    nothing = output_of(
        capsys, "predict", "run", "set/images/val", "--set", "task.threshold=0.9999"
    )
    assert nothing == "name,prediction,confidence,x1,y1,x2,y2\n"
    errors = output_of(capsys, "errors", "run", "--json")
    assert [(it["name"], it["support"]) for it in errors["classes"]] == [("green", 6), ("red", 6)]
    assert {"missed", "spurious"} < errors["worst"][0].keys()
    assert Image.open("run/images/outputs-00000045.png").width >= 2 * 320
    assert output_of(capsys, "replay", "run", "--step", "2", "--json")["scored"] == "in_batch"
    assert output_of(capsys, "export", "run", "--out", "model.pt2", "--json")["difference"] < 1e-5

    tables["data"]["classes"] = ["red", "new", "green"]
    tables["run"] |= {"weights": "run/checkpoints/last.pt", "length": "1 step"}
    tables["optimizer"]["lr"] = 0.0
    assert pipetrain.train(tables, out="warm").summary["valid"].iloc[-1]["map50"] > 0.8


@pytest.mark.slow
def test_a_torchvision_detector_has_no_loss_in_evaluation(capsys):
    name = "ssdlite320_mobilenet_v3_large"
    published = torchvision.models.get_model(name, weights_backbone=None).state_dict()
    torch.save(published, "coco.pth")
    tables = pipeline(
        as_voc(Path("set")),
        model={"use": "detection.torchvision", "name": name, "weights": "coco.pth"},
    )
    with pytest.raises(InputError, match=r"detection\.own_losses"):
        pipetrain.train(tables, out="refused")
    del tables["loss"]
    tables |= {"step": {"use": "detection.own_losses"}, "optimizer": {"use": "sgd", "lr": 0.0}}
    tables["run"]["length"], tables["loader"]["batch_size"] = "1 step", 2
    run = pipetrain.train(tables, out="run")
    assert {"loss_bbox_regression", "loss_classification"} < set(run.train)
    assert run.summary["valid"]["loss"].isna().all()
    assert 0 <= run.summary["valid"].iloc[-1]["map50"] <= 1
    stem = "backbone.features.0.0.0.weight"
    assert torch.equal(pipetrain.load_model("run").model.state_dict()[stem], published[stem])
    shown = output_of(capsys, "show", "run", "--json")["runs"][0]
    assert "valid.map50" in shown["metrics"]
    assert "valid.loss" not in shown["metrics"]
    assert not shown["findings"]
    height, width, _ = photo(12)[0].shape
    rows = predicted(capsys, "run", "set/JPEGImages/12.png")
    assert rows
    assert all(
        0 <= float(row["x1"]) < float(row["x2"]) <= width and float(row["y2"]) <= height
        for row in rows
    )


@pytest.mark.slow
def test_the_plugin_is_sound(tmp_path):
    tables = pipeline(as_coco(tmp_path / "set"))
    smaller = {"data": tables["data"], "model": tables["model"], "loader.batch_size": 4}
    check_hooks("detection")
    for check in (check_state, check_resume, check_reporters, check_device):
        check(PIPELINE, overrides=smaller)
