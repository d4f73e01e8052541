import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from pipeline_kit import mistake, model_of, overlay, write

from pipetrain.pipeline.load import load_plan


def project(folder, **modules):
    for name, source in modules.items():
        write(f"{folder}/{name.replace('__', '/')}.py", source)
    return overlay('model.use = "./net.py:net"', f"{folder}/p.toml")


@pytest.mark.parametrize(
    "net",
    [
        "import layers\ndef net(): return layers.WIDTH",
        "from layers import WIDTH\ndef net(): return WIDTH",
        "from . import layers\ndef net(): return layers.WIDTH",
        "def net():\n    import layers as late\n    return late.WIDTH",
    ],
)
def test_two_pipelines_never_see_each_others_files(net):
    first = model_of(project("a", net=net, layers="WIDTH = 1"))
    second = model_of(project("b", net=net, layers="WIDTH = 2"))
    assert (first.factory(), second.factory()) == (1, 2)
    assert "layers" not in sys.modules


def test_an_edit_is_seen_even_with_the_same_size_and_time():
    path = project("a", net="from layers import W\ndef net(): return W", layers="W = 1")
    assert model_of(path).factory() == 1
    before = Path("a/layers.py").stat()
    os.utime(write("a/layers.py", "W = 2"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model_of(path).factory() == 2
    assert not list(Path().rglob("__pycache__"))


def test_neighbours_hide_neither_the_standard_library_nor_packages():
    net = "import random, tomli\ndef net(): return random.Random, tomli.loads"
    plan = load_plan(project("a", net=net, random="1 / 0", tomli__notes=""))
    assert all(map(callable, plan.sections["models"]["main"].factory()))
    assert list(plan.code.files) == ["code/net.py"]


def test_the_files_of_one_pipeline_share_their_siblings():
    shared = "import seen\ndef net(): return seen"
    plan = load_plan(project("a", net=shared, cost=shared, seen=""), {"loss.use": "a/cost.py:net"})
    assert plan.sections["models"]["main"].factory() is plan.sections["losses"]["main"].factory()


def test_the_plan_lists_what_the_code_imports_and_nothing_else():
    path = project(
        "a",
        net="import blocks.conv\ndef net(): return blocks.conv.N",
        blocks__conv="from .init import N\nimport util",
        blocks__init="N = 4",
        util="",
        unused="",
    )
    plan = load_plan(path)
    assert plan.sections["models"]["main"].factory() == 4
    names = ["blocks/conv.py", "blocks/init.py", "net.py", "util.py"]
    assert plan.code.files == {f"code/{name}": Path("a", name).resolve() for name in names}


def test_local_objects_unpickle_in_another_process():
    source = """
        from __future__ import annotations
        import dataclasses
        @dataclasses.dataclass
        class net:
            width: int = 3
    """
    pickled = pickle.dumps(model_of(project("a b.c", net=source)).factory(width=5))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    done = subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True)
    assert done.stdout.strip() == b"net(width=5)"


def test_a_failed_import_keeps_the_users_part_of_the_traceback():
    found = mistake(project("a", net="import layers", layers="x = 1\ny = x / 0"))
    assert found.startswith("a/p.toml:2: model.use: importing ./net.py failed:")
    assert 'layers.py", line 2' in found
    assert found.endswith("ZeroDivisionError: division by zero")
    assert found.count("File ") == 2


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ({"net": "def net(:"}, "SyntaxError"),
        ({"net": "raise SystemExit(3)"}, "SystemExit: 3"),
        ({"net": "class Net: ..."}, 'has no "net"; did you mean "Net"?'),
        ({"net": "net = 1"}, "not a class or a function"),
        ({"nett": ""}, 'did you mean "nett.py"?'),
    ],
)
def test_code_that_offers_no_factory_is_a_mistake(modules, expected):
    assert expected in mistake(project("a", **modules))


SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=3, required=%s)
arguments = parser.parse_args()
def net():
    return arguments.width
"""


@pytest.mark.parametrize(
    ("line", "width"),
    [
        (["bin/pipetrain", "check", "p.toml"], 3),
        (["clone/pipetrain/__main__.py", "run", "--width", "9"], 3),
        (["lib/site-packages/ipykernel_launcher.py", "-f", "kernel.json"], 3),
        (["train.py", "--width", "5"], 5),
    ],
)
def test_local_code_sees_the_command_line_only_in_the_users_own_script(line, width, monkeypatch):
    monkeypatch.setattr("sys.argv", list(line))
    write("main.py", SCRIPT % False)
    assert model_of(overlay('model.use = "./main.py:net"')).factory() == width
    assert sys.argv == line


def test_a_script_that_needs_arguments_gets_advice():
    write("main.py", SCRIPT % True)
    assert 'under `if __name__ == "__main__":`' in mistake(overlay('model.use = "./main.py:net"'))


@pytest.mark.slow
def test_a_module_that_is_already_built_is_refused_with_advice():
    write("own.py", "import torch\ncriterion = torch.nn.MSELoss()")
    found = mistake(overlay('loss.use = "./own.py:criterion"'))
    assert "is a MSELoss that is already built; name its class" in found
