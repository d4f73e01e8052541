"""The journal stays within twice the record, whatever is written to it again and again."""

import errno
import os

import numpy as np
import pandas as pd
import pytest
from training_kit import each_batch, points, small

import pipetrain
from pipetrain.records import writer as writer_module
from pipetrain.records.reader import read_record
from pipetrain.records.record import Record, make_rows
from pipetrain.records.writer import Writer

SLACK = 2**14
WIDE = {f"a_column_with_a_long_name_{number}": 1.0 for number in range(30)}


@pytest.fixture(autouse=True)
def little_slack(monkeypatch):
    monkeypatch.setattr(writer_module, "_SLACK_BYTES", SLACK)
    monkeypatch.setattr(writer_module, "_MIN_SECONDS_BETWEEN_PUBLISHES", 1e9)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def size(path):
    return path.stat().st_size


@pytest.mark.parametrize(
    "add",
    [
        lambda writer, step: writer.put_array("valid/matrix", step, np.full((60, 60), step)),
        lambda writer, step: writer.set(
            points={f"step-{saved}.pt": saved for saved in range(5 * step)}
        ),
        lambda writer, step: writer.append("valid", make_rows({"step": [step], **WIDE})),
    ],
    ids=["array", "attribute", "single rows"],
)
def test_the_journal_is_compacted_and_loses_nothing(tmp_path, add):
    writer, largest = Writer(tmp_path, Record({"name": "trial"})), 0
    for step in range(1, 301):
        writer.append("train", make_rows({"step": [step], **({"late": step} if step > 99 else {})}))
        add(writer, step)
        writer.flush()
        largest = max(largest, size(tmp_path / "stats.journal"))
    writer.event("note", 300, 1.0, text="last")
    writer.flush()
    live = pipetrain.open_run(tmp_path)
    writer.close("finished")
    run = pipetrain.open_run(tmp_path)

    assert largest <= 2 * size(tmp_path / "stats.h5") + SLACK
    assert (run.name, list(run.events["kind"])) == ("trial", ["note"])
    assert list(run.train["step"]) == list(range(1, 301))
    assert list(run.train["late"].dropna()) == list(range(100, 301))
    pd.testing.assert_frame_equal(live.train, run.train)
    pd.testing.assert_frame_equal(live.valid, run.valid)
    assert all((array == 300).all() for array in (*live.arrays.values(), *run.arrays.values()))
    assert len(run.attributes.get("points", range(1500))) == 1500


def test_a_damaged_journal_is_not_compacted_into_a_shorter_valid_one(tmp_path):
    writer = Writer(tmp_path, Record())
    writer.append("train", make_rows({"step": [1, 2]}))
    writer.flush()
    with (tmp_path / "stats.journal").open("r+b") as journal:
        journal.seek(-3, os.SEEK_END)
        journal.write(b"bad")
    writer.put_array("valid/matrix", 2, np.ones(SLACK))
    with pytest.raises(OSError, match="journal is damaged"):
        writer.flush()
    writer.close("failed")


@pytest.mark.parametrize("failing", [0, 1], ids=["before the rename", "after it"])
def test_a_compaction_that_fails_loses_no_row(tmp_path, monkeypatch, failing):
    writer, syncs = Writer(tmp_path, Record()), []

    def sync(descriptor):
        syncs.append(descriptor)
        if len(syncs) == failing + 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    writer.append("train", make_rows({"step": [1, 2]}))
    writer.put_array("valid/matrix", 2, np.ones(SLACK))
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match="No space"):
        writer.flush()
    writer.append("train", make_rows({"step": [3]}))
    writer.close("failed")
    assert read_record(tmp_path).tables["train"]["step"].tolist() == [1, 2, 3]


def test_a_run_with_a_large_confusion_matrix(tmp_path):
    sizes = []
    pipeline = small(
        run={"length": "12 steps", "validate_every": "1 step"},
        data={name: points(400, features=200, classes=200) for name in ("train", "valid")},
        loader={"batch_size": 400},
        metrics={"matrix": {"use": "confusion_matrix"}},
        reporters={"size": each_batch(lambda run, *_: sizes.append(size(journal)))},
        savers={"checkpoint": {"every": "1 step"}},
    )
    journal = tmp_path / "run/stats.journal"
    run = pipetrain.train(pipeline, out=journal.parent)
    assert run.arrays["valid/matrix"].sum() == 400
    assert run.arrays["valid/matrix"].nbytes < max(sizes) < 2.1 * size(run.folder / "stats.h5")
