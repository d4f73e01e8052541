"""Train a shipped pipeline on real photos, and score the files of `predict` with another library.

Usage: python benchmarks/labelled_photos.py camvid|blood-cells DATA [OUT]

The time is that of the whole `pipetrain run` command, from a cold cache. Masks are scored with
scikit-learn, and boxes with pycocotools, from the labels' own files.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from PIL import Image

import pipetrain

ROOT = Path(__file__).parents[1]
CAMVID_CLASSES = 11


def command(*arguments: object) -> None:
    words = [sys.executable, "-m", "pipetrain", *map(str, arguments)]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def mean_iou(data: Path, run: Path) -> float:
    from sklearn.metrics import confusion_matrix

    command("predict", run, data / "test" / "images", "--out", run / "masks")
    counts = np.zeros((CAMVID_CLASSES, CAMVID_CLASSES))
    for file in sorted((data / "test" / "masks").glob("*.png")):
        true, got = (
            np.asarray(Image.open(path)).ravel() for path in (file, run / "masks" / file.name)
        )
        known = true < CAMVID_CLASSES
        counts += confusion_matrix(true[known], got[known], labels=range(CAMVID_CLASSES))
    right = counts.diagonal()
    return (right / (counts.sum(0) + counts.sum(1) - right)).mean()


def map50(data: Path, run: Path) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def entry(stem: str, name: str, x1: float, y1: float, x2: float, y2: float) -> dict:
        box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
        return box | {"image_id": stems.index(stem), "category_id": classes.index(name)}

    command("predict", run, data / "JPEGImages", "--out", run / "boxes.csv")
    stems, classes = (
        (data / "ImageSets/Main/test.txt").read_text().split(),
        ["RBC", "WBC", "Platelets"],
    )
    corners = [f"bndbox/{key}" for key in ("xmin", "ymin", "xmax", "ymax")]
    true = [
        entry(stem, element.findtext("name"), *(float(element.findtext(key)) for key in corners))
        for stem in stems
        for element in ElementTree.parse(data / "Annotations" / f"{stem}.xml").findall("object")
    ]
    found = [
        entry(Path(name).stem, prediction, *box) | {"score": confidence}
        for name, prediction, confidence, *box in pd.read_csv(run / "boxes.csv").values
        if Path(name).stem in stems
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(stems))],
        "categories": [{"id": index} for index in range(len(classes))],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(true, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[1]


WORKS = {
    "camvid": ("pipelines/camvid.toml", "iou", mean_iou),
    "blood-cells": ("plugins/pipetrain-detection/pipelines/blood-cells.toml", "map50", map50),
}


def main(name: str, data: str, out: str | None = None) -> None:
    pipeline, metric, score = WORKS[name]
    with tempfile.TemporaryDirectory() as scratch:
        run, start = Path(out or Path(scratch, "run")), perf_counter()
        settings = ["--set", f"data.root={data}", "--set", f"data.cache={scratch}"]
        command("run", ROOT / pipeline, "--out", run, *settings)
        seconds, record = perf_counter() - start, pipetrain.open_run(run)
        valid, test = record.weights.value, record.summary["test"][metric].item()
        print(f"{name}: {seconds:.0f} s, {metric} {valid:.6f} on valid and {test:.6f} on test")
        print(f"Test, from the files of predict: {score(Path(data), run):.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
