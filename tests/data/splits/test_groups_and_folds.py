"""`split.group` and `split.folds`, held against scikit-learn's splitters."""

import numpy as np
import pandas as pd
import pytest
import torch
from changing_data import KINDS, notes, patient, pipeline, saved_as, splits_of
from hypothesis import given, settings
from hypothesis import strategies as st
from pipeline_kit import mistakes, overlay
from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold
from torch.utils.data import TensorDataset
from training_kit import events, small

import pipetrain
from pipetrain import InputError
from pipetrain.data.samples import Collator, IndexedSplit
from pipetrain.data.splits.fields import SplitFields
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.split import SplitMaker
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.splits import TEST, TRAIN, VALID


def split_up(labels, groups=None, **options):
    dataset = TensorDataset(torch.zeros(len(labels), 1), torch.as_tensor(labels))
    dataset.owner, group = groups, None if groups is None else "owner"
    sample_hashes = SampleHashes({"train": IndexedSplit.of(dataset, Collator())}, True)
    sample_hashes.split_by = SplitFields(group)
    return SplitMaker(sample_hashes, SplitSettings(group=group, **options)).make()


def folds_of(labels, count, groups=None, **options):
    splits = (
        split_up(labels, groups, folds=count, fold=fold + 1, **options) for fold in range(count)
    )
    return [np.flatnonzero(split == VALID) for split in splits]


def class_counts(labels, parts):
    return np.array([np.bincount(labels[part], minlength=labels.max() + 1) for part in parts])


def patients(seed, count):
    """Groups of very different sizes, most of whose samples are of one of three unequal classes."""
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(np.arange(count), random.geometric(0.12, count)))
    labels = random.choice(3, count, p=[0.6, 0.3, 0.1])[groups]
    return np.where(random.random(len(groups)) < 0.2, groups % 3, labels), groups


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(6, 50), min_size=2, max_size=5), st.integers(2, 6))
def test_folds_hold_each_class_as_often_as_scikit_learns(sizes, count):
    labels = np.repeat(range(len(sizes)), sizes)
    folds = folds_of(labels, count)
    theirs = [test for _, test in StratifiedKFold(count).split(labels, labels)]
    assert sorted(np.concatenate(folds)) == list(range(len(labels)))
    assert class_counts(labels, folds).tolist() == class_counts(labels, theirs).tolist()


def test_folds_without_a_shuffle_are_scikit_learns():
    labels = np.arange(23) % 2
    theirs = [test.tolist() for _, test in KFold(4).split(labels)]
    assert [fold.tolist() for fold in folds_of(labels, 4, shuffle=False)] == theirs


@pytest.mark.parametrize("count", [15, 60, 600])
def test_grouped_folds_are_at_least_as_even_as_scikit_learns(count):
    def unevenness(labels, folds):
        return (class_counts(labels, folds) / np.bincount(labels)).std(0).mean()

    ours, theirs = [], []
    for seed in range(4):
        labels, groups = patients(seed, count)
        folds = folds_of(labels, 5, groups)
        assert sorted(np.concatenate(folds)) == list(range(len(labels)))
        assert sum(len(set(groups[fold])) for fold in folds) == count
        ours.append(unevenness(labels, folds))
        reference = StratifiedGroupKFold(5).split(labels, labels, groups)
        theirs.append(unevenness(labels, [test for _, test in reference]))
    assert np.mean(ours) <= 1.05 * np.mean(theirs)


@pytest.mark.parametrize("seed", range(5))
def test_shares_of_groups_have_the_sizes_and_proportions_asked_for(seed):
    labels, groups = patients(seed, 150)
    split = split_up(labels, groups, valid=0.2, test=0.1, seed=seed)
    parts = [split == code for code in (TRAIN, VALID, TEST)]
    assert sum(len(set(groups[part])) for part in parts) == 150
    shares = class_counts(labels, parts) / np.bincount(labels)
    assert np.abs(shares - np.array([[0.7], [0.2], [0.1]])).max() < 0.015
    assert (split != split_up(labels, groups, valid=0.2, test=0.1, seed=seed + 1)).mean() > 0.2


@pytest.mark.parametrize("grouped", [False, True])
def test_every_fold_has_the_same_test_split(grouped):
    labels, groups = patients(0, 40)
    first, other = (
        split_up(labels, groups if grouped else None, folds=3, fold=fold, test=0.2)
        for fold in (1, 3)
    )
    assert (first == TEST).any()
    assert ((first == TEST) == (other == TEST)).all()
    assert not ((first == VALID) & (other == VALID)).any()


def test_groups_without_a_shuffle_go_by_first_appearance():
    split = split_up([0] * 8, list("bbazaczz"), valid=0.5, shuffle=False)
    assert split.tolist() == [TRAIN, TRAIN, TRAIN, VALID, TRAIN, VALID, VALID, VALID]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_keeps_its_groups_whole(kind):
    data, group = saved_as(kind, range(48)), "folder" if kind == "folder" else "patient"
    run = pipetrain.train(pipeline(data, split={"valid": 0.25, "group": group}))
    train, valid = (set(map(patient, members)) for members in splits_of(run, data).values())
    assert (len(train), len(valid), train & valid) == (9, 3, set())


def test_a_key_of_the_items_can_be_the_group():
    items = [
        {"x": torch.tensor([number / 1]), "label": number % 2, "who": f"p{number // 5}"}
        for number in range(20)
    ]
    split = {"valid": 0.25, "group": "who"}
    run = pipetrain.train(small(data={"train": items}, loader={"input": "x"}, split=split))
    rows = pipetrain.read_runs(run, table="splits")
    assert (rows[rows["split"] == "valid"]["index"] // 5).value_counts().tolist() == [5]


@pytest.mark.parametrize(
    ("kind", "split", "expected"),
    [
        ("table", {"group": "pateint"}, 'split.group: .*"patient"'),
        ("arrays", {"group": "who"}, 'split.group: .*no train array "who", only patient'),
        ("folder", {"group": "patient"}, 'split.group: .*group them by "folder"'),
        ("tensors", {"group": "who"}, "split.group: the data has no 'who'"),
        ("table", {"group": "patient", "folds": 9}, "6 group.* cannot be divided into 9"),
        ("table", {"folds": 30, "group": False}, "24 sample.* cannot be divided into 30"),
    ],
)
def test_what_cannot_be_divided_so_is_refused(kind, split, expected):
    with pytest.raises(InputError, match=expected):
        pipetrain.train(pipeline(saved_as(kind, range(24)), split={"valid": 0.2} | split))


def test_a_group_that_no_sample_has_is_refused():
    data = saved_as("table", range(24))
    pd.read_csv("d.csv").assign(patient=None).to_csv("d.csv", index=False)
    with pytest.raises(InputError, match='no sample has a "patient"'):
        pipetrain.train(pipeline(data, split={"valid": 0.2, "group": "patient"}))


@pytest.mark.parametrize(
    ("text", "expected"), [("fold = 2", "add folds"), ("folds = 3\nfold = 4", "only 3 folds")]
)
def test_check_refuses_a_fold_that_does_not_exist(text, expected):
    (found,) = mistakes(overlay(f"[split]\n{text}"))
    assert "split.fold" in str(found)
    assert expected in str(found)


def test_a_fold_takes_the_place_of_the_datas_own_valid_split():
    run = pipetrain.train(small(split={"folds": 5}))
    assert run.attributes["data"]["sizes"] == {"train": 40, "valid": 10}
    assert "the data's own valid is not used" in notes(run)


def visits(**options):
    rows = np.arange(60)
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(rows, "D")
    table = pd.DataFrame({"patient_id": rows // 5, "date": dates, "x": rows % 7, "y": rows % 2})
    table.to_csv("d.csv", index=False)
    return {"use": "table", "path": "d.csv", "target": "y", **options}


def test_the_audit_is_quiet_about_a_split_by_groups():
    split = {"valid": 0.25, "group": "patient_id"}
    (found,) = events(pipetrain.train(pipeline(visits(), split=split)), "audit")
    assert (found["shared_ids"], found["shuffled_dates"]) == ({}, [])


def test_the_audit_finds_ids_that_the_datas_own_splits_share(capsys):
    data = visits(valid="v.csv")
    pd.read_csv("d.csv").tail(8).assign(x=9).to_csv("v.csv", index=False)
    (found,) = events(pipetrain.train(pipeline(data, split={"group": False})), "audit")
    leak = {"count": 8, "examples": ["10", "11"], "carved": False}
    assert found["shared_ids"] == {"patient_id": {"valid": leak}}
    assert "The data's own splits share them" in capsys.readouterr().err


def test_an_excluded_column_that_cannot_be_read_does_not_stop_the_audit():
    data = visits(exclude=["time_series", "part_id"]) | {"path": "d.parquet"}
    lists = [[1.0, 2.0]] * 60
    pd.read_csv("d.csv").assign(time_series=lists, part_id=lists).to_parquet("d.parquet")
    split = {"valid": 0.25, "group": False, "time": False}
    (found,) = events(pipetrain.train(pipeline(data, split=split)), "audit")
    assert (list(found["shared_ids"]), found["shuffled_dates"]) == (["patient_id"], ["date"])
