"""Curves of long and growing records, against the whole record in memory."""

import numpy as np
import pytest
from record_kit import made_up

from pipetrain.dashboard import envelope
from pipetrain.dashboard.charts import chart_data, chart_query
from pipetrain.dashboard.run_entry import RunEntry
from pipetrain.records.following import FollowedRecord
from pipetrain.records.reader import read_record
from pipetrain.records.record import Record, make_rows
from pipetrain.records.writer import Writer


@pytest.mark.parametrize("seed", range(5))
def test_any_zoom_has_the_extremes_and_the_mean_of_just_its_rows(seed, monkeypatch):
    for name, value in (("_MIN_WIDTH", 2), ("_MAX_BLOCKS", 65), ("_MIN_BLOCKS_PER_ZOOM", 8)):
        monkeypatch.setattr(envelope, name, value)
    monkeypatch.setattr(envelope, "_ROWS_PER_READ", 50)
    random = np.random.default_rng(seed)
    loss = random.standard_cauchy(3000)
    loss[random.random(3000) < 0.1], loss[700:900], loss[1500] = np.nan, np.nan, np.inf
    rows = make_rows({"step": np.arange(1, 3001), "loss": loss})
    summary = envelope.Envelope("loss", "step")
    for steps in np.sort(random.integers(1, 3000, 40)):
        start, stop = np.sort(random.integers(0, steps + 1, 2))
        blocks = summary.between(
            lambda low, high: rows[low:high], steps, start, stop, max_blocks=20
        )
        inside = rows[start:stop][np.isfinite(loss[start:stop])]
        assert len(blocks) <= 23
        assert blocks[:, envelope.COUNT].sum() == len(inside)
        assert blocks[:, envelope.SUM].sum() == pytest.approx(inside["loss"].sum(dtype=float))
        x, y = envelope.extremes(blocks[blocks[:, envelope.COUNT] > 0])
        assert rows["loss"][x.astype(int) - 1].tolist() == y.tolist()
        if len(inside):
            assert (y.min(), y.max()) == (inside["loss"].min(), inside["loss"].max())
    assert len(summary._blocks) <= 65


def test_a_record_is_followed_through_flushes_compaction_a_resume_and_its_end(tmp_path):
    rows, followed = made_up().tables["train"], FollowedRecord(tmp_path)

    def assert_is_current():
        whole = read_record(tmp_path)
        with followed.opened() as read:
            assert followed.steps == len(whole.tables["train"])
            for start in (0, followed.steps // 3):
                found, expected = read(start, followed.steps), whole.tables["train"][start:]
                assert found["loss"].tolist() == expected["loss"].tolist()
        assert followed.record.attributes == whole.attributes
        assert followed.record.events == whole.events
        assert (
            followed.record.tables["train"]["step"][-5:].tolist() == expected["step"][-5:].tolist()
        )

    writer = Writer(tmp_path, Record())
    for start in range(0, 600, 75):
        writer.append("train", rows[start : start + 75])
        writer.event("note", start, 0.0)
        writer.put_array("large", start, np.zeros(40_000))
        writer.flush()
        assert_is_current()
    assert followed.generation > 1, "the journal was never compacted"
    writer = Writer(tmp_path, read_record(tmp_path).rewound({"train": 200}, 200))
    assert_is_current()
    writer.append("train", rows[200:])
    journal = (tmp_path / "stats.journal").read_bytes()
    writer.close("finished")
    assert_is_current()
    (tmp_path / "stats.journal").write_bytes(journal)  # As if it had been killed just then.
    assert_is_current()


def test_a_zoom_by_time_sharpens_to_single_batches_and_the_system_has_no_zigzag(tmp_path):
    record = made_up()
    system = record.tables["system"]
    record.tables["system"] = np.concatenate([system[:30], system[20:]])
    Writer(tmp_path, record).close("finished")
    (entry := RunEntry("run", tmp_path, follows_links=False)).refresh()
    train = chart_data([entry], chart_query("loss", axis="time", low=2.005, high=2.505))["curves"][
        0
    ]
    assert train["y"] == pytest.approx(record.tables["train"]["loss"][199:251], rel=1e-5)
    [memory] = chart_data([entry], chart_query("system.process_memory_mib", axis="time"))["curves"]
    assert (np.diff(memory["x"]) >= 0).all()
    assert len(memory["x"]) >= len(system)
