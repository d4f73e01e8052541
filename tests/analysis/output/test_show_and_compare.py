import shutil
import subprocess
import sys

import numpy as np
import pytest
from record_kit import STEP, as_json, command, healthy_loss, made_up, save

from pipetrain.records.record import Record
from pipetrain.records.writer import Writer


@pytest.fixture
def sweep(tmp_path):
    return [
        save(tmp_path / f"lr-{lr}", made_up(lr=lr, valid_loss=loss))
        for lr, loss in ((0.1, 0.5), (1.0, np.nan), (0.01, 0.25))
    ]


def test_show_gives_the_figures_of_a_run(tmp_path, capsys):
    folder = save(tmp_path / "run", made_up(memory=np.arange(40) % 7 + 500))
    (run,) = as_json(capsys, "show", folder)["runs"]
    assert (run["status"], run["steps"], run["samples"]) == ("finished", 1000, 64_000)
    assert (run["samples_per_second"], run["seconds"]) == pytest.approx((6400, 10))
    assert run["recent_loss"] == pytest.approx(healthy_loss()[-100:].mean())
    assert run["time_spent"]["data"] == pytest.approx(1)
    assert (run["peak_memory_mib"], run["findings"]) == (506, [])
    assert run["metrics"]["valid.accuracy"] == {
        **{"final": 0.75, "final_step": 1000, "best": 0.875, "best_step": 800},
        "higher_is_better": True,
    }
    lines = [line.split() for line in command(capsys, "show", folder).splitlines()]
    assert ["valid.accuracy", "0.75"] in lines


def test_show_prints_the_cause_of_failure_and_the_findings(tmp_path, capsys):
    record = made_up(loss=np.where(STEP < 1000, healthy_loss(), np.nan))
    record.events.append({"step": 9, "time": 1.0, "kind": "failed", "detail": {"error": "boom"}})
    text = command(capsys, "show", save(tmp_path / "run", record, "failed"))
    assert "failed: boom" in text
    assert "It was nan at step 1000." in text


def test_many_runs_are_ranked_with_the_options_that_differ(sweep, capsys):
    header, *rows = map(str.split, command(capsys, "show", *sweep).splitlines()[:4])
    assert [row[0] for row in rows] == ["lr-0.01", "lr-0.1", "lr-1.0"]
    assert "optimizer.lr" in header
    assert "optimizer.use" not in header
    assert [row[-2] for row in rows] == ["0.01", "0.1", "1.0"]


def test_options_that_come_with_another_component_are_left_out_of_the_table(tmp_path, capsys):
    folders = []
    for index, schedule in enumerate(["", "use='a'\nsame=1\nswept=1", "use='a'\nsame=1\nswept=2"]):
        record = made_up()
        record.attributes["pipeline"] += f"[schedules.main]\n{schedule}"
        folders.append(save(tmp_path / str(index), record))
    header = command(capsys, "show", *folders).splitlines()[0].split()
    assert header[-3:] == ["schedule.use", "schedule.swept", "findings"]


@pytest.mark.parametrize(
    ("other", "shown"), [("[]", "crop+flip"), ("[{use='crop', pad=4}, {use='flip'}]", '"pad": 2')]
)
def test_augmentations_go_by_name_unless_only_their_options_differ(tmp_path, capsys, other, shown):
    folders = []
    for index, augment in enumerate(["[{use='crop', pad=2}, {use='flip'}]", other]):
        record = made_up()
        record.attributes["pipeline"] += f"[loader]\naugment = {augment}"
        folders.append(save(tmp_path / str(index), record))
    assert shown in command(capsys, "show", *folders)


def test_compare_answers_a_folder_of_runs_with_the_pattern_for_them(sweep, tmp_path, capsys):
    assert f"write {tmp_path / '*'}" in command(capsys, "compare", tmp_path, tmp_path, status=2)


def test_ranking_follows_the_metrics_direction(tmp_path, capsys):
    poor = made_up("poor")
    poor.tables["summary/valid"]["accuracy"] /= 2
    folders = save(tmp_path / "a", poor), save(tmp_path / "b", made_up("good"))
    runs = as_json(capsys, "show", *folders, "--sort", "accuracy")["runs"]
    assert [run["name"] for run in runs] == ["good", "poor"]
    complaint = command(capsys, "show", *folders, "--sort", "valid.acuracy", status=2)
    assert 'did you mean "valid.accuracy"' in complaint


def test_a_name_cannot_steer_the_terminal(tmp_path, capsys):
    folder = save(tmp_path / "run", made_up("[red]a\x1b]0;title\x07"))
    assert "[red]a ]0;title" in command(capsys, "show", folder)


def test_compare_finds_the_first_step_that_differs_by_one_bit(tmp_path, capsys):
    first, second, slower = made_up("a"), made_up("b"), made_up("c", t_batch=0.02)
    loss = second.tables["train"]["loss"]
    loss[[416, 900]] = np.nextafter(loss[[416, 900]], np.float32(9))
    second.attributes |= {"torch_version": "2.12.0", "data_fingerprint": "abc"}
    records = first, second, slower.rewound({"train": 300}, 300)
    folders = [save(tmp_path / record.attributes["name"], record) for record in records]
    result = as_json(capsys, "compare", *folders)
    assert [
        (difference["step"], difference["shared_steps"]) for difference in result["partings"]
    ] == [
        (417, 1000),
        (None, 300),
    ]
    assert result["options"] == {}
    assert result["versions"] == {"torch_version": ["2.11.0", "2.12.0", "2.11.0"]}
    assert result["data"] == {"data_fingerprint": [None, "abc", None]}
    text = command(capsys, "compare", *folders)
    assert "a and b first differ at step 417: loss" in text
    assert "a and c are identical" in text


def test_compare_shows_options_and_metrics_side_by_side(sweep, capsys):
    lines = [line.split() for line in command(capsys, "compare", *sweep).splitlines()]
    assert ["optimizer.lr", "0.1", "1.0", "0.01"] in lines
    assert [line[1] for line in lines if line[:1] == ["valid.loss"]] == ["0.5"]
    assert "two runs" in command(capsys, "compare", sweep[0], status=2)


@pytest.mark.slow
def test_every_command_reads_empty_live_and_bare_records(tmp_path, capsys):
    empty = save(tmp_path / "empty", Record(), "failed")
    bare = shutil.copy(save(tmp_path / "done", made_up()) / "stats.h5", tmp_path / "copy.h5")
    (live := tmp_path / "live").mkdir()
    writer = Writer(live, Record())
    writer.append("train", made_up().tables["train"][:3])
    writer.flush()
    for runs in ([empty], [empty, bare, live, live]):
        assert len(as_json(capsys, "show", *runs)["runs"]) == len(runs)
        command(capsys, "compare", *runs, empty)
        command(capsys, "plot", *runs, "--out", tmp_path / "plot.svg")
        command(capsys, "report", *runs, "--out", tmp_path / "report.html")
    assert len(command(capsys, "records", live).splitlines()) == 4
    assert len(command(capsys, "records", empty, "--table", "events").splitlines()) == 1
    writer.close("finished")


@pytest.mark.slow
def test_show_loads_no_heavy_library(sweep):
    arguments = [sys.executable, "-X", "importtime", "-m", "pipetrain", "show", *sweep]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.split()
    assert "h5py" in imports
    assert not {"torch", "pandas", "matplotlib", "plotly", "pyarrow"} & set(imports)


def test_the_recent_loss_of_a_short_run_leaves_out_its_start(tmp_path, capsys):
    record = made_up()
    record.tables["train"] = record.tables["train"][:50]
    (run,) = as_json(capsys, "show", save(tmp_path / "run", record))["runs"]
    assert run["recent_loss"] == pytest.approx(healthy_loss()[45:50].mean())


def test_compare_names_a_different_count_of_processes(tmp_path, capsys):
    folders = []
    for count in (1, 4):
        record = made_up(f"in-{count}")
        record.attributes["processes"] = count
        folders.append(save(tmp_path / str(count), record))
    assert as_json(capsys, "compare", *folders)["versions"] == {"processes": [1, 4]}
    assert ["processes", "1", "4"] in map(
        str.split, command(capsys, "compare", *folders).split("\n")
    )
