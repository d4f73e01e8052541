"""Small pipelines and fake plugin distributions for the tests of checking and of the host."""

import importlib
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from pipetrain.cli import main
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.mistakes import PipelineError

BASE = """\
[data]
use = "random_images"
[model]
use = "mlp"
[loss]
use = "cross_entropy"
[optimizer]
use = "adam"
"""


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def overlay(text="", name="p.toml"):
    """A pipeline in the working directory that extends a valid one. `text` starts on line 2."""
    write(Path(name).with_name("base.toml"), BASE)
    return write(name, 'extends = "base.toml"\n' + dedent(text).lstrip("\n"))


def with_model(signature, options=""):
    """A pipeline whose model has this signature. `options` start on line 4."""
    write(
        "net.py",
        f"""
        from __future__ import annotations
        import dataclasses, enum
        from collections.abc import *
        from pathlib import Path
        from typing import *
        from pipetrain import DataInfo, ModelName, Monitor, RunView, Span, Transform
        if TYPE_CHECKING:
            import torch
            from torch import nn
        class Colour(enum.Enum):
            RED = "red"
        @dataclasses.dataclass
        class Source:
            file: Path
            rows: int = 1
        def net({signature}):
            raise AssertionError("checking must not call a factory")
        """,
    )
    return overlay('[model]\nuse = "./net.py:net"\n' + dedent(options).lstrip("\n"))


def model_of(source, overrides=()):
    return load_plan(source, overrides).sections["models"]["main"]


def mistakes(source, overrides=()):
    with pytest.raises(PipelineError) as caught:
        load_plan(source, overrides)
    return list(caught.value.mistakes)


def mistake(source, overrides=()):
    [only] = mistakes(source, overrides)
    return only


def command(capsys, *arguments):
    """The exit status, standard output and standard error of one command."""
    with pytest.raises(SystemExit) as caught:
        main([str(argument) for argument in arguments])
    return caught.value.code, *capsys.readouterr()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a one-module distribution that claims a namespace, and gives the module's name."""
    site, modules = tmp_path / "site", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(distribution, namespace, source):
        module = distribution.replace("-", "_")
        info = site / f"{module}-1.2.dist-info"
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
        write(info / "entry_points.txt", f"[pipetrain]\n{namespace} = {module}\n")
        write(site / f"{module}.py", source)
        importlib.invalidate_caches()
        modules.append(module)
        return module

    yield install
    for module in modules:
        sys.modules.pop(module, None)


VALID_PLUGIN = '''
import pipetrain

def wide(data: pipetrain.DataInfo, *, depth: int, width: int = 512):
    """A wide net.

    More words.

    Args:
        width: The size of
            each layer.
    """

@pipetrain.hookimpl
def pipetrain_models():
    return {"wide": wide}
'''
