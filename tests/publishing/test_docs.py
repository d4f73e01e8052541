import os
import re
import runpy
import site
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

import pipetrain
from pipetrain.hookspecs import STAGES
from pipetrain.host import Host
from pipetrain.pipeline.catalogue import options_of
from pipetrain.pipeline.docstrings import meanings_of
from pipetrain.pipeline.load import SETTINGS
from pipetrain.pipeline.sweep.settings import Halving, SweepSettings

DOCS = Path(__file__).parents[2] / "docs"
GUIDE = (DOCS / "plugins.md").read_text(encoding="utf-8")
BLOCK = re.compile(r"(?:to the end of `([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def test_the_pages_of_options_are_current():
    pages = runpy.run_path(str(DOCS / "write_components.py"))["pages"]()
    assert {DOCS / "components.md", DOCS / "settings.md"} <= pages.keys()
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run: python docs/write_components.py"


def test_docstrings_describe_only_options_that_exist_and_every_setting():
    host = Host()
    for plugin in map(host.plugin, host.namespaces):
        for stage in STAGES:
            for use, factory in plugin.factories.get(stage, {}).items():
                names = {option.name for option in options_of(factory, stage)}
                assert meanings_of(factory).keys() <= names, use
    for table in (*SETTINGS.values(), SweepSettings, Halving):
        assert list(meanings_of(table)) == [option.name for option in options_of(table)]


def test_the_guide_names_every_hook_and_only_what_exists():
    assert re.findall(r"^\| `pipetrain_(\w+)` \|", GUIDE, re.MULTILINE) == list(STAGES)
    named = set(re.findall(r"\bpipetrain\.([a-zA-Z]\w+)", GUIDE))
    assert named - set(pipetrain.__all__) == {"testing", "toolkit", "vision"}


@pytest.fixture
def environment(tmp_path, mypy_cache):
    """A virtual environment that sees the packages of this one, and keeps its own to itself."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    for program in ("mypy", "pip", "pipetrain", "pytest"):
        script = folder / "bin" / program
        script.write_text(f'#!/bin/sh\nexec python -P -m {program} "$@"\n')
        script.chmod(0o755)
    return os.environ | {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "MYPY_CACHE_DIR": str(mypy_cache),
        "PIP_NO_INDEX": "true",
        "PIP_NO_BUILD_ISOLATION": "false",  # pip reads this as the value of `build_isolation`.
    }


@pytest.mark.slow
def test_the_tutorial_leads_from_an_empty_folder_to_a_wheel(tmp_path, environment):
    tutorial = GUIDE.partition("## From an empty folder")[2].partition("\n## ")[0]
    script = "".join(
        text if language == "sh" else f"cat >> {file} <<'END'\n\n{text}END\n"
        for file, language, text in BLOCK.findall(tutorial)
    )
    work = tmp_path / "work"
    work.mkdir()
    done = subprocess.run(
        ["sh", "-ec", script], cwd=work, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for said in ("factor: number = 0.9", "Success: no issues", "3 passed"):
        assert said in done.stdout

    plugin = work / "acme"
    [stats] = plugin.rglob("stats.h5")
    assert pipetrain.open_run(stats.parent).valid["accuracy"].iloc[-1] > 0.9
    assert "acme.shrink" in (plugin / "pipeline.schema.json").read_text()
    with zipfile.ZipFile(plugin / re.search(r"`(dist/.*\.whl)`", tutorial)[1]) as wheel:
        assert b"class Shrink" in wheel.read("pipetrain_acme/__init__.py")
        entry_points = wheel.read("pipetrain_acme-0.1.0.dist-info/entry_points.txt")
    assert entry_points.split() == b"[pipetrain] acme = pipetrain_acme".split()
