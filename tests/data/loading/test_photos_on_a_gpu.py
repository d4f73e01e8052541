"""Photos on disk are not augmented by the thread that feeds a simulated GPU."""

import os
from pathlib import Path

import box_kit
import pytest
from image_kit import pets, pipeline
from photo_kit import write_masks
from pipeline_kit import in_empty_folder, write  # noqa: F401
from training_kit import assert_same_run

import pipetrain
from pipetrain.data.loading import workers
from pipetrain.testing import simulated_gpu

pytestmark = pytest.mark.slow

MOVES = [
    {"use": "vision.resized_crop"},
    {"use": "vision.random_crop", "padding": 2},
    {"use": "vision.flip", "alternate": True},
    {"use": "vision.color_jitter"},
    {"use": "vision.cutout", "size": 2},
]


class Where:
    """Notes the device of each batch that this process augments."""

    def __init__(self):
        self.process, self.devices = os.getpid(), []

    def transform_batch(self, batch, generator):
        if os.getpid() == self.process:
            self.devices.append(batch.input.device.type)
        return batch


def folder():
    return pipeline(pets(Path("pets")), augment=[*MOVES, {"use": "vision.mixup"}])


def labelled():
    rows = [
        f"{file.relative_to('pets').as_posix()},{file.stem}.5"
        for file in pets(Path("pets")).glob("*/*")
    ]
    write("ages.csv", "\n".join(["file,age", *sorted(rows)]))
    data = {"use": "vision.labelled", "labels": "ages.csv", "file": "file", "target": "age"}
    tables = pipeline(Path("pets"), augment=MOVES, loss={"use": "mse"})
    return tables | {"data": tables["data"] | data}


def masks():
    write_masks(Path("scenes"), {"train": 16})
    model = {"use": "torch.nn:Conv2d", "in_channels": 3, "out_channels": 3, "kernel_size": 1}
    tables = pipeline(Path("scenes"), augment=[*MOVES, {"use": "vision.cutmix"}], model=model)
    return tables | {"data": tables["data"] | {"use": "vision.masks"}}


def boxes():
    pytest.importorskip("pipetrain_detection")
    return box_kit.pipeline(box_kit.as_yolo(Path("boxes")))


def torchvisions():
    pets(Path("sets/eurosat/2750"))
    data = {"use": "vision.dataset", "name": "EuroSAT", "root": "sets", "size": 8}
    return pipeline(Path("sets"), augment=MOVES, data=data)


def train(tables, where=None, device="cuda", **options):
    loader = tables["loader"] | {"augment": [*tables["loader"]["augment"], where or Where()]}
    run = {"length": "5 steps", "device": device, "validate_every": "never"}
    return pipetrain.train(tables | {"loader": loader, "run": run}, **options)


@pytest.mark.parametrize("source", [folder, labelled, masks, boxes, torchvisions])
def test_photos_are_augmented_on_the_gpu_and_a_resume_is_exact(source, monkeypatch):
    monkeypatch.setattr(workers, "CAN_FORK", False)  # There are no workers by default.
    tables, where = source(), Where()
    with simulated_gpu():
        whole = train(tables, where)
        train(tables, out="run", until="1 step")
        assert_same_run(train(tables, out="run", resume=True), whole)
    assert where.devices == ["cuda"] * 5
    on_cpu = train(tables, device="cpu")
    assert whole.train["loss"].tolist() == pytest.approx(on_cpu.train["loss"].tolist(), rel=0.02)


@pytest.mark.skipif(not workers.CAN_FORK, reason="There are no workers by default.")
def test_workers_take_photos_that_must_be_decoded_and_change_no_result():
    tables = folder()
    with simulated_gpu():
        train(torchvisions(), where := Where())
        assert where.devices == []
        assert_same_run(train(tables, overrides={"loader.workers": 1}), train(tables))
