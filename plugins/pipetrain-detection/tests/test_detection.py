"""Moving boxes, the detectors, and their scores against pycocotools."""

from pathlib import Path

import pytest
import torch
import torchvision
from box_kit import (
    SPLITS,
    as_coco,
    as_voc,
    as_yolo,
    coco_document,
    photo,
    pipeline,
)
from photo_kit import NAMES, output_of, predicted
from PIL import Image
from pipeline_kit import in_empty_folder, write  # noqa: F401
from pipetrain_detection.center_targets import paint
from pipetrain_detection.metrics import MeanAveragePrecision, count_matches
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import pipetrain
from pipetrain import InputError
from pipetrain.testing import check_device, check_hooks, check_reporters, check_resume, check_state

PIPELINE = Path(__file__).parents[1] / "pipelines" / "blood-cells.toml"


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
                "id": 100 * image + row + 1,
                "image_id": image,
                "category_id": int(objects["labels"][image, row]),
            }
            | {"bbox": [a, b, c - a, d - b], "area": 1, name: objects[key][image, row].item()}
            for image, row in (objects["labels"] >= 0).nonzero().tolist()
            for a, b, c, d in [objects["boxes"][image, row].tolist()]
        ]

    document = {
        "images": [{"id": image} for image in range(6)],
        "categories": [{"id": category} for category in range(4)],
    }
    reference = coco_scores(
        document | {"annotations": entries(true, "iscrowd", "iscrowd")},
        entries(found, "scores", "score"),
    )
    for iou, expected in zip((None, 0.5, 0.75), reference.stats, strict=False):
        metric = MeanAveragePrecision(iou)
        metric.update(found, true)
        assert metric.compute() == pytest.approx(expected, abs=1e-6)
    counts = torch.zeros(3, 6, 4, dtype=torch.int32)
    for result in reference.evalImgs:
        if result and result["aRng"] == reference.params.areaRng[0]:
            counted = ~result["dtIgnore"][0].astype(bool)
            numbers = [
                (result["gtIgnore"] == 0).sum(),
                counted.sum(),
                (result["dtMatches"][0][counted] > 0).sum(),
            ]
            counts[:, result["image_id"], result["category_id"]] = torch.tensor(numbers)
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
    reference = coco_scores(coco_document(SPLITS["val"]), results).stats
    assert [last["map"], last["map50"]] == pytest.approx(reference[:2], abs=1e-6)
    assert last["map50"] > 0.8
    nothing = output_of(
        capsys, "predict", "run", "set/images/val", "--set", "task.threshold=0.9999"
    )
    assert nothing == "name,prediction,confidence,x1,y1,x2,y2\n"
    errors = output_of(capsys, "errors", "run", "--json")
    assert [(row["name"], row["support"]) for row in errors["classes"]] == [
        ("green", 6),
        ("red", 6),
    ]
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
    summary = output_of(capsys, "show", "run", "--json")["runs"][0]
    assert "valid.map50" in summary["metrics"]
    assert "valid.loss" not in summary["metrics"]
    assert not summary["findings"]
    height, width, _ = photo(12)[0].shape
    rows = predicted(capsys, "run", "set/JPEGImages/12.png")
    assert rows
    assert all(
        0 <= float(row["x1"]) < float(row["x2"]) <= width and float(row["y2"]) <= height
        for row in rows
    )


@pytest.mark.slow
def test_the_plugin_passes_the_plugin_kit(tmp_path):
    tables = pipeline(as_coco(tmp_path / "set"))
    smaller = {"data": tables["data"], "model": tables["model"], "loader.batch_size": 4}
    check_hooks("detection")
    for check in (check_state, check_resume, check_reporters, check_device):
        check(PIPELINE, overrides=smaller)
