"""Names and folders. tests/publishing installs, tests and trains what is written."""

import tomllib
from pathlib import Path

import pytest
from pipeline_kit import command, in_empty_folder, write  # noqa: F401


@pytest.mark.parametrize(
    ("name", "namespace", "distribution"),
    [
        ("zoo", "zoo", "pipetrain-zoo"),
        ("My-Nets", "my_nets", "pipetrain-my-nets"),
        ("pipetrain-zoo", "zoo", "pipetrain-zoo"),
    ],
)
def test_the_name_reaches_every_file(capsys, name, namespace, distribution):
    assert command(capsys, "new-plugin", name)[0] == 0
    project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
    assert project["name"] == distribution
    assert project["entry-points"]["pipetrain"] == {namespace: f"pipetrain_{namespace}"}
    assert Path(name, f"pipetrain_{namespace}", "py.typed").exists()
    files = [file for file in Path(name).rglob("*") if file.is_file()]
    assert [file for file in files if "acme" in f"{file} {file.read_text()}"] == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[(name, "cannot name a plugin") for name in ("", "../up", "a.b", "3d", "a b", "a" * 41)],
        ("vision", 'already has the namespace "vision"'),
        ("taken", "already exists"),
    ],
)
def test_a_name_that_cannot_work_is_refused_and_nothing_is_written(capsys, name, cause):
    mine = write("taken/notes.txt", "mine")
    status, _, err = command(capsys, "new-plugin", name)
    assert (status, cause in err) == (2, True)
    assert sorted(Path().rglob("*")) == [mine.parent, mine]
