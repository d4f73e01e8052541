"""The schema, as tombi reads it: it must agree with `check` on good and bad files."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pipeline_kit import BASE, command, in_empty_folder, install, mistakes, write  # noqa: F401

from pipetrain.pipeline.load import load_plan

# ruff: noqa: F811

ROOT = Path(__file__).parents[2]
HEAD = '#:schema ./pipeline.schema.json\n\nextends = "base.toml"\n'
PLUGIN = '''
import dataclasses, enum, math
from typing import Literal
import pipetrain, torch
from torch import nn

print("chatter on import")

class Colour(enum.Enum):
    RED = "red"

@dataclasses.dataclass
class Shape:
    sides: int
    colour: Colour | None = None
    reach: float = math.inf

def net(
    data: pipetrain.DataInfo,
    *,
    body: nn.Module | None = None,
    shape: Shape | None = None,
    pair: tuple[int, str] = (1, "a"),
    most: float = math.inf,
    mode: Literal["a", "b"] = "a",
    anything=None,
    beyond_json: Literal[torch.float32] = torch.float32,
):
    """A net."""

def loose(**options):
    """Takes any option."""

@pipetrain.hookimpl
def pipetrain_models():
    return {"net": net, "loose": loose}
'''
NET = '[model]\nuse = "acme.net"\n'
GOOD = [
    '[run]\nlength = "1e6 Samples"\nvalidate_every = "never"\ndevice = "cuda:1"',
    "[optimizer]\nlr = 1",
    '[optimizer]\nuse = "adam"\nlr = 1\nparams = { ref = "models.main" }\nbetas = [0.5, 0.9]',
    '[optimizer]\nuse = "sgd"\ngroups = [{ match = "*.bias", weight_decay = 0 }]',
    '[optimizer]\nuse = "torch.optim:Adafactor"\nd = 2.0',
    '[models.main]\nuse = "core.cnn"\nhidden = 3',
    '[loader]\ntarget = false\naugment = [{ use = "vision.flip", p = 1 }]',
    "[split]\nvalid = 0.1\ntest = 10",
    '[savers.checkpoint]\nevery = "500 steps"\nkeep = "all"',
    'drop = ["reporters.progress"]\n[metrics.top]\nuse = "top_k"\nk = 2',
    NET + 'body = { use = "mlp", hidden = [3] }\npair = [2, "b"]\nanything = { a = [1] }',
    NET + 'shape = { sides = 3, colour = "red" }\nmost = inf',
    '[models.head]\nuse = "acme.net"\nbody = { ref = "models.main" }',
    '[model]\nuse = "acme.loose"\nwhatever = 1',
]
# The last line of each is the one at fault.
BAD = [
    "[modle]",
    '[run]\nlength = "soon"',
    "[run]\nlength = 5",
    '[run]\nprecision = "fp8"',
    "[loader]\nbatch_size = 0",
    "[loader]\nbatchsize = 8",
    '[loader]\naugment = [{ use = "vision.flip", p = 2 }]',
    '[loader]\naugment = [{ use = "mlp" }]',
    '[model]\nuse = "mpl"',
    '[model]\nuse = "adam"',
    '[model]\nuse = "mlp"\nhiden = [3]',
    '[model]\nuse = "mlp"\nhidden = ["3"]',
    '[optimizer]\nuse = "adam"\nlr = true',
    '[optimizer]\nuse = "sgd"\ngroups = [{ match = "*", lr = "x" }]',
    '[savers.checkpoint]\nevry = "5 steps"',
    NET + "data = 1",
    NET + 'mode = "c"',
    NET + "pair = [1, 2]",
    NET + 'shape = { sides = 3, colour = "blue" }',
    NET + 'body = { use = "mlp", width = 3 }',
]


def lint(*files):
    """The lines that tombi complains of, by file."""
    tombi = Path(sys.executable).with_name("tombi")
    arguments = [tombi, "lint", "--offline", "--no-cache", "--error-on-warnings", *files]
    plain = os.environ | {"NO_COLOR": "1"}
    done = subprocess.run(arguments, capture_output=True, text=True, env=plain)
    found = {}
    for file, line in re.findall(r"([\w-]+\.toml):(\d+):\d+", done.stderr):
        found.setdefault(file, set()).add(int(line))
    assert bool(done.returncode) == bool(found), done.stderr
    return found


@pytest.fixture
def schema(capsys, install):
    install("acme-nets", "acme", PLUGIN)
    status, out, _ = command(capsys, "schema")
    assert status == 0
    write("pipeline.schema.json", out)
    write("base.toml", BASE)


@pytest.mark.slow
@pytest.mark.usefixtures("schema")
def test_files_that_check_accepts_are_accepted():
    files = [write(f"good{index}.toml", HEAD + text) for index, text in enumerate(GOOD)]
    for file in files:
        load_plan(file)
    assert lint(*files) == {}


@pytest.mark.slow
@pytest.mark.usefixtures("schema")
def test_files_that_check_refuses_are_marked_on_the_line_at_fault():
    files = [write(f"bad{index}.toml", HEAD + text) for index, text in enumerate(BAD)]
    found = lint(*files)
    for file in files:
        assert mistakes(file)
        assert len(file.read_text().splitlines()) in found.get(file.name, ()), file.read_text()


@pytest.mark.usefixtures("schema")
def test_the_shipped_pipelines_are_accepted():
    shipped = (ROOT / "pipelines").glob("*.toml")
    head = HEAD.partition("extends")[0]
    files = [write(file.name, head + file.read_text()) for file in shipped]
    assert files
    assert lint(*files) == {}


@pytest.mark.parametrize("arguments", [("init", "new"), ("new-plugin", "new")])
def test_what_init_and_new_plugin_write_is_checked_with_no_more_setup(capsys, arguments):
    command(capsys, *arguments)
    pipeline = Path("new/pipeline.toml")
    assert lint(pipeline) == {}
    write(pipeline, pipeline.read_text().replace("[loss]\n", "[loss]\nno_such_option = 1\n"))
    assert lint(pipeline)


def test_a_broken_plugin_is_left_out_and_named(capsys, install):
    install("bad-nets", "bad", "import not_installed")
    status, out, err = command(capsys, "schema")
    assert (status, "models.mlp" in json.loads(out)["definitions"]) == (0, True)
    assert "bad-nets 1.2" in err
