import io
import json

import h5py
import pandas as pd
import pytest
from record_kit import as_json, command, made_up, save

import pipetrain


@pytest.fixture
def folder(tmp_path):
    record = made_up()
    record.events.append({"step": 1, "time": 0.5, "kind": "note", "detail": {"text": '=a,"b"\n'}})
    return save(tmp_path / "run", record)


def test_every_format_holds_every_row_exactly(folder, tmp_path, capsys):
    with h5py.File(folder / "stats.h5") as file:
        expected = pd.DataFrame(file["train"][:])
    command(capsys, "records", folder, "--out", tmp_path / "new" / "rows.parquet")
    command(capsys, "records", folder, "--out", tmp_path / "rows.csv")
    assert command(capsys, "records", folder) == (tmp_path / "rows.csv").read_text()
    types = expected.dtypes.to_dict()
    for found in (
        pd.read_parquet(tmp_path / "new" / "rows.parquet"),
        pd.read_csv(tmp_path / "rows.csv", engine="pyarrow").astype(types),
        pd.DataFrame(as_json(capsys, "records", folder)).astype(types),
    ):
        pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_events_keep_their_detail_as_json(folder, capsys):
    events = pd.read_csv(io.StringIO(command(capsys, "records", folder, "--table", "/events")))
    assert json.loads(events.detail[0]) == {"text": '=a,"b"\n'}


def test_a_heading_never_becomes_a_formula(tmp_path, capsys):
    folder = save(tmp_path / "odd", made_up(**{"-A1": 1}))
    assert command(capsys, "records", folder).splitlines()[0].endswith(',"\'-A1"')


def test_mistakes_are_named(folder, capsys):
    assert 'did you mean "train"' in command(
        capsys, "records", folder, "--table", "trian", status=2
    )
    stats = folder / "stats.h5"
    assert ".csv or .parquet" in command(capsys, "records", folder, "--out", stats, status=2)
    assert "a.csv" in command(capsys, "records", folder, "--out", stats / "a.csv", status=2)
    assert "no such file" in command(capsys, "records", folder / "absent", status=2)


def test_many_runs_become_one_frame_with_their_options(folder, tmp_path):
    other = save(tmp_path / "other", made_up(lr=0.1, valid_loss=2.0))
    frame = pipetrain.read_runs([folder, pipetrain.open_run(other)], table="summary/valid")
    assert frame.run.tolist() == ["run"] * 10 + ["other"] * 10
    assert frame.groupby("optimizer.lr").loss.min().to_dict() == pytest.approx({0.001: 0.4, 0.1: 2})
    assert set(frame["model.hidden"]) == {"[8, 4]"}
    assert len(pipetrain.read_runs(folder)) == 1000
    with pytest.raises(pipetrain.InputError, match="no runs"):
        pipetrain.read_runs([])
