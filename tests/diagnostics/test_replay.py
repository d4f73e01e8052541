"""`replay` repeats a recorded step bit for bit, and lists its samples by their loss."""

import json
import shutil
import tomllib

import h5py
import numpy as np
import pytest
import tomli_w
import torch
from PIL import Image

import pipetrain
from pipetrain.cli import main

PIPELINE = """
run = { length = "12 steps", validate_every = "2 steps", device = "cpu" }
data = { use = "./parts.py:pictures" }
loader = { batch_size = 8, augment = [{ use = "vision.flip" }] }
model = { use = "./parts.py:net" }
loss = { use = "cross_entropy" }
optimizer = { use = "sgd", lr = 0.05, momentum = 0.9 }
savers.checkpoint = { every = "4 steps", keep = "all" }
"""
PARTS = """
import time

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import pipetrain

def pictures(*, fault: str = ""):
    labels = torch.arange(48) % 2
    images = torch.rand(48, 1, 4, 4, generator=torch.Generator().manual_seed(0)) / 4
    images += labels.view(-1, 1, 1, 1) / 2
    if fault == "nan":
        images[17, 0, 1, 1] = torch.nan
    if fault == "label":
        labels[17] = 0
    return pipetrain.Data(
        TensorDataset(images[:40], labels[:40]),
        TensorDataset(images[40:], labels[40:]),
        classes=["dark", "light"],
        sample_names={"train": [f"photos/{number}.png" for number in range(40)]},
    )

def net():
    layers = nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2)
    return nn.Sequential(nn.Flatten(), *layers)

def by_the_clock(output, target):
    return nn.functional.cross_entropy(output, target) + time.time() % 1

def nan_gradient(output, target):
    return nn.functional.cross_entropy(output, target) + (output * 0).abs().sqrt().mean()

def in_pairs(output, target):
    return (output[0] - output[1]).square().mean()

class Counting(IterableDataset):
    def __iter__(self):
        for number in range(200):
            yield torch.full((16,), torch.nan if number == 51 else number / 200), number % 2
"""


@pytest.fixture
def train(tmp_path):
    def train(**tables):
        (tmp_path / "parts.py").write_text(PARTS)
        merged = {
            name: table for name, table in (tomllib.loads(PIPELINE) | tables).items() if table
        }
        (tmp_path / "pipeline.toml").write_text(tomli_w.dumps(merged))
        try:
            return pipetrain.train(tmp_path / "pipeline.toml", out=tmp_path / "run")
        except pipetrain.RunFailed:
            return pipetrain.open_run(tmp_path / "run")

    return train


@pytest.fixture
def command(tmp_path, capsys):
    def command(step, *flags, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main(["replay", str(tmp_path / "run"), "--step", str(step), *map(str, flags)])
        printed = capsys.readouterr()
        assert end.value.code == status, printed.err
        return printed.err if status else printed.out

    return command


@pytest.fixture
def replay(command):
    return lambda step, *flags: json.loads(command(step, "--json", *flags))


def faulty(fault):
    return {"use": "./parts.py:pictures", "fault": fault}


def assert_every_step_confirmed(run, replay):
    for with_checkpoints in (True, False):
        for step, loss in zip(run.train["step"], run.train["loss"], strict=True):
            result = replay(step)
            assert result["confirmed"], result
            assert result["replayed"]["loss"] == loss
            assert with_checkpoints or result["checkpoint"] is None
        shutil.rmtree(run.folder / "checkpoints", ignore_errors=True)


@pytest.mark.slow
@pytest.mark.parametrize(("column", "confirmed"), [("loss_total", True), ("loss_extra", False)])
def test_only_the_sum_of_the_losses_may_be_rounded_differently(train, replay, column, confirmed):
    loss = {"use": "cross_entropy"}
    run = train(loss=None, losses={"main": loss, "extra": loss})
    with h5py.File(run.folder / "stats.h5", "r+") as file:
        rows = file["train"][:]
        rows[column] = np.nextafter(rows[column], np.float32(9))
        file["train"][:] = rows
    assert replay(3)["confirmed"] == confirmed


@pytest.mark.slow
def test_a_replay_starts_from_the_latest_valid_checkpoint_before_the_step(train, replay):
    run = train(savers={"checkpoint": {"every": "4 steps", "keep": "all", "monitor": []}})
    assert [replay(step)["from_step"] for step in (4, 5, 8, 12)] == [0, 4, 4, 8]
    (run.folder / "checkpoints/step-00000008.pt").write_bytes(b"torn")
    result = replay(12)
    assert (result["from_step"], result["confirmed"]) == (4, True)


def test_the_samples_losses_average_to_the_steps_loss(train, replay):
    run = train()
    samples = [replay(step)["samples"] for step in range(6, 11)]
    assert sorted(sample["index"] for batch in samples for sample in batch) == list(range(40))
    for sample in samples[0]:
        assert sample["name"] == f"photos/{sample['index']}.png"
        assert sample["target"] == ["dark", "light"][sample["index"] % 2]
    losses = [sample["loss"] for sample in samples[0]]
    assert losses == sorted(losses, reverse=True)
    assert sum(losses) / 8 == pytest.approx(run.train["loss"][5], rel=1e-5)


def test_a_wrong_label_is_found_from_its_spike(train, replay):
    longer = {"length": "8 epochs", "device": "cpu"}
    run = train(data=faulty("label"), run=longer, model={"use": "mlp", "hidden": [8]})
    worst = replay(run.train["step"][run.train["loss"].tail(10).idxmax()])["samples"][0]
    assert (worst["name"], worst["target"]) == ("photos/17.png", "dark")
    assert worst["prediction"] == "light"


@pytest.mark.slow
def test_a_tables_outlier_is_given_by_its_line_and_in_its_own_units(train, replay, tmp_path):
    lines = [f"{x},{4000.5 if x == 5 else x + 0.5}\n" for x in range(16)]
    (tmp_path / "prices.csv").write_text("".join(["area,price\n", *lines]))
    run = train(
        data={"use": "table", "path": "prices.csv", "target": "price"},
        loader={"batch_size": 8},
        model={"use": "mlp", "hidden": [4]},
        loss={"use": "mse"},
    )
    worst = replay(run.train["loss"].head(2).idxmax() + 1)["samples"][0]
    assert (worst["name"], worst["target"]) == ("prices.csv:7", pytest.approx(4000.5))


@pytest.mark.slow
def test_a_nan_is_traced_to_its_sample_although_batch_norm_spreads_it(train, replay, command):
    step = len(train(data=faulty("nan")).train)
    result = replay(step)
    assert result["confirmed"]
    assert [sample["problem"] for sample in result["samples"]] == ["input is not finite"] + [
        None
    ] * 7
    assert result["samples"][0]["name"] == "photos/17.png"
    assert all(sample["loss"] > 0 for sample in result["samples"][1:])
    with Image.open(result["picture"]) as picture:
        assert (255, 0, 255) in [colour for _, colour in picture.crop((0, 0, 114, 114)).getcolors()]
    text = command(step)
    assert "recorded nan, replayed nan\nConfirmed" in text
    assert "photos/17.png" in text


def test_weights_ruined_by_the_step_before_are_not_blamed_on_samples(train, replay):
    train(loss={"use": "./parts.py:nan_gradient"})
    assert "Replay step 1" in replay(2)["notes"][0]


@pytest.mark.slow
def test_options_changed_on_resumes_hold_from_where_they_were_changed(train, replay):
    schedules = {"cosine": {"use": "cosine"}, "warmup": {"use": "warmup", "over": "5 steps"}}
    run = train(run={"length": "3 steps", "device": "cpu"}, schedules=schedules)
    more = [{"use": "vision.flip"}, {"use": "vision.cutout", "size": 2}]
    for overrides in (
        {"run.length": "6 steps", "optimizer.lr": 0.01, "loader.augment": more},
        {"run.length": "9 steps", "run.clip_norm": 0.1, "drop": ["schedules.cosine"]},
    ):
        run = pipetrain.resume(run.folder, overrides=overrides)
    assert_every_step_confirmed(run, replay)


@pytest.mark.slow
def test_steps_that_a_resume_discarded_are_left_out(train, replay):
    run = train(run={"length": "4 steps", "device": "cpu"})
    pipetrain.resume(run.folder, overrides={"run.length": "9 steps", "optimizer.lr": 0.5})
    for file in (run.folder / "checkpoints").iterdir():
        if file.name != "step-00000004.pt":
            file.unlink()
    run = pipetrain.resume(run.folder, overrides={"run.length": "10 steps", "optimizer.lr": 0.01})
    assert_every_step_confirmed(run, replay)


@pytest.mark.slow
def test_a_schedule_that_watches_validation_is_followed(train, replay):
    run = train(schedule={"use": "plateau", "patience": 0, "min_delta": 0.15})
    assert run.train["lr"].nunique() > 1
    assert_every_step_confirmed(run, replay)


@pytest.mark.slow
def test_a_run_measured_in_time_follows_the_recorded_clock(train, replay):
    run = train(
        run={"length": "0.2 seconds", "validate_every": "0.03 seconds", "device": "cpu"},
        schedules={"cosine": {"use": "cosine"}, "plateau": {"use": "plateau", "min_delta": 9}},
    )
    shutil.rmtree(run.folder / "checkpoints")
    assert replay(len(run.train))["confirmed"]


@pytest.mark.slow
def test_edited_code_and_other_threads_are_given_as_reasons(train, replay):
    run = train()
    copy = run.folder / "code/parts.py"
    copy.write_text(copy.read_text().replace("Dropout(0.2)", "Dropout(0.5)"))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        result = replay(2)
    finally:
        torch.set_num_threads(threads)
    assert (result["confirmed"], result["first_difference"]) == (False, 1)
    assert f"OMP_NUM_THREADS={threads}" in result["reasons"][0]
    assert "code/parts.py has been edited" in result["reasons"][1]


@pytest.mark.slow
def test_a_component_that_does_not_repeat_is_given_as_the_reason(train, command):
    train(loss={"use": "./parts.py:by_the_clock"})
    text = command(3)
    assert "Not confirmed" in text
    assert "not repeatable" in text


@pytest.mark.slow
def test_a_loss_that_couples_samples_still_lists_them(train, replay):
    train(loss={"use": "./parts.py:in_pairs"})
    result = replay(3)
    assert (result["confirmed"], result["scored"], len(result["samples"])) == (True, None, 8)


def test_a_streams_samples_are_named_by_position(train, replay):
    run = train(data={"use": "./parts.py:Counting"}, loader={"batch_size": 8})
    result = replay(len(run.train))
    assert result["confirmed"]
    assert (result["samples"][0]["index"], result["picture"]) == (51, None)


@pytest.mark.slow
def test_nothing_is_written_in_the_run_but_the_picture(train, replay, tmp_path):
    run = train(reporters={"text": {"use": "csv"}})

    def contents():
        return {file: file.read_bytes() for file in run.folder.rglob("*") if file.is_file()}

    before = contents()
    assert replay(7, "--out", tmp_path / "batch.png")["picture"] == str(tmp_path / "batch.png")
    assert contents() == before
    replay(7)
    assert contents().keys() - before.keys() == {run.folder / "images/replay-00000007.png"}


@pytest.mark.slow
def test_a_picture_that_cannot_be_written_still_leaves_the_listing(train, replay):
    (train().folder / "images").write_text("in the way")
    result = replay(7)
    assert (result["confirmed"], result["picture"]) == (True, None)
    assert "choose an --out" in result["notes"][0]


@pytest.mark.slow
def test_a_live_run_can_be_replayed(train, replay):
    results = []

    def look(split, rows):
        if split == "train" and rows["step"][-1] == 10:
            with torch.enable_grad():
                results.append(replay(7))

    run = train(run={"length": "2 steps", "device": "cpu"})
    watcher = {"use": look, "every": "10 steps"}
    pipetrain.resume(run.folder, overrides={"run.length": "12 steps", "reporters.look": watcher})
    assert [result["confirmed"] for result in results] == [True]


@pytest.mark.slow
def test_mistakes_are_refused(train, command):
    train()
    assert "has steps 1 to 12" in command(13, status=2)
    assert "has steps 1 to 12" in command(0, status=2)
    assert "must end in .png" in command(1, "--out", "batch.txt", status=2)
    assert "data has changed" in command(1, "--set", "data.fault=label", status=2)
