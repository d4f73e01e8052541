"""`splits.h5`: what it holds, and that what earlier runs stored keeps its meaning."""

import csv
import io
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from changing_data import (
    doubts,
    numbers_in,
    pipeline,
    saved_as,
    scored,
    splits_of,
    warm_start,
)
from pipeline_kit import command, in_empty_folder  # noqa: F401
from torch.utils.data import TensorDataset
from training_kit import points, small

import pipetrain
from pipetrain import InputError
from pipetrain.records.splits import read_splits
from pipetrain.toolkit import hash_rows

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def test_records_lists_each_samples_split(capsys):
    run = pipetrain.train(pipeline(saved_as("table", range(40)), split={"valid": 8, "train": 20}))
    rows = list(
        csv.DictReader(io.StringIO(command(capsys, "records", run.folder, "--table", "splits")[1]))
    )
    assert list(rows[0]) == ["index", "name", "split"]
    assert all(row["name"] == f"d.csv:{int(row['index']) + 2}" for row in rows)
    listed = {
        name: {int(row["index"]) for row in rows if row["split"] == name}
        for name in ("train", "valid")
    }
    assert (listed, len(rows)) == (splits_of(run), 28)


def test_plain_h5py_reads_it_and_an_index_is_within_the_datas_own_split():
    run = pipetrain.train(small(split={"test": 10, "shuffle": False}))
    with h5py.File(run.folder / "splits.h5") as file:
        assert file["samples/index"][:].tolist() == [*range(50), *range(21)]
        assert file["samples/source"][:].tolist() == [0] * 50 + [1] * 21
        assert file["samples/split"][:].tolist() == [0] * 40 + [2] * 10 + [1] * 21


@pytest.mark.parametrize("odd", ["", "Zürich 東京", "=1+1", "x" * 5000, 7])
def test_any_name_comes_back(odd):
    names = [odd, *"abcde"]
    run = pipetrain.train(small(data=pipetrain.Data(points(6), sample_names=names)))
    assert list(pipetrain.read_runs(run, table="splits")["name"]) == list(map(str, names))


def test_unchanged_data_is_split_as_the_first_release_split_it():
    data = TensorDataset(torch.arange(24.0)[:, None], torch.arange(24) % 5 % 3)
    split = {"valid": 0.25, "test": 3, "subset": 20, "train": 0.5, "seed": 7}
    rows = pipetrain.read_runs(
        pipetrain.train(pipeline({"train": data}, split=split)), table="splits"
    )
    assert rows.groupby("split")["index"].agg(list).to_dict() == {
        "train": [0, 4, 10, 11, 14, 15, 17, 18, 19, 22],
        "valid": [3, 5, 6, 7, 21],
        "test": [9, 12, 13],
    }


@pytest.mark.parametrize("fault", ["cut short", "a flipped bit", "another run's", "newer"])
def test_a_file_that_cannot_be_trusted_is_named_and_stops_nothing_else(fault, capsys):
    run = pipetrain.train(pipeline(saved_as("table", range(40))))
    path = run.folder / "splits.h5"
    with h5py.File(path, "r+") as file:
        start = file["samples/input"].id.get_chunk_info(0).byte_offset
        file.attrs.update(
            {"another run's": {"run_id": "x"}, "newer": {"format_version": 2}}.get(fault, {})
        )
    content = bytearray(path.read_bytes())
    content[start] ^= fault == "a flipped bit"
    path.write_bytes(content[:900] if fault == "cut short" else content)
    status, _, errors = command(capsys, "records", run.folder, "--table", "splits")
    assert (status, "splits.h5" in errors) == (2, True)
    assert len(pipetrain.resume(run.folder, overrides={"run.length": "2 epochs"}).train) == 2


def test_a_users_file_of_that_name_is_not_overwritten():
    Path("out").mkdir()
    Path("out/splits.h5").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite .*splits\.h5"):
        pipetrain.train(small(), out="out")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("table", (11503591020023966385, 3405396810240292928)),
        ("arrays", (4414850550763158839, 3405396810240292928)),
        ("arrays on disk", (4414850550763158839, 3405396810240292928)),
        ("tensors", (10440977225330451822, 16294208416658607535)),
    ],
)
def test_a_samples_hash_never_changes(kind, expected):
    data = saved_as(kind, range(8), "number")
    if kind == "table":
        data |= {"columns": ["number", "other"], "exclude": []}
    run = pipetrain.train(pipeline(data))
    samples = read_splits(run.folder, run.attributes["run_id"]).samples
    assert (samples.input[0], samples.target[0]) == expected


def test_hashes_tell_rows_apart_but_not_their_spellings():
    rows = np.array([[0.0, np.nan], [-0.0, -np.nan], [np.nan, 0.0], [1e-30, np.nan]])
    hashes = hash_rows(rows)
    assert hashes[0] == hashes[1] == hash_rows(rows.astype(">f4"))[0]
    assert len(set(hashes)) == 3
    assert len(set(hash_rows(np.eye(999, dtype=np.uint8)))) == 999
    assert hash_rows(["a", "bc"]).tolist() == hash_rows(np.array(["a", "bc"])).tolist()


def test_a_stored_warm_start_resumes_and_remembers_its_ancestors_samples():
    folder = Path(shutil.copytree(STORED / "splits" / "warm", "warm"))
    expected = json.loads((STORED / "splits" / "expected.json").read_text())
    moved = {"data.path": saved_as("table", range(10, 40), "number")["path"]}
    run = pipetrain.resume(folder, overrides=moved)
    assert (run.status, run.attributes["data"]["classes"]) == ("finished", ["b", "c", "a"])
    assert splits_of(run)["valid"] == set(expected["valid"])
    saved_as("table", range(49, -1, -1), "number")
    assert set(numbers_in(scored(run).samples)) == set(range(50)) - set(expected["ever_trained"])


def test_a_run_of_the_first_release_is_a_safe_parent_on_its_own_data():
    first = pipetrain.open_run(shutil.copytree(STORED / "finished", "first"))
    assert scored(first).held_out
    tables = {"model": {"use": "mlp", "hidden": [4]}, "split": {"valid": 0.2}}
    run = warm_start({"use": "./first/code/parts.py:data"}, first, **tables)
    rows = pipetrain.read_runs(run, table="splits")
    # It trained on the first 30, and validated on the next ten.
    assert list(rows[rows["split"] == "valid"]["index"]) == list(range(30, 40))
    assert not doubts(run)
