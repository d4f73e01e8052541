"""`evaluate` and `resume` on data that is no longer what the run trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from changing_data import evaluated, label, numbers_in, pipeline, saved_as, scored, splits_of
from PIL import Image
from pipeline_kit import command

import pipetrain
from pipetrain import InputError


def trained(kind="table", count=60, **tables):
    data = saved_as(kind, range(count))
    run = pipetrain.train(pipeline(data, **tables), out="run")
    return run, splits_of(run, data)


def score(record, split="valid"):
    return record.summary[split][["size", "loss", "accuracy"]].iloc[-1].tolist()


def test_coin_flips_stay_coin_flips_when_rows_are_appended(capsys):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(305, 30))).assign(y=random.choice(["a", "b"], 305))
    table[:300].to_csv("d.csv", index=False)
    data, adamw = {"use": "table", "path": "d.csv", "target": "y"}, {"use": "adamw", "lr": 1e-2}
    run = pipetrain.train(pipeline(data, run={"length": "40 epochs"}, optimizer=adamw), out="run")
    assert run.summary["train"]["accuracy"].iloc[-1] > 0.8
    table.to_csv("d.csv", index=False)
    result = json.loads(command(capsys, "evaluate", "run", "--json")[1])
    assert (result["size"], result["held_out"]) == (80, True)
    assert result["accuracy"] < 0.62
    assert "5 new samples (d.csv:302" in result["notes"][0]


@pytest.mark.parametrize("kind", ["table", "folder", "arrays"])
def test_reordered_data_gets_the_same_score(kind):
    run, _ = trained(kind)
    same = evaluated(run)
    assert (same.attributes["held_out"], same.attributes["notes"]) == (True, [])
    saved_as(kind, range(59, -1, -1))
    again = evaluated(run)
    assert score(again) == pytest.approx(score(run), rel=1e-5)
    assert "another order" in again.attributes["notes"][0]


def test_a_table_is_recognised_in_another_format_with_other_columns_beside():
    run, _ = trained()
    table = pd.read_csv("d.csv").sample(frac=1, random_state=0).assign(added=range(60))
    table[table.columns[::-1]].to_parquet("other.parquet")
    overrides = {"data.path": "other.parquet"}
    assert score(evaluated(run, **overrides)) == pytest.approx(score(run), rel=1e-5)


def test_amounts_are_recognised_after_their_last_digits_have_changed():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"city": random.choice(list("abc"), 200), "y": random.normal(size=200)})
    table.to_csv("d.csv", index=False)
    data = {"use": "table", "path": "d.csv", "target": "y"}
    run = pipetrain.train(pipeline(data, loss={"use": "mse"}))
    table[::-1].to_csv("d.csv", index=False, float_format="%.13g")
    again = evaluated(run)
    assert again.summary["valid"]["loss"].item() == pytest.approx(
        run.summary["valid"]["loss"].item()
    )


def test_beside_a_few_edited_rows_only_those_that_the_run_held_out_are_scored():
    run, splits = trained()
    saved_as("table", range(70))
    table, edited = pd.read_csv("d.csv"), sorted(splits["train"])[:3]
    table.loc[edited, "other"] += 0.5
    table.sample(frac=1, random_state=0).to_csv("d.csv", index=False)
    chosen = scored(run)
    assert (set(numbers_in(chosen.samples)), chosen.held_out) == (splits["valid"], True)
    assert "Left out: 13 new, because 3 trained sample(s) are gone" in chosen.notes[1]


def test_a_cleaned_copy_of_the_table_is_not_held_out():
    run, _ = trained()
    table = pd.read_csv("d.csv")
    table.assign(other=table["other"] + 0.001).drop(index=3).to_csv("cleaned.csv", index=False)
    chosen = scored(run, **{"data.path": "cleaned.csv"})
    assert (len(chosen.samples), chosen.held_out) == (59, False)
    assert "45 trained sample(s) are gone" in chosen.notes[-1]


def test_photos_that_were_saved_again_are_not_held_out():
    run, _ = trained("folder")
    for file in Path("photos").rglob("*.png"):
        Image.open(file).resize((4, 4)).save(file)
    assert not scored(run).held_out


def test_a_file_that_has_lost_its_duplicates_has_lost_no_sample():
    run = pipetrain.train(pipeline(saved_as("table", [*range(60), *range(30)])))
    valid = splits_of(run)["valid"]
    saved_as("table", range(65))
    chosen = scored(run)
    assert (set(numbers_in(chosen.samples)), chosen.held_out) == (valid | {*range(60, 65)}, True)


def test_a_new_file_is_held_out_as_the_test_file_beside_the_training_data():
    run, _ = trained()
    shutil.copy("d.csv", "january.csv")
    saved_as("table", range(100, 130))
    chosen = scored(run, **{"data.path": "january.csv", "data.test": "d.csv"})
    assert (numbers_in(chosen.samples), chosen.held_out) == (list(range(100, 130)), True)
    assert not scored(run).held_out


def test_other_rows_are_new_though_both_files_are_sorted_by_class():
    run = pipetrain.train(pipeline(saved_as("table", sorted(range(60), key=label))))
    saved_as("table", sorted(range(60, 120), key=label))
    assert len(scored(run, **{"data.path": shutil.copy("d.csv", "next.csv")}).samples) == 60


def test_a_copy_of_a_trained_sample_is_not_new_even_under_another_label():
    run, splits = trained()
    saved_as("table", [*range(60), *range(60), 77])
    table = pd.read_csv("d.csv")
    table.loc[60:119, "y"] = "a"
    table.to_csv("d.csv", index=False)
    assert set(numbers_in(scored(run).samples)) == splits["valid"] | {77}


def test_a_table_of_few_different_rows_is_counted_by_its_copies():
    def write(count):
        rows = np.arange(count)
        pd.DataFrame({"x": rows % 3, "y": rows % 2}).sample(frac=1, random_state=count).to_csv(
            "d.csv", index=False
        )

    write(120)
    run = pipetrain.train(pipeline({"use": "table", "path": "d.csv", "target": "y"}))
    write(132)
    assert len(scored(run).samples) == 30 + 12


def test_another_table_of_the_same_few_categories_is_scored_whole():
    random = np.random.default_rng(0)
    for name in ("jan.csv", "feb.csv"):
        pd.DataFrame({key: random.choice(list("abc"), 120) for key in "uvy"}).to_csv(
            name, index=False
        )
    run = pipetrain.train(pipeline({"use": "table", "path": "jan.csv", "target": "y"}))
    chosen = scored(run, **{"data.path": "feb.csv"})
    assert (len(chosen.samples), chosen.held_out) == (120, False)


def test_new_rows_are_scored_by_a_run_that_held_nothing_out():
    run, _ = trained(split={})
    assert (scored(run).split, scored(run).held_out) == ("train", False)
    saved_as("table", range(100))
    chosen = scored(run)
    assert (numbers_in(chosen.samples), chosen.held_out) == (list(range(60, 100)), True)
    assert (len(scored(run, "train").samples), scored(run, "train").held_out) == (100, False)


def test_another_split_of_the_same_data_leaves_out_what_was_trained_on():
    run, splits = trained()
    found = set(numbers_in(scored(run, **{"split.valid": 0.6, "split.seed": 1}).samples))
    assert set() < found < splits["valid"]


def test_the_datas_own_test_file_loses_the_rows_that_were_trained_or_validated_on():
    run, splits = trained()
    shutil.copy("d.csv", "first.csv")
    saved_as("table", range(50, 70))
    chosen = scored(run, **{"data.path": "first.csv", "data.test": "d.csv"})
    assert (chosen.split, set(numbers_in(chosen.samples))) == ("test", set(range(60, 70)))
    assert (
        f"Left out: {len(splits['train'] & {*range(50, 60)})} that were trained on." in chosen.notes
    )


def test_evaluate_refuses_with_nothing_left_to_score():
    run, splits = trained()
    saved_as("table", sorted(splits["train"]))
    with pytest.raises(InputError, match=r"15 samples gone.* No valid sample is left"):
        scored(run)


@pytest.mark.parametrize("kind", ["table", "folder", "arrays"])
def test_classes_are_matched_by_name_when_one_is_gone(kind):
    run, _ = trained(kind)
    confusion = {"metrics.confusion": {"use": "confusion_matrix"}}
    before = evaluated(run, **confusion).arrays["valid/confusion"]
    saved_as(kind, [number for number in range(60) if label(number) != "a"])
    after = evaluated(run, **confusion).arrays["valid/confusion"]
    assert after.tolist() == [[0, 0, 0], *before[1:].tolist()]


def test_samples_of_an_unknown_class_are_left_out_and_counted():
    run, _ = trained()
    Path("d.csv").write_text(Path("d.csv").read_text() + "A,98,1,1\nA,99,1,1\n")
    again = evaluated(run)
    assert score(again) == pytest.approx(score(run), rel=1e-5)
    assert "Left out: 2 valid sample(s) of classes" in again.attributes["notes"][-1]


def test_a_run_with_no_stored_splits_is_held_out_only_on_its_own_data(capsys):
    run, _ = trained()
    (run.folder / "splits.h5").unlink()
    assert scored(run).held_out
    saved_as("table", range(65))
    status, printed, _ = command(capsys, "evaluate", "run")
    assert (status, "valid (not held out)" in printed, "has no splits.h5" in printed) == (
        0,
        True,
        True,
    )


class Own(list):
    def __init__(self, numbers, keyed):
        super().__init__((torch.tensor([number / 1]), number % 3) for number in numbers)
        if keyed:
            self.sample_keys = [f"record {number}" for number in numbers]


@pytest.mark.parametrize("keyed", [False, True])
def test_a_users_dataset_that_has_grown_is_recognised(keyed):
    data = {"train": Own(range(60), keyed)}
    run = pipetrain.train(pipeline(data))
    valid = splits_of(run, data)["valid"]
    assert scored(run, data=data).held_out
    chosen = scored(run, data={"train": Own(range(64, -1, -1), keyed)})
    assert (set(numbers_in(chosen.samples)), chosen.held_out) == (valid | {*range(60, 65)}, True)


def test_tensors_that_the_factory_has_rescaled_are_not_given_as_held_out():
    run, _ = trained("tensors")
    data = saved_as("tensors", range(64, -1, -1))
    assert scored(run, data=data).held_out
    data["train"].tensors[0].div_(1.01)
    assert not scored(run, data=data).held_out


def test_a_resume_names_the_file_that_has_changed():
    run, _ = trained("folder")
    shutil.copy("photos/a/p0/000.png", "photos/b/p0/001.png")
    with pytest.raises(InputError, match=r"the data has changed.*photos.*b/p0/001\.png"):
        pipetrain.resume(run.folder, overrides={"run.length": "2 epochs"})


@pytest.mark.parametrize(
    ("kind", "option", "name"), [("table", "path", "d.csv"), ("folder", "root", "photos")]
)
def test_data_that_has_moved_gets_the_option_to_set(kind, option, name):
    run, _ = trained(kind)
    Path(name).rename(f"moved-{name}")
    with pytest.raises(InputError, match=f"--set data.{option}="):
        pipetrain.resume(run.folder, overrides={"run.length": "2 epochs"})
    with pytest.raises(InputError, match=f"--set data.{option}="):
        scored(run)
    assert scored(run, **{f"data.{option}": f"moved-{name}"}).notes == []


def jan_and_feb(then, now, loss, metric, capsys, **tables):
    """`evaluate` on a new file, that file, and the predictions for it."""
    random = np.random.default_rng(0)
    for name, targets in (("jan.csv", then), ("feb.csv", now)):
        table = pd.DataFrame({"x": random.normal(size=len(targets)), "y": targets})
        table.to_csv(name, index=False)
    data = {"use": "table", "path": "jan.csv", "target": "y"}
    tables |= {"loss": {"use": loss}, "metrics": {metric: {"use": metric}}}
    pipetrain.train(pipeline(data, **tables), out="run")
    status, out, err = command(capsys, "evaluate", "run", "--json", "--set=data.path=feb.csv")
    assert status == 0, err
    command(capsys, "predict", "run", "feb.csv", "--out=answers.csv")
    return json.loads(out), table["y"], pd.read_csv("answers.csv")["prediction"]


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ([0, 1, 2, 3] * 15, [0, 1, 2, 7] * 5),
        ([0, 1, 2, 3] * 15, [1, 2, 3] * 5),
        (np.linspace(0, 3, 60), [0, 1, 2] * 5),
    ],
    ids=["a new count", "a count gone", "whole numbers by chance"],
)
def test_a_new_files_numbers_are_scored_as_numbers(then, now, capsys):
    result, true, guess = jan_and_feb(then, now, "mse", "mae", capsys)
    assert result["mae"] == pytest.approx((true - guess).abs().mean(), rel=1e-5)


@pytest.mark.parametrize("loss", ["bce", "cross_entropy"])
@pytest.mark.parametrize(
    ("then", "now"),
    [(["m", "z"], ["m", "new", "z"] * 4), (["m", "z"], ["z"] * 5), ([3, 5], [3, 5, 9])],
    ids=["a new class", "one class", "three rows"],
)
def test_a_new_files_classes_are_read_as_the_trained_ones(then, now, loss, capsys):
    result, true, guess = jan_and_feb(then * 30, now, loss, "f1", capsys)
    known = true.isin(then)
    assert result["size"] == known.sum()
    assert result["accuracy"] == pytest.approx((true == guess)[known].mean())


@pytest.mark.parametrize("option", ["path", "test"])
def test_new_rows_of_a_group_that_was_trained_on_are_left_out_and_counted(option, capsys):
    random = np.random.default_rng(0)
    for name, patients in (("jan.csv", np.arange(80) // 4), ("feb.csv", np.arange(30))):
        columns = {"x": random.normal(size=len(patients)), "y": np.array(["a", "b"])[patients % 2]}
        pd.DataFrame(columns | {"patient": patients}).to_csv(name, index=False)
    data = {"use": "table", "path": "jan.csv", "target": "y", "exclude": ["patient"]}
    pipetrain.train(pipeline(data, split={"valid": 0.2, "group": "patient"}), out="run")
    _, out, _ = command(capsys, "evaluate", "run", "--json", f"--set=data.{option}=feb.csv")
    result = json.loads(out)
    assert (result["size"], result["held_out"]) == (14, option == "test")
    assert "Left out: 16 of groups that were trained on." in result["notes"]
