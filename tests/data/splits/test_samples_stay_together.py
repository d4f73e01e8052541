"""Unasked, copies of a sample and samples that share an id stay in one split."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from changing_data import KINDS, audit, notes, pipeline, saved_as, scored, splits_of
from PIL import Image
from split_kit import days, most_splits, prepared, rows, saved, split_of
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import pipetrain
from pipetrain import InputError
from pipetrain.api.reading import reading_as
from pipetrain.builtin.core.data.arrays import arrays
from pipetrain.builtin.vision.data import folder, labelled
from pipetrain.data.splits.groups import connected

WHO = np.arange(120) % 20


def as_before(data, **split):
    with reading_as({"reading_version": 2}):
        return split_of(data, **split)


@pytest.mark.parametrize("split", [{"test": 0.2}, {"folds": 4, "fold": 2}, {"shuffle": False}])
@pytest.mark.parametrize("repeats", [np.tile(range(120), 6), np.r_[0:120, np.tile(range(9), 12)]])
def test_a_table_that_was_repeated_or_oversampled_keeps_copies_together(split, repeats):
    found = split_of(rows().iloc[repeats], **split)
    assert most_splits(repeats, found) == 1
    assert (found == "valid").mean() == pytest.approx(0.25, abs=0.03)
    assert "" not in found


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_keeps_copies_together(kind):
    data = saved_as(kind, [*range(36)] * 2)
    train, valid = splits_of(
        pipetrain.train(pipeline(data, split={"valid": 0.25, "group": False})), data
    ).values()
    assert (len(train), len(valid), train & valid) == (27, 9, set())


@pytest.mark.parametrize("split", [{"test": 0.1}, {"folds": 3}, {"subset": 0.5, "train": 20}])
@pytest.mark.parametrize(
    "frame",
    [
        rows(),
        rows(id=range(120), patient=range(120), site_id=7, date=days([3] * 120)),
        rows(type_id=WHO % 3, student=np.where(WHO < 9, "Yes", "No"), user=WHO / 7),
        rows(date_of_birth=days(WHO), year=2000 + WHO, lap_time=30_000 + WHO),
        rows(candidate_salary=30_000 + WHO, steps_per_day=30_000 + WHO),
        rows(x0=WHO % 2, x1=WHO % 3, x2=np.arange(120) % 3),
        rows(y=[f"c{number}" for number in WHO % 6], label_id=WHO % 6),
        rows().drop(columns="y").assign(y=[f"c{number}" for number in WHO % 6], user=WHO % 6),
    ],
)
def test_data_with_nothing_to_keep_together_is_split_as_it_always_was(frame, split):
    assert (split_of(frame, **split) == as_before(frame, **split)).all()


def test_a_stored_run_is_split_as_it_was_and_never_stopped():
    frame = pd.concat([rows(60, patient_id=WHO[:60], date=days(range(60)))] * 2)
    assert (as_before(frame) == split_of(rows(y=frame["y"].to_numpy()))).all()


def test_a_chain_of_shared_keys_joins_samples():
    assert connected([np.array([*"aabbcd"]), np.array([*"uvvwxw"])]).tolist() == [0, 0, 0, 0, 4, 0]


def test_copies_join_the_groups_that_they_are_in():
    frame = rows(ward=WHO)
    frame.iloc[[1, 3, 5, 7, 9], :3] = frame.iloc[[0, 2, 4, 6, 8], :3].to_numpy()
    for fold in (1, 2, 3):
        found = split_of(saved(frame, exclude=["ward"]), group="ward", folds=3, fold=fold)
        assert (most_splits(WHO, found), most_splits(frame["x0"], found)) == (1, 1)
        assert "" not in found


def test_an_input_that_every_group_has_is_left_out_of_valid():
    frame = rows(patient=WHO)
    frame.iloc[:20, :3] = 0
    found = split_of(saved(frame, exclude=["patient"]))
    assert (most_splits(WHO, found), most_splits(frame["x0"], found)) == (1, 1)
    assert pd.Series(found).value_counts().to_dict() == {"train": 90, "valid": 25, "": 5}


@pytest.mark.parametrize(
    "name", ["patient_id", "userId", "Subject", "customer no", "userid", "ID_site", "uuid"]
)
@pytest.mark.parametrize("role", ["input", "exclude", "columns", "name_column"])
def test_rows_that_share_an_id_stay_together(name, role):
    others = {f"{value}_id": range(120) for value in "abc"}
    options = {"exclude": [*others, name], "columns": ["x0"], "name_column": name}
    frame = rows(**others, **{name: [f"P{value}" for value in WHO]})
    found = split_of(saved(frame, **{role: options[role]} if role in options else {}))
    assert (most_splits(WHO, found), (found == "valid").sum()) == (1, 30)


def test_a_found_id_gives_the_split_of_a_stated_one():
    frame = rows(patient=WHO)
    assert (split_of(frame) == as_before(frame, group="patient")).all()


def test_long_numbers_are_different_ids():
    assert (
        prepared(
            rows(post_id=10**18 + np.arange(120) * 40), valid=0.2
        ).assignment.sample_hashes.group_by
        is None
    )


def test_of_nested_ids_the_widest_is_kept_together():
    found = split_of(rows(visit_id=np.arange(120) % 60, patient_id=WHO, sex_id=WHO % 2))
    assert most_splits(WHO, found) == 1


def test_a_row_with_no_id_is_a_group_of_its_own():
    ids = pd.Series(WHO).where(WHO < 6)
    found = split_of(rows(customer=ids))
    assert most_splits(ids, found) == 1
    assert set(found[ids.isna()]) == {"train", "valid"}


def test_arrays_and_a_datasets_own_fields_have_ids():
    inputs, labels = np.arange(120.0)[:, None], np.arange(120) % 7
    np.savez("d.npz", x=inputs, y=labels, subject=WHO)
    dataset = TensorDataset(torch.from_numpy(inputs), torch.from_numpy(labels))
    dataset.sample_fields = {"speaker": torch.from_numpy(WHO), "notes": [[1]] * 120}
    assert most_splits(WHO, split_of(arrays(path=Path("d.npz")))) == 1
    assert most_splits(WHO, split_of(dataset)) == 1


def test_fields_are_seen_through_torchs_own_wrappers():
    dataset = TensorDataset(torch.arange(120.0)[:, None], torch.arange(120) % 7)
    dataset.sample_fields = {"patient": WHO}
    odd, even = Subset(dataset, range(1, 120, 2)), Subset(dataset, range(0, 120, 2))
    assert most_splits(WHO[1::2], split_of(odd)) == 1
    assert most_splits([*WHO[1::2], *WHO[::2]], split_of(ConcatDataset([odd, even]))) == 1
    dataset.sample_fields = {"patient": WHO[1:]}
    with pytest.raises(InputError, match='119 values of "patient" for 120'):
        split_of(dataset)


def photos(names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), number, np.uint8)).save(name)


def test_photos_with_an_id_in_their_table_stay_together():
    files = [f"{number}.png" for number in range(40)]
    photos(f"set/{file}" for file in files)
    rows(40, file=files, Patient=WHO[:40] % 8).to_csv("d.csv", index=False)
    data = labelled(root=Path("set"), labels=Path("d.csv"), file="file", target="y", size=4)
    assert most_splits(WHO[:40] % 8, split_of(data)) == 1


@pytest.mark.parametrize("kind", ["folder", "labelled"])
def test_roboflows_copies_of_a_photo_stay_together(kind):
    shots = np.arange(36) // 3
    files = [
        f"{'ab'[item % 2]}/s{item}_jpg.rf.{position:032x}.png"
        for position, item in enumerate(shots)
    ]
    photos(f"set/{item}" for item in files)
    rows(36, file=files).to_csv("d.csv", index=False)
    options = {"labels": Path("d.csv"), "file": "file", "target": "y"} if kind != "folder" else {}
    data = {"folder": folder, "labelled": labelled}[kind](root=Path("set"), size=4, **options)
    found = split_of(data)
    assert most_splits([name.split(".rf.")[0] for name in data.sample_names["train"]], found) == 1
    assert (found == "valid").sum() == 9


def test_a_dataset_can_say_which_samples_are_copies():
    dataset = TensorDataset(torch.arange(120.0)[:, None], torch.arange(120) % 2)
    dataset.sample_fields = {"copy_of": [person if person < 10 else None for person in WHO]}
    found = split_of(dataset, group=False)
    assert most_splits(dataset.sample_fields["copy_of"], found) == 1
    assert set(found[WHO >= 10]) == {"train", "valid"}


GAPS = pd.Series(days(range(120))).where(WHO > 3)


@pytest.mark.parametrize(
    ("columns", "split", "cause"),
    [
        ({"start": days(range(120)), "end": days(WHO)}, {}, '"start" is a date; "end" is a date'),
        ({"seen": GAPS}, {}, "24 of 120 rows lack"),
        ({"patient": WHO, "date": days(range(120))}, {}, '"patient" is an id that repeats'),
        ({"patient": pd.Series(WHO).where(WHO > 3), "date": days(WHO)}, {}, "an id that repeats"),
        ({"user_id": WHO, "item_id": np.arange(120) // 9}, {}, '"item_id" is an id'),
        ({"user_id": pd.Series(WHO).where(WHO > 3), "item_id": np.arange(120) // 9}, {}, "user_id"),
        ({"date": 20240101120000 + WHO}, {}, "look like dates"),
        ({"subject": WHO % 3 + 1}, {}, "only 3 values"),
        ({"date": 45_000 + WHO}, {}, "look like dates"),
        ({"order_date": 20240101 + WHO}, {}, "look like dates"),
        ({"timestamp": 1_700_000_000_000 + WHO}, {}, "look like dates"),
        ({"start_time": 1_700_000_000 + WHO}, {}, "look like dates"),
        ({"delivery_day": 45_000 + WHO}, {}, "look like dates"),
        ({"store_id": WHO}, {"shuffle": False}, "would undo shuffle = false"),
    ],
)
def test_where_it_is_unclear_the_run_stops_and_each_line_offered_works(columns, split, cause):
    with pytest.raises(InputError, match=r"split\.time or split\.group") as raised:
        split_of(rows(**columns), **split)
    assert cause in str(raised.value)
    offers, at_random = str(raised.value).split(":\n", 1)[1].split("\nor, ")
    for text in [*offers.splitlines(), at_random.split("\n", 1)[1]]:
        found = split_of(rows(**columns), **split, **tomllib.loads(text))
        assert {"train", "valid"} <= set(found)


def test_an_id_with_gaps_splits_alike_whether_it_is_stated_or_not():
    frame = rows(patient=pd.Series(WHO).where(WHO > 3))
    found = split_of(frame, group="patient")
    assert (found == split_of(frame)).all()
    assert most_splits(frame["patient"], found) == 1


def test_a_person_among_the_keys_of_the_items_is_an_id():
    class Visits:
        def __len__(self):
            return 120

        def __getitem__(self, index):
            return {
                "x": torch.tensor([index / 7]),
                "label": index % 3,
                "patient_id": int(WHO[index]),
            }

    assert most_splits(WHO, split_of({"train": Visits()})) == 1
    assert most_splits(WHO, split_of({"train": Visits()}, group=False)) == 2


def test_a_photo_that_was_saved_again_stays_with_its_original():
    for number in range(24):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        for suffix in ("bmp", "png"):
            photo = Image.new("RGB", (4, 4), (10 * number, 0, 0))
            photo.save(f"photos/{number % 2}/{number}.{suffix}")
    data = folder(root=Path("photos"), size=4, cache=Path("cache"))
    originals = [Path(name).stem for name in data.sample_names["train"]]
    assert most_splits(originals, split_of(data)) == 1


def test_nothing_is_asked_where_nothing_is_split_off():
    frame = rows(patient=WHO, date=days(range(120)))
    assert prepared(frame).info.sizes == {"train": 120}


def test_a_run_records_its_id_and_is_scored_on_new_patients_alone():
    data = saved(rows(patient=WHO), exclude=["patient"])
    run = pipetrain.train(pipeline(data, split={"valid": 0.25}))
    assert audit(run)["split_by"] == {"group": "patient", "time": None}
    assert 'one "patient" stay in one split: 20 groups' in notes(run)
    listed = pipetrain.read_runs(run, table="splits")
    trained = WHO[listed["index"][listed["split"] == "train"]][0]
    # No id repeats in the new rows, and one of them is of a patient in train.
    new = rows(124, patient=[*WHO, trained, 50, 51, 52])
    new.iloc[:120] = rows(patient=WHO)
    saved(new)
    assert len(scored(run, "valid").samples) == 33


def test_a_new_file_without_the_runs_id_is_not_shown_to_be_held_out():
    data = saved(rows(patient=WHO), exclude=["patient"])
    run = pipetrain.train(pipeline(data, split={"valid": 0.25}))
    for more, held_out in (({}, False), ({"patient": range(50, 180)}, True)):
        saved(rows(130, **more)[120:], "new.csv")
        assert scored(run, "test", **{"data.test": "new.csv"}).held_out == held_out


def test_the_audit_repeats_what_was_overridden():
    frame = rows(patient_id=WHO, date=days(range(120)))
    run = pipetrain.train(
        pipeline(saved(frame), split={"valid": 30, "group": False, "time": False})
    )
    listed = pipetrain.read_runs(run, table="splits")
    ids = pd.Series(WHO[listed["index"]]).groupby(listed["split"])
    shared = ids.get_group("valid").isin(ids.get_group("train")).sum()
    assert audit(run)["shared_ids"]["patient_id"]["valid"]["count"] == shared > 0
    assert audit(run)["shuffled_dates"] == ["date"]
