"""[sweep]: what it is read as, and that `check` finds its mistakes on their lines."""

from pathlib import Path

import pytest
from pipeline_kit import command, overlay, with_model, write

from pipetrain import InputError
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.mistakes import PipelineError
from pipetrain.pipeline.sweep.load import load_sweep
from pipetrain.pipeline.sweep.settings import Range

RATES = '"optimizer.lr" = [0.1, 0.2]'


def swept(settings="", values=RATES, before='[run]\nlength = "9 epochs"'):
    """With `before` as it is, the settings are on line 5 and the values start on line 7."""
    return overlay(f"{before}\n[sweep]\n{settings}\n[sweep.values]\n{values}\n")


def mistakes(source, overrides=()):
    with pytest.raises(PipelineError) as caught:
        load_sweep(source, overrides)
    return list(caught.value.mistakes)


def test_a_range_is_of_the_options_own_type():
    values = """
        "optimizer.lr" = { low = 1, high = 10, log = true }
        "loader.batch_size" = { low = 8, high = 64, step = 8 }
        "model.hidden" = [[64], [256, 128]]
    """
    sweep = load_sweep(swept('trials = 9\nhalving = { first = "1 epoch" }', values))
    assert sweep.values == {
        "optimizer.lr": Range(1.0, 10.0, log=True),
        "loader.batch_size": Range(8, 64, step=8, whole=True),
        "model.hidden": [[64], [256, 128]],
    }
    assert (sweep.trials, sweep.halving.factor, sweep.monitor.higher_is_better) == (9, 3, False)


def test_folds_alone_are_a_sweep_and_a_plain_pipeline_is_none():
    assert load_sweep(overlay("[split]\nfolds = 3")).values == {}
    with pytest.raises(InputError, match="nothing to sweep"):
        load_sweep(overlay())


def test_training_ignores_the_table_and_check_does_not(capsys):
    path = swept("seeds = 0")
    assert (
        load_plan(path).resolved
        == load_plan(overlay('[run]\nlength = "9 epochs"', "q.toml")).resolved
    )
    status, _, error = command(capsys, "check", path)
    assert status == 2
    assert "p.toml:5: sweep.seeds: must be more than 0" in error


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("seed = 3", 'did you mean "seeds"?'),
        ("folds = 3", "write folds in [split]"),
        ('"model.dropout" = [0.1]', "belongs in [sweep.values]"),
        ('monitor = "acuracy"', 'no metric is named "acuracy"'),
        ('monitor = "max test.accuracy"', "the test split may play no part"),
        ('sampler = "random"', "needs trials"),
        ("halving = true", "must be a table"),
        ("halving = { factor = 3 }", 'needs the option "first"'),
        ('halving = { first = "9 epochs" }', "must be less than run.length"),
        ('halving = { first = "1 minute" }', "so that a sweep can repeat"),
        ('halving = { first = "1.5 epochs" }', "no validation falls there"),
    ],
)
def test_a_mistake_in_the_settings(settings, expected):
    [found] = mistakes(swept(settings))
    assert found.startswith("p.toml:5: sweep.")
    assert expected in found


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ('"optimizer.lrr" = [0.1, 0.2]', 'optimizer.lrr: "adam" has no such option'),
        ("optimizer.lr = [0.1, 0.2]", "put the whole key in quotes"),
        ('"optimizer.lr" = { values = [0.1] }', "write the list itself"),
        ('"optimizer.lr" = 0.1', "belongs outside [sweep]"),
        ('"optimizer.lr" = []', "must have 1 to 1000 choices"),
        ('"optimizer.lr" = [1, 1.0]', "listed twice"),
        ('"optimizer.lr" = { low = -1, high = 1 }', "low: must be at least 0"),
        ('"optimizer.lr" = { low = 2, high = 1 }', "must be below high"),
        ('"optimizer.lr" = { low = 0, high = 1, log = true }', "more than 0 with log"),
        ('"optimizer.lr" = { low = 0, high = 1, step = 0.3 }', "do not end at 1"),
        ('"optimizer.lr" = { low = 0, high = inf }', "must be a finite number"),
        ('"optimizer.lr" = { min = 0, high = 1 }', 'did you mean "low"?'),
        ('"model.dropout" = { low = 0, high = 1 }', "high: must be less than 1"),
        ('"loader.batch_size" = { low = 1, high = 4, step = 1.5 }', "whole number, not 2.5"),
        ('"split.train" = { low = 0.1, high = 100 }', "not 50.05"),
        ('optimizer = [{ use = "adam" }, { use = "sgd", momentum = -1 }]', "1.momentum: must be"),
        ('"loss.label_smoothing" = [0, 0.1]', "changes the loss, by which trials are ranked"),
        ('"split.fold" = [1, 2]', "trains every fold by itself"),
        ('"sweep.seeds" = [1, 2]', "its own settings"),
    ],
)
def test_a_mistake_in_the_values(values, expected):
    [found] = mistakes(swept("trials = 4", values))
    assert found.startswith("p.toml:7: sweep.values.")
    assert expected in found


def test_all_mistakes_come_at_once_each_on_its_own_line():
    values = '"optimizer.lr" = [\n0.1,\n-1,\n"x",\n]\n"model.dropout" = { low = 0, high = 0.5 }'
    found = mistakes(swept("seeds = 0", values, before='[run]\nlenght = "9 epochs"'))
    assert [int(line.split(":")[1]) for line in found] == [3, 5, 9, 10, 12]


def test_an_option_is_tried_with_every_component_that_may_get_it():
    [found] = mistakes(
        swept("", '"optimizer.use" = ["sgd", "adam"]\n"optimizer.momentum" = [0, 0.9]')
    )
    assert found.startswith('p.toml:8: sweep.values.optimizer.momentum: "adam" has no such option')


def test_a_mistake_elsewhere_names_the_value_that_causes_it():
    path = swept('halving = { first = "2 epochs" }', '"run.length" = ["4 epochs", "1 epoch"]')
    assert mistakes(path)[0].endswith('(with run.length = "1 epoch")')


def test_two_spellings_of_one_key_overlap():
    assert "overlaps" in mistakes(swept("", f'{RATES}\n"optimizers.main.lr" = [1]'))[0]


def test_a_huge_grid_is_refused():
    many = list(range(1, 102))
    [found] = mistakes(swept("", f'"optimizer.lr" = {many}\n"loader.batch_size" = {many}'))
    assert "10,201 combinations" in found


def test_data_that_cannot_have_a_validation_split_is_refused():
    [found] = mistakes(swept(before='[data]\nuse = "table"\npath = "absent.csv"\ntarget = "y"'))
    assert "add valid = 0.1 or folds = 5" in found


def test_any_data_factory_can_say_that_it_has_no_validation_split():
    member = "rows.has_valid_split = lambda options: options['held'] > 0"
    write("rows.py", f"def rows(held: int = 0): ...\n{member}")
    path = swept(before='[data]\nuse = "./rows.py:rows"')
    assert "no validation split" in mistakes(path)[0]
    assert load_sweep(path, ["data.held=5"])


def test_the_default_monitor_is_that_of_the_highest_priority():
    source = "import pipetrain\nclass Stop:\n  def __init__(self, monitor: pipetrain.Monitor): ..."
    write("stop.py", f"{source}\nclass First(Stop):\n  monitor_priority = 9")
    tables = """
        schedules.slower = { use = "plateau", monitor = "loss_total" }
        schedules.stop = { use = "early_stop", monitor = "accuracy" }
        schedules.own = { use = "./stop.py:Stop", monitor = "max loss" }
    """
    path = swept(before=tables)
    assert str(load_sweep(path).monitor) == "accuracy"
    assert str(load_sweep(path, ["drop=schedules.stop"]).monitor) == "loss_total"
    first = ["schedules.own.use=./stop.py:First", "schedules.own.monitor=max loss"]
    assert str(load_sweep(path, first).monitor) == "max loss"


def test_set_changes_the_values_and_cannot_be_lost_to_them():
    path = swept("trials = 4", f'{RATES}\n"model.dropout" = {{ low = 0, high = 0.5 }}')
    changes = ["sweep.values.optimizer.lr=0.3,0.4", "sweep.values.model.dropout.high=0.2"]
    values = load_sweep(path, changes).values
    assert values == {"optimizer.lr": [0.3, 0.4], "model.dropout": Range(0.0, 0.2)}
    assert "would be lost" in mistakes(path, ["optimizer.lr=0.5"])[0]


def test_a_child_replaces_a_list_and_may_drop_the_sweep():
    swept()
    child = write("child.toml", 'extends = "p.toml"\n[sweep.values]\n"optimizer.lr" = [0.5]')
    assert load_sweep(child).values == {"optimizer.lr": [0.5]}
    with pytest.raises(InputError, match="nothing to sweep"):
        load_sweep(child, ["drop=sweep"])


def test_a_component_can_be_there_or_not():
    path = swept("", 'drop = [[], ["schedule"]]', before='[schedule]\nuse = "cosine"')
    choices = load_sweep(path).values["drop"]
    plans = [load_plan(path, {"drop": choice}) for choice in choices]
    assert [len(plan.sections["schedules"]) for plan in plans] == [1, 0]


def test_a_swept_path_is_relative_to_its_file(tmp_path, monkeypatch):
    path = with_model("file: Path", 'file = "a"\n[sweep.values]\n"model.file" = ["a", "b"]')
    monkeypatch.chdir(tmp_path.parent)
    choices = load_sweep(tmp_path / path).values["model.file"]
    assert list(map(Path, choices)) == [tmp_path / "a", tmp_path / "b"]
