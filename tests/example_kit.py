"""Finds the examples in the documentation, and runs each as its language asks."""

import ast
import json
import re
import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pipeline_kit import command

import pipetrain

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("plugins/*/README.md")),
]
_FENCE_OR_HEADING = re.compile(r"^ *(```|~~~)(\w*)[^\n]*\n(.*?)^ *\1|^#+ ([^\n]*)", re.M | re.S)
# They install, start a server or run this very suite. Only the files that they name are checked.
_NOT_RUN = (
    *("pip install", "tox", "pytest", "python benchmarks/"),
    *("tensorboard", "pipetrain dashboard"),
)


class Example(NamedTuple):
    heading: str
    language: str
    text: str


def examples_on(page):
    """Its code blocks, except those marked `text`, which show output."""
    heading, found = None, []
    for _, language, text, title in _FENCE_OR_HEADING.findall(page.read_text(encoding="utf-8")):
        if title:
            heading = title
        elif language != "text":
            found.append(Example(heading, language, text))
    return found


def _usual_names():
    return {"json": json, "numpy": np, "torch": torch, "nn": torch.nn, "pipetrain": pipetrain}


@dataclass
class Reader:
    """Runs a page's examples in order in the working directory, with the names that they assume."""

    capsys: object
    names: dict = field(default_factory=_usual_names)
    settings: dict = field(default_factory=dict)
    """Overrides for a TOML example, or for a pipeline of the repository that a command runs."""
    run: pipetrain.Run | None = None
    """The run of the latest TOML example."""
    uncalled: set = field(default_factory=set)
    """The functions that Python examples have defined, and nothing has called yet."""

    def follow(self, example):
        runners = {"toml": self._train, "python": self._execute, "sh": self._shell}
        assert example.language in runners, (
            f"mark this block as toml, python, sh or text: {example}"
        )
        runners[example.language](example.text)

    def _train(self, text):
        """A whole pipeline is trained as it is. A fragment extends pipeline.toml."""
        if named := re.match(r"# (\w+\.toml)\n", text):  # A command after it uses the file.
            Path(named[1]).write_text(text)
            return
        tables = tomllib.loads(text)
        is_whole = "extends" in tables or {"data", "model", "loss", "optimizer"} <= tables.keys()
        Path("example.toml").write_text(text if is_whole else f'extends = "pipeline.toml"\n{text}')
        self.run = pipetrain.train("example.toml", overrides=self._short())
        assert self.run.status == "finished"
        assert "reporter_failed" not in list(self.run.events["kind"])

    def _short(self):
        return {"run.length": "2 steps"} | self.settings

    def _execute(self, text):
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                self.uncalled.add(place := f"{node.name}, in line {node.lineno} of {text[:30]!r}")
                node.body.insert(0, ast.parse(f"_called({place!r})").body[0])
        self.names["_called"] = self.uncalled.discard
        exec(compile(tree, "<example>", "exec"), self.names)

    def _shell(self, text):
        for line in re.split(r"\n|&&", text.replace("\\\n", "")):
            words = shlex.split(line, comments=True)
            if " ".join(words).startswith(_NOT_RUN):
                assert all((ROOT / word).exists() for word in words if "/" in word), line
            elif words:
                self._command(words)

    def _command(self, words):
        if words[0] == "torchrun":  # Its flags are checked, and its program runs in one process.
            from torch.distributed.run import get_args_parser

            parsed = get_args_parser().parse_args(words[1:])
            words = [parsed.training_script, *parsed.training_script_args]
        assert words[0] == "pipetrain", f"no test knows how to run {shlex.join(words)}"
        if words[1] == "run" and (ROOT / words[2]).exists():
            settings = self._short().items()
            words += [f"--set={key}={json.dumps(value)}" for key, value in settings]
        status, _, errors = command(self.capsys, *words[1:])
        assert status == 0, f"{shlex.join(words)}\n{errors}"
