"""The record of each sample, against plain torch and against an unbroken run."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from pipeline_kit import command
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset, default_collate
from training_kit import each_batch, hard_pipeline, points, small, stop_at, train_until_stopped

import pipetrain
from pipetrain.records.reader import read_record


def missing(run):
    return run.attributes["sample_records"]["missing"]


def test_held_out_rows_are_those_of_the_last_and_of_the_best_weights():
    data = points(90)
    names = [f"ф{number}.png" for number in range(90)]
    pipeline = small(
        run={"length": "6 epochs"},
        data={"use": lambda: pipetrain.Data(data, sample_names=names)},
        split={"valid": 20, "test": 13},
        loss={"use": "cross_entropy", "label_smoothing": 0.1},
        savers={"checkpoint": {"monitor": "max loss"}},
    )
    run = pipetrain.resume(pipetrain.train(pipeline, until="2 epochs").folder)
    with h5py.File(run.folder / "stats.h5") as file:
        for key, checkpoint in (("valid", "last"), ("test", "best"), ("best/valid", "best")):
            rows = file[f"samples/{key}"][:]
            inputs, targets = data[rows["index"].copy()]
            logits = pipetrain.load_model(run.folder, checkpoint=checkpoint)(inputs).detach()
            losses = functional.cross_entropy(
                logits, targets, reduction="none", label_smoothing=0.1
            )
            np.testing.assert_allclose(rows["loss"], losses, rtol=1e-5)
            np.testing.assert_allclose(rows["probabilities"], logits.softmax(1), rtol=1e-5)
            assert rows["prediction"].tolist() == logits.argmax(1).tolist()
            assert rows["target"].tolist() == targets.tolist()
            assert [name.decode() for name in rows["name"]] == [
                names[index] for index in rows["index"]
            ]
        assert file["samples/best/valid"].attrs["step"] < file["samples/valid"].attrs["step"]
        every = np.concatenate(
            [file[f"samples/{split}"]["index"] for split in ("train", "valid", "test")]
        )
    assert sorted(every) == list(range(90))


@pytest.mark.parametrize(
    "loader", [{}, {"balance": True}, {"drop_last": True}, {"micro_batch_size": 3}]
)
def test_training_rows_are_the_means_of_what_the_steps_saw(loader):
    data, seen = points(50), []

    def note(run, split, rows):
        if split == "train":
            places = torch.cdist(run.batch.input, data.tensors[0]).argmin(1)
            losses = functional.cross_entropy(run.output, run.batch.target, reduction="none")
            seen.extend(zip(places.tolist(), losses.tolist(), run.output.softmax(1), strict=True))

    tables = small(run={"length": "17 steps"}, loader={"shuffle": True, **loader})
    tables["data"]["train"] = Subset(data, range(49, 4, -1))
    rows = pipetrain.train(tables | {"reporters": {"r": each_batch(note)}}).samples["train"]
    visits = pd.DataFrame(seen, columns=["index", "loss", "p"]).groupby("index")
    rows = rows.set_index("index").sort_index()
    assert rows["visits"].to_dict() == visits.size().to_dict()
    np.testing.assert_allclose(rows["loss"], visits["loss"].mean(), rtol=1e-5)
    assert list(rows["prediction"]) == [
        int(sum(probabilities).argmax()) for _, probabilities in visits["p"]
    ]
    # Without the reporter many batches and epochs are described at once.
    pd.testing.assert_frame_equal(
        pipetrain.train(tables).samples["train"].set_index("index").sort_index(),
        rows,
        check_exact=True,
    )


DRAWS = {"generator": torch.Generator().manual_seed(0)}
MASKS = torch.randint(3, (21, 4, 4), **DRAWS).masked_fill(torch.rand(21, 4, 4, **DRAWS) < 0.2, 255)
LABELS = (torch.rand(21, 5, **DRAWS) > 0.6).float()
LOSSES = {
    "weighted": (torch.arange(21) % 3, {"use": "cross_entropy", "weight": [1.0, 2.0, 5.0]}, None),
    "soft": (torch.rand(21, 3, **DRAWS).softmax(1), {"use": "cross_entropy"}, None),
    "masks": (MASKS, {"use": "cross_entropy"}, {"use": "segmentation", "ignore_index": 255}),
    "binary": (torch.arange(21) % 2, {"use": "bce", "pos_weight": 3.0}, None),
    "labels": (LABELS, {"use": "bce"}, None),
    "unknown labels": (
        LABELS.masked_fill(torch.eye(21, 5) > 0, -1),
        {"use": "bce"},
        {"use": "multilabel", "ignore_index": -1},
    ),
    "numbers": (torch.randn(21, 2, **DRAWS), {"use": "huber", "delta": 0.5}, None),
}


@pytest.mark.parametrize("case", LOSSES)
def test_a_samples_loss_is_what_a_batch_of_it_alone_has_whenever_flushes_come(case):
    targets, loss, task = LOSSES[case]
    data = TensorDataset(torch.randn(21, 1, 4, 4, generator=torch.manual_seed(1)), targets)
    model = {"use": lambda: nn.Conv2d(1, 3, 1)} if case == "masks" else {"use": "mlp"}
    tables = small(data={"train": data, "valid": data}, model=model, loss=loss, task=task)
    run = pipetrain.train(tables)
    every_step = pipetrain.train(tables | {"reporters": {"r": each_batch(lambda *_: None)}})
    for split in ("train", "valid"):
        pd.testing.assert_frame_equal(
            run.samples[split], every_step.samples[split], check_exact=True
        )
    still = {"run.weights": run.folder, "optimizer.lr": 0, "loader.batch_size": 1}
    alone = pipetrain.train(tables, overrides=still).valid["loss"]
    np.testing.assert_allclose(run.samples["valid"]["loss"], alone, rtol=1e-4)


def test_stops_in_training_and_in_validation_and_a_fork_change_no_bit():
    whole = pipetrain.train(hard_pipeline(), out="whole")
    train_until_stopped("hard.toml", "run", stop_at(4))
    train_until_stopped("hard.toml", "run", stop_at(15, "valid", batch=2))
    resumed = pipetrain.train("hard.toml", out="run", resume=True)
    for run in (resumed, pipetrain.fork("whole", step=7, out="fork")):
        expected, found = (read_record(trained.folder).samples for trained in (whole, run))
        assert found.keys() == {"train", "valid", "test", "best/valid", "pictures"}
        for key in found.keys() - {"pictures"}:
            assert found[key][0] == expected[key][0]
            assert found[key][1].tobytes() == expected[key][1].tobytes()


def test_a_custom_loss_is_not_called_again_and_the_tasks_loss_is_recorded(capsys):
    calls = []

    def loss(output, target):
        calls.append(len(target))
        return 2 * functional.cross_entropy(output, target)

    run = pipetrain.train(small(loss=loss))
    assert len(calls) == len(run.train) + len(run.valid)
    expected = run.summary["valid"]["loss"].item() / 2
    assert run.samples["valid"]["loss"].mean() == pytest.approx(expected)
    assert "the loss here is the task's usual one" in " ".join(
        command(capsys, "errors", run.folder)[1].split()
    )


class Grades(pipetrain.Task):
    def adapt(self, data):
        return pipetrain.DataInfo(input_shape=data.input_shape, output_shape=(1,))

    def predictions(self, output, size):
        return [{"prediction": round(value)} for value in output.flatten().tolist()]


def test_a_plugins_task_gets_sample_records_without_further_methods():
    tables = small(task={"use": Grades}, loss=lambda out, to: (out.flatten() - to).abs().mean())
    run = pipetrain.train(tables, overrides={"run.sample_records": True})
    inputs, targets = tables["data"]["valid"].tensors
    output = pipetrain.load_model(run.folder, overrides={"task.use": Grades})(inputs).detach()
    rows = run.samples["valid"]
    assert list(rows["prediction"]) == output.flatten().round().tolist()
    assert list(rows["target"]) == targets.tolist()
    np.testing.assert_allclose(rows["loss"], (output.flatten() - targets).abs(), rtol=1e-5)
    assert run.samples["train"]["loss"].mean() == pytest.approx(run.summary["train"]["loss"].item())


class Faulty(Grades):
    def sample_records(self, output, target, size, training):
        return {"loss": torch.zeros(size + 1)} if training else 1 / 0


def sorting(items):
    return default_collate(sorted(items, key=lambda item: float(item[0][0])))


@pytest.mark.parametrize(
    ("tables", "train", "valid"),
    [
        ({"run": {"sample_records": False}}, "is false", "is false"),
        ({"loader": {"collate": sorting}}, "in order", "in order"),
        ({"loader": {"collate": lambda items: default_collate(items)}}, None, None),
        ({"loader": {"augment": [{"use": "vision.mixup"}]}}, "blends", None),
        ({"task": {"use": Faulty}, "loss": lambda out, _: out.mean()}, "one value", "ZeroDivision"),
    ],
)
def test_sample_records_are_off_with_a_reason_where_rows_could_be_mismatched(tables, train, valid):
    run = pipetrain.train(small(**tables))
    assert run.status == "finished"
    for split, why in (("train", train), ("valid", valid)):
        assert (split in run.samples) == (why is None)
        assert why is None or why in missing(run)[split]


def test_a_large_splits_sample_records_are_kept_only_on_request(monkeypatch):
    monkeypatch.setattr("pipetrain.training.building.recorders.MOST_SAMPLES", 30)
    run = pipetrain.train(small())
    assert (list(missing(run)), "valid" in run.samples) == (["train"], True)
    assert len(pipetrain.train(small(run={"sample_records": True})).samples["train"]) == 50
