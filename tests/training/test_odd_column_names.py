"""A metric's parts may be named after classes, and so hold anything."""

import csv
import io
import json
import sys

import pipetrain

NAMES = ["cat (young)", "a/b", 'two\nlines, "quoted"', "猫", "a\0b", "a\0c", "\udc80"]


class ByClass:
    def update(self, output, target):
        pass

    def compute(self):
        return {name: float(number) for number, name in enumerate(NAMES)}

    def reset(self):
        pass


def test_the_record_and_every_reporter_get_columns_with_odd_names(tmp_path, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    pipeline = {
        "data": {"use": "random_table", "train": 8, "valid": 4, "test": 4},
        "model": {"use": "mlp", "hidden": [2]},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd"},
        "metrics": {"each": ByClass()},
        "reporters": {"csv": {"use": "csv"}, "jsonl": {"use": "jsonl"}},
    }
    run = pipetrain.train(pipeline, out=tmp_path / "run")
    with (run.folder / "csv/summary-valid.csv").open(encoding="utf-8", newline="") as file:
        (from_csv,) = csv.DictReader(file)
    from_json = json.loads((run.folder / "jsonl/summary-valid.jsonl").read_bytes())
    for row in (run.summary["valid"].iloc[0], from_csv, from_json):
        values = [float(value) for name, value in row.items() if name.startswith("each_")]
        assert values == list(range(len(NAMES)))
    assert b"each_? 3" in pipe.buffer.getvalue()
    assert "reporter_failed" not in set(run.events["kind"])
