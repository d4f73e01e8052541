"""What train has too is not scored as held out, and a score that may be is marked."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from changing_data import audit, doubts, numbers_in, pipeline, saved_as, scored, splits_of
from photo_kit import write_masks
from PIL import Image
from split_kit import days, prepared, rows, saved
from torch.utils.data import Dataset, IterableDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from training_kit import assert_resumes_exactly, assert_same_weights, points, small

import pipetrain
from pipetrain import InputError
from pipetrain.data import input_hashes


class Numbered(Dataset):
    def __init__(self, numbers, noise=0.0):
        self.numbers, self.noise = list(numbers), noise

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        noise = self.noise and self.noise * torch.rand(1)
        return torch.tensor([self.numbers[index] / 1]) + noise, self.numbers[index] % 3


class Streamed(IterableDataset):
    def __init__(self, numbers):
        self.samples = Numbered(numbers)

    def __iter__(self):
        return iter(self.samples)


def with_files(kind, train, **held_out):
    if kind == "dataset":
        return {name: Numbered(frame) for name, frame in ({"train": train} | held_out).items()}
    if kind == "folder":
        for name, numbers in ({"train": train} | held_out).items():
            data = saved_as(kind, numbers)
            shutil.move("photos", f"all/{name}")
        return data | {"root": "all"}
    for name, numbers in held_out.items():
        saved_as(kind, numbers)
        Path("d.csv").rename(f"{name}.csv")
    return saved_as(kind, train) | {name: f"{name}.csv" for name in held_out}


def left_out(run):
    found = audit(run)["left_out"]
    return {
        (name, cause): detail["count"] for name in found for cause, detail in found[name].items()
    }


@pytest.mark.parametrize("kind", ["table", "folder", "dataset"])
def test_a_sample_is_used_in_the_first_split_that_has_it(kind, capsys):
    Path("all").mkdir()
    data = with_files(kind, range(30), valid=range(25, 40), test=[0, 1, *range(37, 50)])
    run = pipetrain.train(pipeline(data, split={"group": False}))
    assert splits_of(run, data) == {
        "train": set(range(30)),
        "valid": set(range(30, 40)),
        "test": set(range(40, 50)),
    }
    assert [run.summary[name]["size"].item() for name in ("valid", "test")] == [10, 10]
    assert left_out(run) == {
        ("valid", "copies of train"): 5,
        ("test", "copies of train"): 2,
        ("test", "copies of valid"): 3,
    }
    assert "Left out: 2 of the test samples are copies of training" in capsys.readouterr().err
    chosen = scored(run, data=data)
    assert (sorted(numbers_in(chosen.samples)), chosen.held_out) == (list(range(40, 50)), True)
    assert "5 of the data's 15 test samples" in chosen.notes[0]


def test_a_run_that_leaves_samples_out_resumes_exactly():
    assert_resumes_exactly(small(data={"train": points(48), "valid": points(64)}))


def test_a_test_file_of_training_rows_alone_stops_the_run():
    data = with_files("table", range(30), test=range(10))
    with pytest.raises(
        InputError, match=r"no test sample is left.*test\.csv:2 is train's d\.csv:2"
    ):
        pipetrain.train(pipeline(data, split={}))


def test_groups_of_train_are_left_out_of_the_datas_own_files():
    data = with_files("table", range(30), test=range(30, 40))
    run = pipetrain.train(pipeline(data, split={"group": "patient"}))
    assert splits_of(run)["test"] == set(range(32, 40))
    data = with_files("table", range(30), test=range(30, 32))
    with pytest.raises(InputError, match=r"set split\.group = false"):
        pipetrain.train(pipeline(data, split={"group": "patient"}))


def test_patients_in_both_of_the_datas_files_are_left_out_without_a_split_table():
    data = with_files("table", range(30), test=range(30, 40))
    for split, first in (({}, 32), ({"group": False}, 30)):
        run = pipetrain.train(pipeline(data, split=split))
        assert splits_of(run)["test"] == set(range(first, 40))
        assert (doubts(run), scored(run).held_out) == ({}, True)


@pytest.mark.parametrize(
    ("columns", "split"),
    [
        ({"patient": np.arange(60) % 50}, {}),
        ({"patient": np.arange(60) % 50}, {"test": 0.2}),
        ({"patient": np.r_[np.arange(40) // 2, 10:30], "date": days(range(60))}, {}),
    ],
)
def test_a_shared_id_that_is_unique_in_train_or_has_a_date_is_asked_about(columns, split):
    frame = rows(60, **columns)
    data = saved(frame[:40], valid=Path(saved(frame[40:], "valid.csv")["path"]))
    with pytest.raises(InputError, match=r'(?s)shares with train.*group = "patient".*= false'):
        prepared(data, **split)
    assert prepared(data, group="patient").info.sizes["valid"] == 10
    assert prepared(data, group=False, **split).info.sizes["valid"] == 20


def test_files_that_share_ids_only_by_copies_or_row_numbers_are_not_asked_about():
    frame = rows(60, patient=range(60), id=np.arange(60) % 35, date=days(range(60)))
    valid = saved(frame[35:], "valid.csv")["path"]
    assert prepared(saved(frame[:40].assign(id=range(40)), valid=Path(valid))).info.sizes == {
        "train": 40,
        "valid": 20,
    }


def test_augmented_copies_of_a_training_photo_are_left_out():
    for number, name in enumerate("abcdefgh" + "aijk"):
        split = "train" if number < 8 else "test"
        file = Path("all", split, str(number % 2), f"{name}_jpg.rf.{number:032x}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (20 * number, 0, 0)).save(file)
    data = {"use": "vision.folder", "root": "all", "size": 4, "cache": "cache"}
    run = pipetrain.train(pipeline(data, split={}))
    assert left_out(run) == {("test", "copies of train"): 1}


def test_the_starts_of_streams_are_compared():
    def run(valid):
        return pipetrain.train(pipeline({"train": Streamed(range(30)), "valid": valid}, split={}))

    for valid in (Streamed(range(25, 40)), Numbered(range(25, 40))):
        assert "at least 5 of its samples are copies" in doubts(run(valid))["valid"]
    assert "cannot all be compared" in doubts(run(Streamed(range(30, 40))))["valid"]
    with pytest.raises(InputError, match="no valid sample is left"):
        run(Streamed(range(10)))


def test_a_table_of_a_few_categories_keeps_its_whole_test_file():
    draw = np.random.default_rng(0)
    for name, size in (("d.csv", 200), ("test.csv", 50)):
        columns = {key: draw.choice(list("abc"), size) for key in ("colour", "shape", "y")}
        pd.DataFrame(columns).to_csv(name, index=False)
    data = {"use": "table", "path": "d.csv", "test": "test.csv", "target": "y"}
    run = pipetrain.train(pipeline(data, split={}))
    assert (run.summary["test"]["size"].item(), scored(run).held_out) == (50, True)


@pytest.mark.parametrize(
    ("splits", "doubt"),
    [
        ({"test": range(30)}, "it is the training data itself"),
        ({"valid": range(40, 70), "test": range(40, 70)}, "30 of its samples are copies of valid"),
    ],
)
def test_a_split_that_is_given_twice_is_scored_but_not_as_held_out(splits, doubt):
    data = with_files("dataset", range(30), **splits)
    run = pipetrain.train(pipeline(data, split={}))
    assert run.summary["test"]["size"].item() == 30
    assert doubt in doubts(run)["test"]
    assert not scored(run, data=data).held_out


def test_a_dataset_too_large_to_read_still_loses_its_shared_rows(monkeypatch):
    monkeypatch.setattr(input_hashes, "MAX_SAMPLES", 20)
    whole = Numbered(range(40))
    data = {"train": Subset(whole, range(30)), "valid": Subset(whole, range(25, 40))}
    run = pipetrain.train(pipeline(data, split={}))
    assert splits_of(run, data)["valid"] == set(range(30, 40))
    assert audit(run)["also_in_train"] == {"valid": None}
    assert "too large to read through" in doubts(run)["valid"]
    assert not scored(run, data=data).held_out


def test_random_augmentation_hides_copies_in_another_dataset_and_the_record_says_so():
    data = {"train": Numbered(range(30), noise=0.1), "valid": Numbered(range(25, 40))}
    assert "augments them at random" in doubts(pipetrain.train(pipeline(data, split={})))["valid"]
    for dataset in data.values():
        dataset.sample_keys = dataset.numbers
    run = pipetrain.train(pipeline(data, split={}))
    assert (left_out(run), doubts(run)) == ({("valid", "copies of train"): 5}, {})


def test_torchvisions_files_are_compared_behind_their_transforms():
    for name, numbers in (("train", range(12)), ("valid", range(9, 18))):
        for number in numbers:
            file = Path(name, str(number % 2), f"{name}-{number}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), (number, 0, 0)).save(file)
    plain = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    data = {
        "train": ImageFolder("train", v2.Compose([*plain, v2.GaussianNoise()])),
        "valid": ImageFolder("valid", v2.Compose(plain)),
    }
    run = pipetrain.train(pipeline(data, split={}))
    assert (left_out(run), doubts(run)) == ({("valid", "copies of train"): 3}, {})


def test_reading_a_dataset_through_changes_no_weight(monkeypatch):
    def run():
        return pipetrain.train(pipeline({"train": Numbered(range(40), noise=0.1)}))

    compared = run()
    monkeypatch.setattr(input_hashes, "MAX_SAMPLES", 0)
    unread = run()
    assert_same_weights(*(pipetrain.load_model(trained.folder) for trained in (compared, unread)))
    assert (doubts(compared), list(doubts(unread))) == ({}, ["valid"])


def test_a_warm_start_holds_out_no_row_that_may_be_an_edited_one():
    first = pipetrain.train(pipeline(data := saved_as("table", range(60))))
    before, table = splits_of(first), pd.read_csv("d.csv")
    table.loc[sorted(before["train"])[:20], "other"] += 0.5
    table.sample(frac=1, random_state=0).to_csv("d.csv", index=False)
    weights = {"run.weights": str(first.folder)}
    run = pipetrain.train(pipeline(data), overrides=weights)
    assert (splits_of(run), doubts(run), scored(run).held_out) == (before, {}, True)

    table.assign(other=table["other"] + 0.001).to_csv("d.csv", index=False)
    run = pipetrain.train(pipeline(data), overrides=weights)
    assert "45 trained sample(s) are gone" in doubts(run)["valid"]
    assert not scored(run).held_out


def test_a_warm_start_on_a_new_file_warns_only_of_what_the_parent_did_not_hold_out():
    first = pipetrain.train(pipeline(with_files("table", range(60), test=range(200, 220))))
    data, weights = with_files("table", range(100, 160), test=range(200, 220)), first.folder
    for _ in range(2):
        run = pipetrain.train(pipeline(data), overrides={"run.weights": str(weights)})
        assert list(doubts(run)) == ["valid"]
        assert (scored(run, "valid").held_out, scored(run, "test").held_out) == (False, True)
        weights = run.folder
    saved_as("table", range(159, 99, -1))
    assert not scored(run, "valid").held_out


def test_a_copy_of_a_training_photo_is_left_out_though_its_mask_differs():
    write_masks(Path("d"), {"train": 4, "valid": 3})
    train, valid = (
        sorted(file for file in Path("d").rglob("*.png") if {"images", name} <= {*file.parts})
        for name in ("train", "valid")
    )
    shutil.copy(train[0], valid[0])
    mask = Path(str(valid[0]).replace("images", "masks"))
    Image.new("L", Image.open(train[0]).size).save(mask)
    data = {"use": "vision.masks", "root": "d", "size": 8, "cache": "cache"}
    model = {"use": lambda: torch.nn.Conv2d(3, 3, 1)}
    run = pipetrain.train(pipeline(data, split={}, model=model))
    assert left_out(run) == {("valid", "copies of train"): 1}
