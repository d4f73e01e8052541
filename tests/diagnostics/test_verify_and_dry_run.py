"""`verify` and `run --dry-run`."""

import json
from pathlib import Path

import pytest
from pipeline_kit import command, overlay, write
from training_kit import hard_pipeline

from pipetrain.diagnostics.dry_run import try_stages
from pipetrain.pipeline.load import load_plan

LEAKY = """
import numpy as np, torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, inputs=256, outputs=10, seed=None, fault=""):
        super().__init__(nn.Flatten(), nn.Linear(inputs, outputs))
        self.fault, self.calls, self.rng = fault, 0, np.random.default_rng(seed)
    def forward(self, x):
        self.calls += self.fault == "calls"
        assert self.training or self.fault != "eval"
        scale = self.rng.random() if self.fault == "rng" else 1 + self.calls
        return super().forward(x * scale)

def broken_reporter(split, rows):
    raise KeyError("mine")

def broken_saver(snapshot, rows, summaries):
    raise KeyError("mine")

class BrokenSchedule:
    def before_step(self):
        raise KeyError("mine")

class Forgetful:
    def before_step(self): pass
    def state_dict(self): return {"a": 1}
    def load_state_dict(self, state): state["b"]
"""


def pipeline(options="", more=""):
    write("net.py", LEAKY)
    return overlay(f'[model]\nuse = "./net.py:Net"\n{options}\n{more}')


def test_verify_passes_a_pipeline_that_resumes_exactly(capsys):
    status, output, _ = command(capsys, "verify", hard_pipeline())
    assert (status, output.startswith("Identical")) == (0, True)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["calls", "rng"])
def test_verify_names_the_step_and_the_state_that_was_not_saved(capsys, fault):
    status, output, _ = command(
        capsys, "verify", pipeline(f'seed = 0\nfault = "{fault}"'), "--json"
    )
    verdict = json.loads(output)
    assert (status, verdict["stopped_after"], verdict["first_step"]) == (1, 6, 7)
    assert verdict["suspects"] == [f'models.main ("./code/net.py:Net"): {fault}']


@pytest.mark.slow
def test_verify_tells_nondeterminism_from_unsaved_state(capsys):
    status, output, _ = command(capsys, "verify", pipeline('fault = "rng"'))
    assert status == 1
    assert "part at step 1" in output
    assert "does not repeat itself" in output


def dry_run(capsys, path):
    status, output, errors = command(capsys, "run", path, "--dry-run", "--json")
    return status, json.loads(output), errors


def test_a_dry_run_passes_every_stage_and_keeps_nothing(capsys):
    status, result, _ = dry_run(capsys, hard_pipeline())
    assert status == 0
    assert result["stages"] == dict.fromkeys(result["stages"], "pass") | {"report": "unused"}
    assert result["batch"]["input"].startswith("float32 [8, 1, 4, 4], from -")
    assert result["parameters"] == {"main": {"total": 179, "trainable": 179}}
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("options", "more", "stage"),
    [
        ('fault = "eval"', "", "validate"),
        ("", '[reporters.mine]\nuse = "./net.py:broken_reporter"', "report"),
        ("", '[savers.mine]\nuse = "./net.py:broken_saver"', "save"),
        ("", '[schedule]\nuse = "./net.py:BrokenSchedule"', "schedule"),
        ("", '[schedule]\nuse = "./net.py:Forgetful"', "reload"),
    ],
)
def test_a_dry_run_fails_the_stage_that_is_broken(capsys, options, more, stage):
    with pytest.raises((KeyError, AssertionError)):
        command(capsys, "run", pipeline(options, more), "--dry-run", "--json")
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert [name for name, verdict in stages.items() if verdict == "fail"] == [stage]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("outputs = 12", 'Net") gives 12 outputs, but data ("random_images") has 10 classes'),
        ("outputs = 4", 'gives 4 outputs, but data ("random_images") has 10 classes'),
        ("inputs = 99", 'Net") was given float32 [128, 1, 16, 16] by data ("random_images")'),
    ],
)
def test_a_mismatch_names_both_components(options, expected):
    assert expected in try_stages(load_plan(pipeline(options))).as_dict()["error"]
