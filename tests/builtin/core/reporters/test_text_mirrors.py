import json
import re

import pandas as pd
import pytest
import torch

import pipetrain


class Net(torch.nn.Linear):
    """Publishes a column from its sixth training batch on."""

    def __init__(self):
        super().__init__(10, 3)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, rows):
        self.calls += self.training
        if self.calls > 5:
            pipetrain.publish("late", self.calls)
        return super().forward(rows)


def pipeline(steps):
    return {
        "run": {"length": f"{steps} steps", "device": "cpu"},
        "data": {"use": "random_table", "train": 30, "valid": 12, "test": 12},
        "loader": {"batch_size": 8},
        "model": {"use": Net},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam"},
        "reporters": {kind: {"use": kind, "every": "3 steps"} for kind in ("csv", "jsonl")},
        "savers": {"checkpoint": {"every": "2 steps", "keep": "all"}},
    }


def read_jsonl(path):
    lines = path.read_text().splitlines()
    return pd.DataFrame([json.loads(line, parse_constant=pytest.fail) for line in lines])


def assert_files_equal_the_record(run):
    tables = {split: getattr(run, split) for split in run.summary}
    tables |= {f"summary-{split}": table for split, table in run.summary.items()}
    for name, table in tables.items():
        if len(table):
            for copy in (
                pd.read_csv(run.folder / f"csv/{name}.csv", float_precision="round_trip"),
                read_jsonl(run.folder / f"jsonl/{name}.jsonl"),
            ):
                assert copy["step"].dtype == "int64"
                pd.testing.assert_frame_equal(copy.astype(table.dtypes), table, check_exact=True)


@pytest.mark.slow
def test_the_files_equal_the_record_with_a_column_that_comes_late(tmp_path):
    run = pipetrain.train(pipeline(10), out=tmp_path)
    assert run.train["late"].isna().sum() == 5
    assert_files_equal_the_record(run)


@pytest.mark.slow
@pytest.mark.parametrize("back_to", [2, 6, 7])
def test_a_resume_duplicates_no_row_and_drops_the_final_summaries(tmp_path, back_to):
    pipetrain.train(pipeline(7), out=tmp_path)
    for file in (tmp_path / "checkpoints").iterdir():
        if file.name != f"step-{back_to:08d}.pt":
            file.unlink()
    assert_files_equal_the_record(pipetrain.resume(tmp_path, overrides={"run.length": "9 steps"}))


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 7])
def test_a_resumed_run_has_the_files_of_an_unbroken_one(tmp_path, step):
    def layout(run):
        files = [*run.folder.glob("csv/*"), *run.folder.glob("jsonl/*")]
        return {file.name: re.sub(r"-?\d[\d.e-]*", "0", file.read_text()) for file in files}

    metrics = {"f_one": {"use": "f1"}, "same": {"use": "accuracy"}}
    tables = pipeline(10) | {"metrics": metrics, "loader": {"batch_size": 3}}
    # The unbroken run's first flush then has the late column, and the other's does not.
    tables["reporters"] = {kind: {"use": kind, "every": "9 steps"} for kind in ("csv", "jsonl")}
    del tables["savers"]
    pipetrain.train(tables, out=tmp_path / "resumed", until=f"{step} steps")
    resumed = pipetrain.resume(tmp_path / "resumed")
    assert layout(resumed) == layout(pipetrain.train(tables, out=tmp_path / "unbroken"))
    assert_files_equal_the_record(resumed)


def test_a_failed_run_has_its_last_row_in_strict_json(tmp_path):
    tables = pipeline(7) | {"loss": lambda output, target: output.mean() * torch.nan}
    with pytest.raises(pipetrain.RunFailed):
        pipetrain.train(tables, out=tmp_path)
    assert read_jsonl(tmp_path / "jsonl/train.jsonl")["loss"].tolist() == [None]
    assert_files_equal_the_record(pipetrain.open_run(tmp_path))
