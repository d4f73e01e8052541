"""What is built and installed, as opposed to the checkout that the other tests import."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipetrain

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(file.parent for file in ROOT.glob("plugins/*/pyproject.toml"))
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir")

FIND_AND_CHECK = """
import sys
from importlib import metadata
from pipetrain.testing import check_hooks
for entry in metadata.entry_points(group="pipetrain"):
    if entry.dist.name.startswith("pipetrain-"):
        check_hooks(entry.name)
        print("found", entry.dist.name, entry.load().__file__.startswith(sys.argv[1]))
"""


def run(*command, cwd, site=""):
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, site):
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, source, cwd=site.parent)
    return site


def wheel_of(project, folder):
    build = ("-m", "build", "--wheel", "--no-isolation", "--outdir", folder)
    run(sys.executable, *build, project, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def files_in(package):
    files = (file for file in package.rglob("*") if "__pycache__" not in file.parts)
    return {file.relative_to(package): file.read_bytes() for file in files if file.is_file()}


@pytest.mark.slow
def test_each_plugins_wheel_is_whole_and_is_found_through_its_entry_point(tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, *PLUGINS, cwd=tmp_path)
    said = run(sys.executable, "-c", FIND_AND_CHECK, site, cwd=tmp_path, site=site)
    for plugin in PLUGINS:
        # It holds every file, so the plugin's own tests speak for it.
        package = plugin.name.replace("-", "_")
        assert files_in(site / package) == files_in(plugin / package)
        assert (site / package / "py.typed").exists()
        assert f"found {plugin.name} True" in said


@pytest.mark.slow
def test_pipetrain_from_a_wheel_or_a_git_url_learns_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "pipetrain", source / "pipetrain")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *author, *command, cwd=source)

    from_wheel = install(wheel_of(source, tmp_path), tmp_path / "from-wheel")
    from_git = install(f"git+{source.as_uri()}", tmp_path / "from-git")
    # Both hold every file, so one run speaks for both.
    for site in (from_wheel, from_git):
        assert files_in(site / "pipetrain") == files_in(source / "pipetrain")

    work = tmp_path / "work"
    work.mkdir()
    where = "import pipetrain; print(pipetrain.__file__)"
    assert run(sys.executable, "-c", where, cwd=work, site=from_git).startswith(str(from_git))
    for arguments in (["init"], ["run", "pipeline.toml", "--out", "run"]):
        run(from_git / "bin" / "pipetrain", *arguments, cwd=work, site=from_git)
    done = pipetrain.open_run(work / "run")
    assert done.train["loss"].tail(10).mean() < done.train["loss"].head(10).mean() / 2
    assert done.test["accuracy"].mean() > 0.8
