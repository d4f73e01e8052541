"""Photos with more objects than COCO's 100: no silent cap, and mAP as pycocotools has it."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from box_kit import pipeline
from photo_kit import save
from pipeline_kit import in_empty_folder, write  # noqa: F401
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import pipetrain
from pipetrain import InputError
from pipetrain.cli import main

pytestmark = pytest.mark.slow
SIDE, STEP, DOT = 96, 8, 6
DOTS = [(x + 1, y + 1) for x in range(0, SIDE, STEP) for y in range(0, SIDE, STEP)]


def dense(repeats=1, **model):
    """Photos of 144 dots."""
    size = f"{DOT / SIDE} {DOT / SIDE}"
    for number, split in enumerate(["train", "train", "val"]):
        pixels = np.random.default_rng(number).integers(40, size=(SIDE, SIDE, 3), dtype=np.uint8)
        for x, y in DOTS:
            pixels[y : y + DOT, x : x + DOT] = 255
        save(Path(f"set/{split}/{number}.png"), pixels)
        lines = [
            f"0 {(x + DOT / 2 + copy / 8) / SIDE} {(y + DOT / 2) / SIDE} {size}\n"
            for x, y in DOTS
            for copy in range(repeats)
        ]
        write(f"set/{split}/{number}.txt", "".join(lines))
    tables = pipeline("set", loader={"batch_size": 2})
    tables["run"]["length"], tables["data"]["size"] = "40 steps", SIDE
    del tables["model"]["max_boxes"]
    tables["model"] |= model
    return tables


def predict(capsys, *more):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["predict", "run", "set/val/2.png", *more])
    out, err = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(out))), err


def coco_map50(rows, max_dets):
    ids = {"image_id": 1, "category_id": 1}
    truth = COCO()
    truth.dataset = {"info": {}, "images": [{"id": 1}], "categories": [{"id": 1}]}
    truth.dataset["annotations"] = [
        ids | {"id": index, "bbox": [*dot, DOT, DOT], "area": DOT**2, "iscrowd": 0}
        for index, dot in enumerate(DOTS, 1)
    ]
    truth.createIndex()
    results = [
        ids | {"bbox": [a, b, c - a, d - b], "score": score}
        for row in rows
        for score, a, b, c, d in [map(float, list(row.values())[2:])]
    ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.params.maxDets = [max_dets]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][0, :, 0, 0, 0].mean()


def test_by_default_every_object_can_be_found_and_the_run_says_how_map_differs(capsys):
    score = pipetrain.train(dense(), out="run").summary["valid"]["map50"].iloc[-1]
    assert capsys.readouterr().err.count("mAP counts up to 288 boxes") == 1
    Path("set/train").rename("moved")  # `predict` must know the limit without the data.
    rows, stderr = predict(capsys)
    assert "max_boxes" not in stderr
    assert score == pytest.approx(coco_map50(rows, 288), abs=1e-6)
    assert score > 0.9
    assert coco_map50(rows, 100) < 0.71
    rows, stderr = predict(capsys, "--set", "model.max_boxes=50")
    assert len(rows) == 50
    assert "model.max_boxes" in stderr


def test_a_stated_limit_below_a_photos_objects_is_named(capsys):
    tables = dense(max_boxes=100)
    tables["run"]["length"] = "1 step"
    pipetrain.train(tables, out="run")
    stderr = capsys.readouterr().err
    assert "Raise model.max_boxes" in stderr
    assert "pycocotools" not in stderr


def test_more_objects_than_any_detector_gives_stop_the_run():
    with pytest.raises(InputError, match=r"3,024 objects.*max_boxes"):
        pipetrain.train(dense(repeats=21), out="run")
