"""The boxes that augmentation drops are counted."""

from pathlib import Path

import pytest
from box_kit import SPLITS, as_voc, photo, pipeline
from pipeline_kit import in_empty_folder  # noqa: F401

import pipetrain


class Watcher:
    def __init__(self):
        self.kept = 0

    def __call__(self, output, target):
        self.kept += int((target["labels"] >= 0).sum()) if "cropped_out" in target else 0
        return output["maps"].mean()


@pytest.mark.slow
def test_each_box_is_either_trained_on_or_counted_as_cropped_out():
    watcher = Watcher()
    tables = pipeline(as_voc(Path("set")), loss={"use": lambda: watcher}, run={"length": "1 epoch"})
    tables["loader"]["augment"] = [{"use": "vision.resized_crop", "scale": [0.2, 0.4]}] * 2
    run = pipetrain.train(tables, out="run")
    (lost,) = run.summary["train"]["cropped_out"]
    assert 0 < lost == sum(len(photo(number)[1]) for number in SPLITS["train"]) - watcher.kept
    assert "cropped_out" not in run.summary["valid"]
