"""A run from before reading version 3 resumes under the rules of its own version."""

import json
from pathlib import Path

import pytest
from lightning_kit import LABELS, POINTS, Classifier, Splits
from pipeline_kit import command, in_empty_folder  # noqa: F401
from pipetrain_lightning import fit
from training_kit import assert_same_run

import pipetrain
from pipetrain.api.reading import reading_as


class Halving(Classifier):
    def on_train_epoch_end(self):
        self.layers[3].weight.data /= 2


@pytest.mark.slow
def test_the_epoch_ends_before_validation_and_the_host_steps_the_optimizer():
    def train(out, **options):
        overrides = {"run.length": "2 epochs", "loader.micro_batch_size": 3, "run.clip_norm": 1.0}
        return (module := Halving()), fit(module, Splits(), out=out, overrides=overrides, **options)

    with reading_as({"reading_version": 2}):
        _, whole = train("whole")
        train("run", until="7 steps")
    module, run = train("run", resume=True)
    assert_same_run(run, whole)
    assert "grad_norm" in run.train
    batch = POINTS[22:34], LABELS[22:34]
    assert run.summary["valid"]["loss"].iloc[-1] == pytest.approx(module.eval().loss(batch).item())


@pytest.mark.slow
def test_evaluate_gives_its_score_on_record(capsys):
    pipeline = Path(__file__).parents[1] / "pipelines/spirals.toml"
    with reading_as({"reading_version": 2}):
        run = pipetrain.train(pipeline, overrides={"run.length": "1 epoch"}, quiet=True)
    status, output, errors = command(capsys, "evaluate", run.folder, "--split=valid", "--json")
    assert status == 0, errors
    assert json.loads(output)["loss"] == pytest.approx(run.summary["valid"]["loss"].iloc[-1])
