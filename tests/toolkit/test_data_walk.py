"""No data source takes pipetrain's own output for data."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from image_kit import pets, pipeline, write_images
from photo_kit import predicted
from pipeline_kit import in_empty_folder, write  # noqa: F401
from record_kit import command
from stored_kit import STORED

import pipetrain
from pipetrain.api.reading import reading_as
from pipetrain.toolkit import list_data, locked_cache, walk_data


def names(folder="data"):
    return [path.relative_to(folder).as_posix() for path in walk_data(Path(folder))]


def test_runs_sweeps_evaluations_and_caches_are_left_out_but_not_their_lookalikes():
    shutil.copytree(STORED / "reading-2/text", "data/runs/text")
    shutil.copytree(STORED / "reading-2/sweep", "data/sweep")
    write("data/poems/a.txt", "")
    Path("data/evaluation").mkdir()
    for folder in ("data/evaluation", "data/poems"):
        shutil.copy("data/runs/text/stats.h5", folder)
    with locked_cache(Path("data/cache"), Path("book.txt")) as folder:
        write(folder / "tokens.txt", "")
    write("data/lab/sweep.json", '{"trials": 3}')
    write("data/runs/marathon.txt", "")
    with h5py.File("data/lab/stats.h5", "w") as file:
        file["mean"] = 1.0
    assert names() == ["lab/stats.h5", "lab/sweep.json", "poems/a.txt", "runs/marathon.txt"]
    assert [path.name for path in list_data(Path("data"))] == ["lab", "poems", "runs"]


def test_a_stored_run_still_reads_the_runs_that_came_before_it():
    for name, day in (("earlier", 1), ("own", 2), ("later", 3)):
        write(f"data/{name}/texts/a.txt", "")
        started = f"2026-01-0{day}T10:00:00+00:00"
        write(f"data/{name}/stats.origin.json", json.dumps({"started": started}))
    with reading_as({"reading_version": 2, "started": "2026-01-02T10:00:00+00:00"}):
        assert names() == ["earlier/stats.origin.json", "earlier/texts/a.txt"]
    with reading_as({"reading_version": 3, "started": "2026-01-02T10:00:00+00:00"}):
        assert names() == []


@pytest.mark.slow
def test_images_that_a_run_wrote_are_not_read_as_data(capsys):
    root = pets(Path.cwd(), count=4)
    tables = pipeline(root, reporters={"grid": {"use": "vision.grid"}})
    tables["data"]["cache"] = "cache"
    first = pipetrain.train(tables, out="runs/a")
    assert any(Path("runs/a").rglob("*.png"))
    command(capsys, "plot", "runs/a", "--out", "plots/loss.png")
    command(capsys, "predict", "runs/a", ".", "--out", "answers.csv")
    second = pipetrain.train(tables, out="runs/b")
    assert second.attributes["data"]["classes"] == ["cat", "dog"]
    assert second.attributes["data_fingerprint"] == first.attributes["data_fingerprint"]
    assert len(predicted(capsys, "runs/a", ".")) == 8
    assert "for vision.folder" in command(capsys, "init", "--data", ".")
    write_images(root, "plots/loss.png")
    assert len(predicted(capsys, "runs/a", ".")) == 9


def test_a_runs_arrays_are_not_listed():
    from pipetrain.builtin.core.data.arrays.files import list_arrays

    shutil.copytree(STORED / "reading-2/text", "data/train")
    for name in ("x", "y", "train/x"):
        np.save(f"data/{name}.npy", np.zeros(3))
    assert list(list_arrays(Path("data"), None)) == ["x", "y"]
