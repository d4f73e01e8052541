import pytest
from record_kit import as_json, command, made_up, save

import pipetrain
from pipetrain.records.record import Record
from pipetrain.records.writer import Writer


@pytest.fixture
def runs(tmp_path):
    return [save(tmp_path / name, made_up(name, lr=lr)) for name, lr in (("a", 0.1), ("b", 0.2))]


def test_tags_and_notes_are_shown_and_filtered_by_and_leave_the_record_alone(runs, capsys):
    first, second = runs
    before = (first / "stats.h5").read_bytes()
    command(capsys, "tag", first, "Baseline", "wide net", " baseline")
    command(capsys, "tag", second / "stats.h5", "wide net", "old")
    command(capsys, "tag", second, "OLD", "--remove")
    command(capsys, "note", first, "Fewer layers.\n\x1b[2J")
    assert [pipetrain.open_run(run).tags for run in runs] == [
        ["Baseline", "wide net"],
        ["wide net"],
    ]
    for shown in (command(capsys, "show", first), command(capsys, "show", first.parent)):
        assert ("Baseline, wide net" in shown, "Fewer layers." in shown) == (True, True)
        assert "\x1b" not in shown
    [only] = as_json(capsys, "show", first.parent, "--tag=wide net", "--tag=baseline")["runs"]
    assert (only["name"], only["note"]) == ("a", "Fewer layers.\n\x1b[2J")
    frame = pipetrain.read_runs(first.parent, table="summary/valid", tags="BASELINE")
    assert (set(frame["run"]), set(frame["tags"])) == ({"a"}, {"Baseline, wide net"})
    assert "no run has the tag 'x'" in command(capsys, "show", *runs, "--tag=x", status=2)
    command(capsys, "note", first, "")
    assert (pipetrain.open_run(first).note, (first / "stats.h5").read_bytes()) == ("", before)


def test_bad_tags_are_refused_and_damaged_ones_are_kept(runs, capsys):
    assert "one by one" in command(capsys, "tag", runs[0], "a,b", status=2)
    assert "not the folder of a run" in command(capsys, "note", runs[0].parent, "x", status=2)
    (file := runs[0] / "marks.json").write_text('{"tags": "a"}')
    assert "fix it or delete it" in command(capsys, "tag", runs[0], "b", status=2)
    assert "marks.json cannot be read" in as_json(capsys, "show", runs[0])["runs"][0]["note"]
    assert file.read_text() == '{"tags": "a"}'


def test_watch_prints_each_change_and_ends_with_the_run(tmp_path, capsys, monkeypatch):
    writer, rows = Writer(tmp_path, Record()), made_up().tables["train"]

    def life():
        writer.append("train", rows[:300])
        yield writer.flush()
        yield None
        writer.append("train", rows[300:])
        yield writer.close("finished")

    steps = life()
    monkeypatch.setattr("time.sleep", lambda _: next(steps))
    lines = command(capsys, "show", tmp_path, "--watch").splitlines()
    assert [line.split()[1] for line in lines if line.startswith("trained")] == [
        "0",
        "300",
        "1,000",
    ]
    assert "give one of them" in command(capsys, "show", tmp_path, "--watch", "--json", status=2)
