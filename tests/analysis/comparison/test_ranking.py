"""Many runs side by side: whose weights a row describes, and which runs are comparable."""

import numpy as np
import pytest
from dashboard_kit import saved_in
from record_kit import STEP, as_json, command, healthy_loss, made_up, save, with_tables
from training_kit import points, small

import pipetrain
from pipetrain.analysis.formatting import duration, number
from pipetrain.analysis.output.plot import plot
from pipetrain.records.record import joined, make_rows


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Real runs on the same data, of which `diverged` scores best before it breaks."""
    folder = tmp_path_factory.mktemp("runs")
    data = {"train": points(80), "valid": points(60, seed=1), "test": points(60, seed=2)}
    changes = {
        "weak": {"optimizer.lr": 0.03},
        "smoothed": {"loss.label_smoothing": 0.3},
        "diverged": {"schedule": {"use": "set_rate", "at": "6 epochs", "lr": 30.0}},
    }
    pipeline = small(data=data, run={"length": "8 epochs"})
    for name, overrides in changes.items():
        pipetrain.train(pipeline, out=folder / name, overrides=overrides)
    return {name: folder / name for name in changes}


def saved(tmp_path, *records):
    return [save(tmp_path / record.attributes["name"], record) for record in records]


def with_metric(record, name, values):
    rows = record.tables["summary/valid"]
    rows = record.tables["summary/valid"] = joined([rows], [name])
    rows[name] = values
    return record


def in_one_line(text):
    return " ".join(text.split())


@pytest.mark.parametrize("sort", ["loss", "accuracy", "test.accuracy"])
def test_a_row_has_the_scores_of_the_model_that_the_run_gives(runs, capsys, sort):
    for row in as_json(capsys, "show", *runs.values(), "--sort", sort)["runs"]:
        ranked = row["ranked"]
        model = pipetrain.load_model(row["path"])
        for split, seed in {"valid": 1, "test": 2}.items():
            inputs, targets = points(60, seed).tensors
            accuracy = (model(inputs).argmax(1) == targets).float().mean().item()
            assert ranked["metrics"][f"{split}.accuracy"] == pytest.approx(accuracy)


def test_a_diverged_run_comes_last_and_another_loss_is_noted(runs, capsys):
    result = as_json(capsys, "show", *runs.values())
    first, _, last = result["runs"]
    assert (last["name"], last["ranked"]["checkpoint"]) == ("diverged", "best")
    assert last["ranked"]["metrics"]["valid.loss"] < first["ranked"]["metrics"]["valid.loss"]
    text = in_one_line(command(capsys, "show", *runs.values()))
    assert "best, step 60" in text
    assert all(note in text for note in result["notes"])
    assert "differs in loss.label_smoothing, so it cannot be compared between" in text
    assert "(weak and diverged)" in text


def test_the_best_value_of_a_step_that_was_not_kept_is_not_ranked(tmp_path, capsys):
    record = made_up()
    assert max(record.tables["summary/valid"]["accuracy"]) == 0.875
    detail = {"path": "checkpoints/step-00001000.pt"}
    record.events.append({"step": 1000, "time": 1.0, "kind": "checkpoint", "detail": detail})
    (run,) = as_json(capsys, "show", *saved(tmp_path, record), "--sort", "accuracy")["runs"]
    assert run["ranked"]["metrics"]["valid.accuracy"] == 0.75


STREAM = {"data": {"sizes": {"train": None}}}
LOCAL = "[losses.main]\nuse = './code/a.py:loss'"
DIFFERENCES = [
    ("data_fingerprint", "", "", {"data_fingerprint": "a"}, {"data_fingerprint": "b"}),
    ("data.path", "[data]\npath = 'a'", "[data]\npath = 'b'", STREAM, STREAM),
    ("loader.target", "[loader]\ntarget = 1", "[loader]\ntarget = 2", {}, {}),
    ("task.use", "", "", {"task": {"use": "multilabel"}}, {"task": {"use": "classification"}}),
    ("loss.use", "[losses.main]\nuse = 'mse'", "[losses.main]\nuse = 'l1'", {}, {}),
    ("code/a.py", LOCAL, LOCAL, {"code": {"code/a.py": "1"}}, {"code": {"code/a.py": "2"}}),
    ("metrics.accuracy.top_k", "", "[metrics.accuracy]\nuse = 'accuracy'\ntop_k = 5", {}, {}),
    (None, "[data]\npath = 'here'", "[data]\npath = 'moved'", {}, {}),
    (None, "[losses.main]\nuse = 'mse'", "[losses.fit]\nuse = 'mse'", {}, {}),
    (None, "", "", {}, {"task": {"use": "classification"}}),
    (None, LOCAL, LOCAL, {"code": {"code/net.py": "1"}}, {"code": {"code/net.py": "2"}}),
]


@pytest.mark.parametrize(("key", "ours", "theirs", "our_facts", "their_facts"), DIFFERENCES)
def test_runs_that_are_not_comparable_get_a_note(
    tmp_path, capsys, key, ours, theirs, our_facts, their_facts
):
    first, second = with_tables(made_up("a"), ours), with_tables(made_up("b"), theirs)
    first.attributes |= our_facts
    second.attributes |= their_facts
    folders = saved(tmp_path, first, second)
    for name in ("show", "compare"):
        notes = as_json(capsys, name, *folders)["notes"]
        assert [f"differs in {key}," in note for note in notes] == ([True] if key else [])


def test_a_loss_that_a_resume_changed_is_noted_and_not_compared_with_itself(runs, tmp_path, capsys):
    folder = tmp_path / "changed"
    pipeline = small(data={"use": "random_table", "train": 200}, run={"length": "2 epochs"})
    pipetrain.train(pipeline, out=folder, until="1 epoch")
    pipetrain.resume(folder, overrides={"loss.label_smoothing": 0.9})
    (run,) = as_json(capsys, "show", folder)["runs"]
    assert (run["metrics"]["valid.loss"]["best_step"], run["weights"]["step"]) == (25, 50)
    note, _ = run["notes"]
    assert note.startswith("losses.main.label_smoothing changed at step 25")
    assert f"changed: {note}" in as_json(capsys, "show", folder, runs["weak"])["notes"]


@pytest.mark.slow
def test_pictures_carry_the_note_too(runs, tmp_path, capsys):
    command(capsys, "report", *runs.values(), "--out", tmp_path / "report.html")
    assert "differs in loss.label_smoothing" in (tmp_path / "report.html").read_text()
    opened = [pipetrain.open_run(folder) for folder in runs.values()]
    assert "differs in loss.label_smoothing" in plot(opened).get_supxlabel()
    assert plot(opened, ["valid.accuracy"]).get_supxlabel() == ""


@pytest.mark.parametrize(
    ("name", "settings", "winner"),
    [
        *((name, "", "high") for name in ("r2", "average_precision", "iou", "dice")),
        *((name, "", "low") for name in ("rmse", "perplexity", "score")),
        (
            "score",
            "[savers.checkpoint]\nuse = 'checkpoint'\nmonitor = ['loss', 'max score']",
            "high",
        ),
    ],
)
def test_the_better_direction_is_known(tmp_path, capsys, name, settings, winner):
    records = [
        with_tables(with_metric(made_up(label), name, value), settings)
        for label, value in (("middle", 0.5), ("low", 0.2), ("high", 0.8), ("undefined", np.nan))
    ]
    ranked = as_json(capsys, "show", *saved(tmp_path, *records), "--sort", name)["runs"]
    assert (ranked[0]["name"], ranked[-1]["name"]) == (winner, "undefined")


def test_a_wide_table_fits_and_loses_nothing(tmp_path, capsys):
    records = [
        with_tables(
            with_metric(made_up(f"a-run-with-a-long-name-{index}"), f"only_{index}", 0.125),
            f"[data]\npath = '{'folder/' * 30}{index}'\n"
            + "".join(f"option_{number} = {index}\n" for number in range(12)),
        )
        for index in range(3)
    ]
    folders = saved(tmp_path, *records)
    for name in ("show", "compare"):
        text = command(capsys, name, *folders)
        assert max(map(len, text.splitlines())) <= 100
        assert text.count("0.125") == 3
        assert all(f"data.option_{number}" in text for number in range(12))
        assert text.count("/") == 90


@pytest.fixture
def with_damage(tmp_path):
    folders = saved(tmp_path, made_up("a"), made_up("b"), made_up("c"))
    file = folders[1] / "stats.h5"
    file.write_bytes(file.read_bytes()[:3000])
    return folders


def test_a_damaged_run_is_named_and_the_rest_are_shown(with_damage, tmp_path, capsys):
    shown, compared = (as_json(capsys, name, *with_damage) for name in ("show", "compare"))
    assert [run["name"] for run in shown["runs"]] == compared["runs"] == ["a", "c"]
    assert list(shown["unreadable"]) == list(compared["unreadable"]) == [str(with_damage[1])]
    with pytest.warns(UserWarning, match="b.stats.h5.*damaged"):
        assert set(pipetrain.read_runs(with_damage).run) == {"a", "c"}
    assert "damaged" in command(capsys, "show", with_damage[1], status=2)
    assert "damaged" in command(capsys, "compare", *with_damage[:2], status=2)
    assert "no such file" in command(capsys, "show", *with_damage, tmp_path / "typo", status=2)


@pytest.mark.slow
def test_a_damaged_run_does_not_stop_the_pictures(with_damage, tmp_path, capsys):
    command(capsys, "plot", *with_damage, "--out", tmp_path / "plot.svg")
    command(capsys, "report", *with_damage, "--out", tmp_path / "report.html")
    assert saved_in(tmp_path / "report.html")["table"]["damaged"][0]["key"] == str(with_damage[1])


def test_show_prints_the_task_and_what_was_assumed(tmp_path, capsys):
    record = made_up()
    task = {"use": "tokens", "description": "a class a position", "assumed": ["Classes come last."]}
    record.attributes["task"] = task
    text = in_one_line(command(capsys, "show", *saved(tmp_path, record)))
    assert "task a class a position" in text
    assert "Classes come last." in text


def test_a_validation_loss_that_is_not_finite_is_marked_in_a_plot(tmp_path):
    record = made_up(loss=healthy_loss())
    losses = np.where(STEP[99::100] < 700, 1, np.nan)
    record.tables["summary/valid"] = make_rows({"step": STEP[99::100], "loss": losses})
    (panel,) = plot([pipetrain.open_run(*saved(tmp_path, record))], ["valid.loss"]).axes
    assert panel.lines[-1].get_xdata()[0] == 700


def test_large_numbers_are_written_out():
    assert [number(81_730.0), number(2.5e9), duration(0.9997)] == [
        "81,730",
        "2,500,000,000",
        "1.0 s",
    ]
