"""The loop against a plain torch loop, and its records against the contract."""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pipeline_kit import command, overlay
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from training_kit import assert_same_run, each_batch, hard_pipeline, points, small, weights

import pipetrain
from pipetrain import Span
from pipetrain.build.progress import FlushClock, Progress, Timetable, steps_in


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


@pytest.mark.parametrize("as_list", [False, True])
def test_losses_rates_and_weights_equal_a_plain_loop(as_list):
    data = points(50)
    run = pipetrain.train(
        small(
            run={"length": "3 epochs", "seed": 7},
            data={"train": list(data) if as_list else data, "valid": points(21, seed=1)},
            model={"use": net},
            optimizer={"use": "adam", "lr": 0.01, "fused": False},
            schedule={"use": "one_cycle"},
        )
    )

    torch.manual_seed(7)
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=21)
    expected = []
    for _ in range(3):
        for inputs, targets in zip(*(tensor.split(8) for tensor in data.tensors), strict=True):
            output = model(inputs)
            loss = functional.cross_entropy(output, targets)
            accuracy = (output.argmax(1) == targets).float().mean()
            expected.append((loss.item(), accuracy.item(), optimizer.param_groups[0]["lr"]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    np.testing.assert_array_equal(run.train[["loss", "accuracy", "lr"]], np.float32(expected))
    torch.testing.assert_close(weights(run)["main"], model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_one_seed_gives_one_result_and_another_seed_another():
    first, second, other = (
        pipetrain.train(hard_pipeline(), overrides={"run.seed": seed}) for seed in (3, 3, 4)
    )
    assert_same_run(first, second)
    assert not (first.train["loss"] == other.train["loss"]).any()


def test_a_summary_is_the_mean_over_samples_despite_a_short_last_batch():
    model, data = nn.Linear(4, 3), points(17, seed=1)
    data.tensors[0][-1] *= 50
    run = pipetrain.train(small(data={"train": points(8), "test": data}, model=model))
    exact = functional.cross_entropy(model(data.tensors[0]), data.tensors[1]).item()
    assert run.summary["test"]["loss"].item() == pytest.approx(exact, rel=1e-6)
    assert run.test["loss"].mean() != pytest.approx(exact, rel=0.01)
    assert list(run.test["size"]) == [8, 8, 1]


def test_accuracy_is_over_samples_and_not_over_classes():
    model = nn.Linear(1, 2)
    model.bias.data = torch.tensor([100.0, -100.0])
    data = TensorDataset(torch.zeros(100, 1), (torch.arange(100) >= 90).long())
    run = pipetrain.train(small(data={"train": data, "test": data}, model=model))
    assert run.summary["test"]["accuracy"].item() == np.float32(0.9)


def test_every_row_is_reported_once_in_order_and_read_only():
    seen = []

    def report(split, rows):
        assert not rows.flags.writeable
        seen.extend((split, step, batch) for step, batch in rows[["step", "batch"]].tolist())

    reporters = {"mine": {"use": report, "every": "3 steps"}}
    run = pipetrain.train(small(run={"length": "11 steps"}, reporters=reporters))
    for split in ("train", "valid"):
        recorded = getattr(run, split)[["step", "batch"]].to_numpy().tolist()
        assert [[step, batch] for name, step, batch in seen if name == split] == recorded
    assert [step for _, step, _ in seen] == sorted(step for _, step, _ in seen)


@pytest.mark.parametrize(
    ("length", "steps"),
    [("2 epochs", 14), ("0.5 epochs", 4), ("9 steps", 9), ("50 samples", 7), ("51 samples", 8)],
)
def test_a_run_ends_at_the_first_step_that_completes_its_length(length, steps):
    run = pipetrain.train(small(run={"length": length}))
    assert list(run.train["step"]) == list(range(1, steps + 1))
    assert run.summary["valid"]["step"].iloc[-1] == steps


def test_a_length_in_time_ends_the_run_by_the_clock():
    slow = each_batch(lambda *_: time.sleep(0.02))
    run = pipetrain.train(
        small(run={"length": "0.2 seconds", "validate_every": "never"}, reporters={"slow": slow})
    )
    assert run.train["time"].iloc[-2] < 0.2 <= run.train["time"].iloc[-1]


@pytest.mark.slow
def test_validation_comes_at_its_interval_and_at_the_end_and_test_only_at_the_end():
    run = pipetrain.train(hard_pipeline())
    assert list(run.summary["valid"]["step"]) == [5, 10, 15, 16]
    assert list(run.summary["train"][["step", "epoch", "size"]].itertuples(index=False)) == [
        (6, 1, 44), (12, 2, 44), (16, 3, 32),
    ]  # fmt: skip
    assert set(run.test["step"]) == {16}
    assert list(run.train["batch"]) == [1, 2, 3, 4, 5, 6] * 2 + [1, 2, 3, 4]
    assert list(run.train["samples"]) == list(run.train["size"].cumsum())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(1, 60),
    st.integers(1, 9),
    st.integers(1, 30),
    st.sampled_from(["steps", "samples", "epochs"]),
)
def test_steps_in_a_span_agree_with_counting_them(samples, batch_size, count, unit):
    span = Span(f"{count / 10 if unit == 'epochs' else count} {unit}")
    sizes = [min(batch_size, samples - start) for start in range(0, samples, batch_size)]
    progress = Progress()
    timetable = Timetable(progress, {"end": span})
    while not (timetable.any_due() and timetable.take_due()):
        progress.advance(sizes[progress.batch], progress.batch == len(sizes) - 1, len(sizes))
    assert progress.step == steps_in(span, samples, batch_size)


@pytest.mark.slow
def test_the_folder_holds_what_the_contract_promises(tmp_path):
    run = pipetrain.train(hard_pipeline(), out="run")
    with h5py.File("run/stats.h5") as file:
        train = pd.DataFrame(file["train"][:])
        assert (file.attrs["format_version"], file.attrs["status"]) == (1, "finished")
        assert file.attrs["torch_version"] == torch.__version__
    counters, times = ["step", "epoch", "batch", "size", "samples"], ["t_data", "t_batch", "time"]
    assert train.dtypes.to_dict() == {
        **dict.fromkeys(counters, "int64"),
        **dict.fromkeys(times, "float64"),
        **dict.fromkeys(["loss", "accuracy", "lr"], "float32"),
    }
    assert (train["t_data"] < train["t_batch"]).all()
    assert run.attributes["parameters"] == {"main": 16 * 8 + 8 + 16 + 8 * 3 + 3}
    lines = [json.loads(line) for line in (run.folder / "log.jsonl").read_text().splitlines()]
    assert (lines[-1]["event"], lines[-1]["status"]) == ("end", "finished")

    (tmp_path / "hard.py").unlink()
    moved = run.folder.rename(tmp_path / "moved")
    assert_same_run(pipetrain.train(moved / "pipeline.toml"), pipetrain.open_run(moved))


def test_the_records_exist_and_are_empty_before_step_one():
    seen = []

    class Early:
        def __init__(self, run: pipetrain.RunView):
            self.run = run

        def start(self, step):
            with h5py.File(self.run.folder / "stats.h5") as file:
                seen.append((step, len(file["train"]), file.attrs["status"]))

        def report(self, split, rows):
            pass

    pipetrain.train(small(reporters={"early": {"use": Early}}))
    assert seen == [(0, 0, "running")]


@pytest.mark.slow
def test_a_run_is_never_overwritten(capsys, tmp_path):
    pipeline = hard_pipeline()
    assert command(capsys, "run", pipeline, "--out", "run")[0] == 0
    before = (tmp_path / "run/stats.h5").read_bytes()
    status, _, errors = command(capsys, "run", pipeline, "--out", "run")
    assert (status, "already holds a run" in errors) == (2, True)
    assert (tmp_path / "run/stats.h5").read_bytes() == before


def test_json_output_is_all_that_reaches_stdout(capsys):
    status, output, _ = command(capsys, "run", overlay('[run]\nlength = "2 steps"'), "--json")
    result = json.loads(output)
    assert (status, result["status"], result["steps"]) == (0, "finished", 2)
    assert result["test"]["size"] == 500


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[run]\ndevice = "cuda:99"', 'p.toml:3: run.device: this machine has no "cuda:99"'),
        ('[data]\nuse = "vision.dataset"\nname = "MNIST"\nroot = "absent"', "p.toml:5: data.root:"),
        ("[loader]\ntarget = 2", "p.toml:3: loader.target: the data's items have no 2"),
        ('[data]\nvalid = 0\n[savers.checkpoint]\nmonitor = "loss"', "no validation data to watch"),
        ('[optimizer]\nparams = "nothing.*"', 'p.toml:3: optimizer.params: "nothing.*" matches no'),
        ('[schedule]\nuse = "one_cycle"\nevery = "1 epoch"', "p.toml:4: schedule.every:"),
        ('[model]\nuse = "builtins:dict"', '"builtins:dict" gave a dict, not a torch.nn.Module'),
    ],
)
def test_a_mistake_found_while_building_names_its_place_and_leaves_no_folder(
    capsys, tmp_path, text, expected
):
    status, _, errors = command(capsys, "run", overlay(text), "--out", "run")
    assert status == 2
    assert expected in errors
    assert not (tmp_path / "run").exists()


class Publishing(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        pipetrain.publish("index", index)
        return torch.ones(4), index % 3


def test_what_a_dataset_publishes_is_averaged_over_the_samples():
    run = pipetrain.train(small(data={"train": Publishing()}, loader={"workers": 0}))
    assert list(run.train["index"]) == [3.5, 11.5, 17.5]
    assert run.summary["train"]["index"].item() == pytest.approx(9.5)


def test_a_step_of_the_quickstart_crosses_at_most_ten_files_of_the_host():
    package, crossed = Path(pipetrain.__file__).parent, set()

    def note_file(frame, *_):
        crossed.add(frame.f_code.co_filename)

    class Tracing:
        steps = 0

        def after_step(self):
            self.steps += 1
            sys.setprofile(note_file if self.steps == 2 else None)

    changes = {"run.length": "3 steps", "split.subset": 256, "schedules.tracing": Tracing()}
    # A flush between the two steps is no part of either, so the clock's second is made longer.
    with patch.object(FlushClock, "_write_seconds", 1e9):
        pipetrain.train(package.parent / "pipelines/quickstart.toml", overrides=changes)
    files = {Path(file) for file in crossed if file.startswith(str(package))}
    host = {file for file in files if "builtin" not in file.parts}
    assert {"loop.py", "update.py", "recorder.py"} <= {file.name for file in host}
    assert len(host) <= 10, host
