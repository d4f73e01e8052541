"""A run finds its preprocessor again, wherever the class and the original files have gone."""

import shutil
import sys

import numpy as np
import pytest
from pipeline_kit import command, install, overlay, write  # noqa: F401

import pipetrain
from pipetrain.host import Host
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.preprocessors import find_class, stable_name

SCALE = """
class Scale:
    def __call__(self, batch):
        return batch._replace(input=batch.input * 2)
"""
DATA = """
import pathlib, torch, pipetrain
def points():
    assert not pathlib.Path("data-is-gone").exists()
    inputs = torch.eye(3)
    dataset = torch.utils.data.TensorDataset(inputs, inputs.argmax(1))
    return pipetrain.Data(dataset, preprocess=Scale())
"""
HOOKS = """
@pipetrain.hookimpl
def pipetrain_data():
    return {"points": points}
@pipetrain.hookimpl
def pipetrain_preprocessors():
    return {"scale": "acme_pipetrain:Scale"}
"""


def predictions(capsys):
    np.save("new.npy", np.eye(3, dtype="float32"))
    status, printed, errors = command(capsys, "predict", "run", "new.npy")
    assert status == 0, errors
    return printed


@pytest.mark.parametrize("name", Host().plugin("core").preprocessors)
def test_each_built_in_name_leads_to_a_class_and_back(name):
    plan = load_plan(overlay())
    assert stable_name(plan, find_class(plan, name)) == name


@pytest.mark.parametrize("file", ["scale.py", "scale/__init__.py"])
def test_local_code_comes_from_the_copy_in_the_run(capsys, file):
    write(f"project/{file}", SCALE)
    write("project/parts.py", f"from scale import Scale\n{DATA}")
    pipeline = overlay('[data]\nuse = "./parts.py:points"', "project/p.toml")
    run = pipetrain.train(pipeline, out="run")
    assert run.attributes["preprocess"] == f"./code/{file}:Scale"
    capsys.readouterr()
    before = predictions(capsys)
    write("data-is-gone", "")
    write(f"project/{file}", SCALE.replace("2", "50"))
    assert predictions(capsys) == before
    shutil.rmtree("project")
    assert predictions(capsys) == before


def test_a_plugin_may_move_a_registered_class(capsys, install):  # noqa: F811
    module = install("acme-pipetrain", "acme", SCALE + DATA + HOOKS)
    run = pipetrain.train(overlay('[data]\nuse = "acme.points"'), out="run")
    assert run.attributes["preprocess"] == "acme.scale"
    capsys.readouterr()
    before = predictions(capsys)
    write("data-is-gone", "")
    write(f"site/{module}.py", (SCALE + DATA + HOOKS).replace("Scale", "Doubling"))
    del sys.modules[module]
    assert predictions(capsys) == before
