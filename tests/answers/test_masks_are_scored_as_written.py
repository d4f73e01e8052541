"""Every kind of mask and loss: the IoU on record is that of the files that `predict` writes."""

from pathlib import Path

import numpy as np
import pytest
from answers_kit import as_written, printed
from PIL import Image
from pipeline_kit import write
from sklearn.metrics import jaccard_score

import pipetrain

pytestmark = pytest.mark.slow

VOID = -1
# How each class is written in the files, with void last.
KINDS = {
    "numbers": [0, 1, 2, 255],
    "black and white": [0, 255],
    "grey levels": [0, 100, 200],
    "colours": [(0, 0, 0), (0, 128, 0), (128, 0, 0)],
}
NET = """
import pipetrain, torch
def net(data: pipetrain.DataInfo):
    return torch.nn.Conv2d(3, data.output_size, 1)
"""


def save_photos(kind, count=16):
    """Noisy squares, at other sizes than the model's. The second half may have void pixels."""
    rng, values, truths = np.random.default_rng(0), np.array(KINDS[kind], np.uint8), {}
    for number in range(count):
        truth = np.zeros(rng.integers(20, 30, 2), int)
        for label in range(1, min(len(values), 3)):
            top, left = rng.integers(0, 12, 2)
            truth[top : top + 8, left : left + 8] = label
        pixels = 90 * np.eye(3)[truth] + rng.integers(0, 160, (*truth.shape, 3))
        if kind == "numbers" and number >= count // 2:
            truth[:3] = VOID
        truths[str(number)] = truth
        for folder, image in {"images": pixels.astype(np.uint8), "masks": values[truth]}.items():
            Path("set", folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"set/{folder}/{number}.png")
    return truths


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        *((kind, loss) for kind in KINDS for loss in ("cross_entropy", "dice")),
        ("black and white", "bce"),
    ],
)
def test_the_iou_on_record_is_that_of_the_predicted_masks(kind, loss, capsys):
    truths = save_photos(kind)
    pipeline = {
        "run": {"length": "6 epochs"},
        "data": {"use": "vision.masks", "root": "set", "size": 16, "cache": "cache"},
        "split": {"valid": 0.25, "test": 0.25},
        "loader": {"batch_size": 2, "shuffle": False},
        "model": {"use": f"./{write('net.py', NET)}:net"},
        "loss": {"use": loss},
        "optimizer": {"use": "adam", "lr": 0.5},
        "metrics": {"iou": {"use": "iou"}},
    }
    run = pipetrain.train(pipeline, out="run", quiet=True)
    printed(capsys, "predict", "run", "set/images", "--out", "answers")
    listed = as_written(printed(capsys, "records", "run", "--table", "splits"))
    stems = [Path(name).stem for name in listed["name"][listed["split"] == "test"]]
    truth = np.concatenate([truths[stem].flatten() for stem in stems])
    found = np.concatenate(
        [np.array(Image.open(f"answers/{stem}.png")).flatten() for stem in stems]
    )
    average = "binary" if kind == "black and white" else "macro"
    expected = jaccard_score(truth[truth != VOID], found[truth != VOID], average=average)
    assert run.summary["test"]["iou"].item() == pytest.approx(expected, abs=1e-6)
    assert expected > 0.3
