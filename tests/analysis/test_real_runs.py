"""The analysis of runs that were really trained, and the examples in its docs."""

import re
import shlex
from pathlib import Path

import h5py
import pytest
import torch
from record_kit import as_json, command
from task_kit import echoing

import pipetrain

DOCS = Path(__file__).parents[2] / "docs"


def pipeline(lr=0.01, **sections):
    return {
        "run": {"length": "3 epochs", "device": "cpu"},
        "data": {"use": "random_table"},
        "loader": {"batch_size": 96},
        "model": {"use": "mlp", "hidden": [16]},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam", "lr": lr},
        **sections,
    }


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, lr in (("first", 0.01), ("second", 0.03)):
        pipetrain.train(pipeline(lr), out=folder / "runs" / name)
    return folder


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    monkeypatch.chdir(project)


def test_the_python_examples_give_the_recorded_values():
    names = {}
    for code in examples("records.md", "python") + examples("analysis.md", "python"):
        exec(code, names)
    assert list(names["epoch_loss"]) == pytest.approx(list(names["summary"].loss))
    assert "checkpoints/best.pt" in [save["path"] for save in names["saves"]]
    assert list(names["best"].index) == [0.01, 0.03]
    assert names["best"][0.01] == names["run"].summary["valid"].accuracy.max()


@pytest.mark.slow
def test_the_commands_in_the_docs_work(capsys):
    script = examples("analysis.md", "sh")[0]
    for line in script.splitlines():
        printed = command(capsys, *shlex.split(line)[1:])
        assert printed or Path(line.split()[-1]).stat().st_size


def test_the_docs_name_every_table_column_and_attribute():
    page = (DOCS / "records.md").read_text()
    with h5py.File("runs/first/stats.h5") as file:
        columns = [
            name for table in ("train", "system", "events") for name in file[table].dtype.names
        ]
        names = [*file.attrs, *columns, *(f"/{name}" for name in file if name != "summary")]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_healthy_runs_have_no_finding_about_their_loss(capsys):
    for run in as_json(capsys, "show", "runs/first", "runs/second")["runs"]:
        # A busy test machine really can stall.
        assert {finding["kind"] for finding in run["findings"]} <= {
            "stall",
            "slow_saving",
            "contention",
        }


@pytest.mark.slow
def test_the_same_pipeline_never_differs_and_another_rate_does_at_once(tmp_path, capsys):
    pipetrain.train(pipeline(), out=tmp_path / "again")
    result = as_json(capsys, "compare", "runs/first", tmp_path / "again", "runs/second")
    assert result["options"] == {"optimizer.lr": [0.01, 0.01, 0.03]}
    assert [(difference["step"], difference["values"]) for difference in result["partings"]] == [
        (None, {}),
        (1, {"lr": [0.01, 0.03]}),
    ]


def test_a_planted_sample_shows_as_a_spike_at_its_step(tmp_path, capsys):
    inputs = torch.randn(3200, 4, generator=torch.Generator().manual_seed(0))
    targets = (inputs[:, 0] > 0).long()
    inputs[2000], targets[2000] = torch.tensor([1e3, 0, 0, 0]), 0
    planted = pipeline(
        run={"length": "1 epoch", "device": "cpu"},
        data=torch.utils.data.TensorDataset(inputs, targets),
        loader={"batch_size": 32, "shuffle": False},
    )
    pipetrain.train(planted, out=tmp_path / "run")
    (run,) = as_json(capsys, "show", tmp_path / "run")["runs"]
    assert ("spike", 2000 // 32 + 1) in [
        (finding["kind"], finding["step"]) for finding in run["findings"]
    ]


def rare_targets(kind):
    """One target in twenty is a 1, and the input gives it away."""
    shape = {"multilabel": (6,), "segmentation": (6, 6), "tokens": (6,)}[kind]
    targets = (torch.rand(256, *shape, generator=torch.Generator().manual_seed(0)) < 0.05).long()
    inputs = 10.0 * targets - 5
    return inputs if kind == "multilabel" else torch.stack([-inputs, inputs], 1), targets


@pytest.mark.parametrize("by_sample", [False, True])
@pytest.mark.parametrize("kind", ["multilabel", "segmentation", "tokens"])
def test_a_model_that_only_gives_the_most_common_answer_is_at_chance(kind, by_sample, capsys):
    inputs, targets = rare_targets(kind)
    inputs, targets = (inputs[:64], targets[:64]) if by_sample else (inputs, targets)
    loss = "bce" if kind == "multilabel" else "cross_entropy"

    def findings(inputs):
        pipeline = echoing(inputs, targets, loss)
        if by_sample:
            pipeline["data"] = {"train": list(zip(inputs, targets, strict=True))}
        run = pipetrain.train(pipeline)
        task = run.attributes["task"]
        assert (task["use"], task["chance_accuracy"]) == (kind, pytest.approx(common))
        [shown] = as_json(capsys, "show", run.folder)["runs"]
        return [finding["kind"] for finding in shown["findings"]]

    common = (targets == 0).float().mean().item()
    always_zero = -inputs.abs() if kind == "multilabel" else inputs.sort(1, descending=True)[0]
    assert "chance" in findings(always_zero)
    assert "chance" not in findings(inputs)
