"""A file and a plugin take the same components, at every stage and in every form."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from pipeline_kit import command, install, mistake, overlay, write  # noqa: F401

import pipetrain
from pipetrain.hookspecs import STAGES
from pipetrain.testing import check_hooks

# Each component has the option `scale`, and notes it in the file `used` when it does its work.
SOURCE = """
from pathlib import Path
import torch
from torch import nn
import pipetrain

def note(stage, scale):
    with Path("used").open("a") as file:
        print(stage, scale, file=file)

def losses_function(output, target, scale: int = 1):
    note("losses", scale)
    return scale * (output - target).square().mean()
def metrics_function(output, target, /, scale: int = 1):
    note("metrics", scale)
    return scale * (output - target).abs().mean()
def transforms_function(input, scale: int = 1):
    note("transforms", scale)
    return input * scale
def steps_function(batch, update, run: pipetrain.RunView, scale: int = 1):
    note("steps", scale)
    def objective(batch):
        output = run.models["main"](batch.input)
        return pipetrain.Outcome({"main": run.losses["main"](output, batch.target)}, output)
    return update(objective)
def reporters_function(split, rows, scale: int = 1):
    note("reporters", scale)
def savers_function(snapshot, rows, summaries, scale: int = 1):
    note("savers", scale)

class losses_class(nn.Module):
    def __init__(self, scale: int):
        super().__init__()
        self.scale = scale
    def forward(self, output, target):
        return losses_function(output, target, self.scale)
class Scaled:
    def __init__(self, run: pipetrain.RunView, scale: int):
        self.run, self.scale = run, scale
class metrics_class(Scaled):
    def __call__(self, output, target):
        return metrics_function(output, target, self.scale)
class transforms_class:
    def __init__(self, scale: int):
        self.scale = scale
    def __call__(self, input):
        return transforms_function(input, self.scale)
class steps_class(Scaled):
    def __call__(self, batch, update):
        return steps_function(batch, update, self.run, self.scale)
class reporters_class(Scaled):
    def report(self, split, rows):
        note("reporters", self.scale)
class savers_class(Scaled):
    def save(self, snapshot, rows, summaries):
        note("savers", self.scale)
class schedules_class(Scaled):
    def rate(self, lr):
        note("schedules", self.scale)
        return lr / self.scale
class data_class(dict):
    def __init__(self, scale: int):
        note("data", scale)
        inputs = torch.linspace(-1, 1, 24).reshape(8, 3)
        self["train"] = torch.utils.data.TensorDataset(inputs, scale * inputs[:, :1])
class tasks_class(pipetrain.Task):
    def __init__(self, scale: int):
        note("tasks", scale)
class models_class(nn.Linear):
    def __init__(self, data: pipetrain.DataInfo, scale: int):
        note("models", scale)
        super().__init__(data.input_shape[0], 1)
class optimizers_class(torch.optim.SGD):
    def __init__(self, params, scale: int):
        note("optimizers", scale)
        super().__init__(params, lr=0.01 * scale)

def data_factory(scale: int): return data_class(scale)
def tasks_factory(scale: int): return tasks_class(scale)
def transforms_factory(scale: int): return transforms_class(scale)
def losses_factory(scale: int): return losses_class(scale)
def models_factory(data: pipetrain.DataInfo, scale: int): return models_class(data, scale)
def optimizers_factory(params, scale: int): return optimizers_class(params, scale)
def schedules_factory(run: pipetrain.RunView, scale: int): return schedules_class(run, scale)
def steps_factory(run: pipetrain.RunView, scale: int): return steps_class(run, scale)
def metrics_factory(run: pipetrain.RunView, scale: int): return metrics_class(run, scale)
def reporters_factory(run: pipetrain.RunView, scale: int): return reporters_class(run, scale)
def savers_factory(run: pipetrain.RunView, scale: int): return savers_class(run, scale)

def offered(stage):
    found = {name: value for name, value in globals().items() if name.startswith(f"{stage}_")}
    for factory in found.values():
        factory.__doc__ = "Does its stage's work."
    return found
"""
HOOK = "@pipetrain.hookimpl\ndef pipetrain_{0}(): return offered('{0}')\n"
PLUGIN = SOURCE + "".join(map(HOOK.format, STAGES))


def pipeline(prefix, form):
    def table(stage):
        name = f"{stage}_{form}" if f" {stage}_{form}(" in SOURCE else f"{stage}_factory"
        return {"use": prefix + name, "scale": 2}

    sections = ("models", "losses", "optimizers", "schedules", "metrics", "reporters", "savers")
    return {
        "data": table("data"),
        "task": table("tasks"),
        "step": table("steps"),
        "loader": {"batch_size": 4, "augment": [table("transforms")]},
        **{stage: {"main": table(stage)} for stage in sections},
    }


@pytest.mark.parametrize("form", ["function", "class", "factory"])
def test_a_plugin_trains_as_the_same_code_in_a_file_does(install, form):  # noqa: F811
    install("demo-plugin", "demo", PLUGIN)
    write("own.py", SOURCE)
    rows = []
    for prefix in ("./own.py:", "demo."):
        run = pipetrain.train(pipeline(prefix, form), quiet=True)
        assert set(Path("used").read_text().splitlines()) == {f"{stage} 2" for stage in STAGES}
        Path("used").unlink()
        rows.append(run.train[["loss", "main", "lr"]].to_numpy().tolist())
    assert rows[0] == rows[1]


def test_the_hosts_arguments_are_not_listed_as_options(install, capsys):  # noqa: F811
    install("demo-plugin", "demo", PLUGIN)
    check_hooks("demo")
    listed = json.loads(command(capsys, "plugins", "demo", "--json")[1])["components"]
    names = {option["name"] for entry in listed for option in entry["options"]}
    assert names == {"scale", "every", "optimizer", "params", "groups"}


@pytest.mark.parametrize("signature", ["(size: tuple[int, int])", "(size) -> pipetrain.Transform"])
def test_a_factory_with_one_option_is_not_listed_as_a_transform(install, capsys, signature):  # noqa: F811
    source = f"import pipetrain\ndef crop{signature}: pass\n"
    install(
        "demo-plugin",
        "demo",
        source + HOOK.format("transforms") + "offered = lambda _: {'crop': crop}",
    )
    (listed,) = json.loads(command(capsys, "plugins", "demo", "--json")[1])["components"]
    assert [option["name"] for option in listed["options"]] == ["size"]


def test_a_function_that_returns_a_component_is_asked_for_its_options():
    write("own.py", "import pipetrain\ndef crop(size) -> pipetrain.Transform: pass")
    path = overlay('loader.augment = [{ use = "./own.py:crop" }]')
    assert 'needs the option "size"' in mistake(path)


STARTER = """
import pipetrain
def starter(path, target):
    return {{"data": {{"use": "demo.series", "files": (path,), {}}}}}
@pipetrain.hookimpl
def pipetrain_starters():
    return {{"series": starter}}
"""


@pytest.mark.parametrize(
    ("entry", "target", "written"),
    [
        ('"column": target', "y", {"column": "y"}),
        ('"column": target', None, {}),
        ('"column": target or "y"', "y", {"column": "y"}),
        ('"columns": target.split(",")', "y,z", {"columns": ["y", "z"]}),
        ('"at": int(target or 0)', "2", {"at": 2}),
        ('"window": pipetrain.Span("5 steps")', None, {"window": "5 steps"}),
    ],
)
def test_a_starter_puts_the_target_where_it_likes(install, capsys, entry, target, written):  # noqa: F811
    install("demo-plugin", "demo", STARTER.format(entry))
    words = ["init", "new", "--data", write("a.series", ""), "--kind=demo.series"]
    assert command(capsys, *words, *([f"--target={target}"] if target else []))[0] == 0
    data = tomllib.loads(Path("new/pipeline.toml").read_text())["data"]
    assert data == {"use": "demo.series", "files": ["../a.series"], **written}


def test_a_target_that_the_starter_ignores_is_refused(install, capsys):  # noqa: F811
    install("demo-plugin", "demo", STARTER.format(""))
    status, _, errors = command(capsys, "init", "--data", write("a.series", ""), "--target=y")
    assert (status, "demo.series takes no --target" in errors) == (2, True)


def test_a_starter_that_fails_stops_no_other(install, capsys):  # noqa: F811
    install("demo-plugin", "demo", STARTER.format('"a": 1 / 0'))
    status, _, errors = command(capsys, "init", "--data", write("a.series", ""))
    assert (status, '"demo.series" failed: ZeroDivisionError' in errors) == (2, True)
    table = write("t.csv", "x,y\n" + "".join(f"{row / 7},{row % 2}\n" for row in range(40)))
    assert command(capsys, "init", "--data", table, "--target=y")[0] == 0


def test_a_function_with_options_keeps_its_members():
    def score(output, target, scale: float = 1.0):
        return scale

    def watch(split, rows, into: str = ""):
        sizes.append(len(rows))

    def data():
        samples = [(torch.full((2,), float(number)), number % 2) for number in range(12)]
        return pipetrain.Data(samples, after_split=lambda indices: None)

    score.higher_is_better, watch.every, sizes = True, pipetrain.Span("1 step"), []
    tables = {"data": data, "model": "mlp", "loss": "cross_entropy", "optimizer": "sgd"}
    tables |= {"metrics.score": score, "reporters.watch": watch}
    settings = {"loader.batch_size": 4}
    run = pipetrain.train({key: {"use": use} for key, use in tables.items()} | settings, quiet=True)
    assert (run.attributes["directions"]["score"], sizes) == (True, [1, 1, 1])
