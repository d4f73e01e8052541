import json
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
from pipeline_kit import VALID_PLUGIN, command, install, write  # noqa: F401

from pipetrain.testing import check_hooks

# ruff: noqa: F811

SOURCE = '''
from typing import Annotated
import pipetrain, typer

def generate(run: str, prompt: Annotated[str, typer.Option()], times: int = 1):
    """Go on from a prompt."""
    if run in ("InputError", "RunFailed"):
        raise getattr(pipetrain, run)("it went wrong")
    print(run, prompt * times)

@pipetrain.hookimpl
def pipetrain_commands():
    return {"generate": generate}
'''
COMPUTED = SOURCE.replace('{"generate": generate}', "{generate.__name__: generate}")
GENERATE = ("generate", "runs/a", "--prompt", "ab", "--times", 2)


@pytest.fixture(autouse=True)
def without_the_repositorys_plugins(monkeypatch):
    """They have commands of their own, one of them `generate`."""
    found = metadata.entry_points

    def others(**selection):
        return [
            entry for entry in found(**selection) if not entry.dist.name.startswith("pipetrain-")
        ]

    monkeypatch.setattr(metadata, "entry_points", others)


def named(name):
    return SOURCE.replace('"generate"', f'"{name}"')


@pytest.mark.parametrize("source", [SOURCE, COMPUTED], ids=["written", "computed"])
def test_a_command_runs_and_imports_no_other_plugin(capsys, install, source):
    others = {install("a-nets", "a", VALID_PLUGIN), install("b-tools", "b", named("other"))}
    install("broken", "broken", named("third") + "1 / 0")
    install("text-tools", "text", "print('hello')\n" + source)
    assert command(capsys, *GENERATE) == (0, "runs/a abab\n", "hello\n")
    assert not others & set(sys.modules)


def test_a_hook_that_another_module_holds_is_found(capsys, install, tmp_path):
    install("text-hooks", "unused", SOURCE)
    write(tmp_path / "site/text_hooks-1.2.dist-info/entry_points.txt", "")
    install("text-tools", "text", "from text_hooks import *")
    assert command(capsys, *GENERATE)[:2] == (0, "runs/a abab\n")


@pytest.mark.parametrize(
    "arguments", [["--help"], [], ["--version"], ["check", "--help"], ["show", "nowhere"]]
)
def test_the_program_itself_imports_no_plugin(capsys, install, arguments):
    modules = {install("a-tools", "a", named("show")), install("b-tools", "b", COMPUTED)}
    install("c-tools", "c", "def pipetrain_commands(:")
    command(capsys, *arguments)
    assert not modules & set(sys.modules)


def test_help_lists_the_commands_of_a_package_that_it_does_not_import(capsys, install, tmp_path):
    install("text-tools", "text", "")
    site = tmp_path / "site"
    write(site / "text_tools-1.2.dist-info/entry_points.txt", "[pipetrain]\ntext = outer.hooks")
    write(site / "outer/__init__.py", "raise SystemExit(9)")
    write(site / "outer/hooks.py", SOURCE)
    status, out, _ = command(capsys, "--help")
    assert status == 0
    assert re.search(r'generate +From the plugin "text"', out)


def test_a_command_has_its_own_help(capsys, install):
    install("text-tools", "text", SOURCE)
    out = command(capsys, "generate", "-h")[1]
    assert "pipetrain generate" in out
    assert "--prompt" in out


@pytest.mark.parametrize(("error", "status"), [("InputError", 2), ("RunFailed", 1)])
def test_errors_end_it_as_they_end_a_built_in(capsys, install, error, status):
    install("text-tools", "text", SOURCE)
    assert command(capsys, "generate", error, "--prompt", "") == (status, "", "it went wrong\n")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (SOURCE + "1 / 0", "(text-tools 1.2) is broken: ZeroDivisionError"),
        (COMPUTED + "1 / 0", "(text-tools 1.2) is broken: ZeroDivisionError"),
        (SOURCE.replace(": generate}", ": 1}"), "must return {name: function}"),
        (
            SOURCE.replace("times: int", "times: list[list[int]]"),
            'cannot read "generate" of text-tools',
        ),
        (SOURCE.replace("generate}", "generate} if False else {}"), "No such command"),
    ],
    ids=["import", "computed", "hook", "signature", "withheld"],
)
def test_a_command_that_cannot_run_says_why(capsys, install, source, expected):
    install("text-tools", "text", source)
    status, _, err = command(capsys, *GENERATE)
    assert status == 2
    assert expected in err


def test_a_name_that_two_plugins_offer_runs_neither(capsys, install):
    install("a-tools", "a", SOURCE)
    install("b-tools", "b", SOURCE)
    problem = 'a-tools and b-tools both offer the command "generate"; uninstall one'
    assert command(capsys, *GENERATE) == (2, "", f"{problem}\n")
    commands = json.loads(command(capsys, "plugins", "--json")[1])["commands"]
    assert [listed["problem"] for listed in commands if listed["name"] == "generate"] == [
        problem
    ] * 2


def test_plugins_lists_commands_and_a_built_in_keeps_its_name(capsys, install):
    install("text-tools", "text", SOURCE.replace("generate}", 'generate, "show": generate}'))
    assert command(capsys, "plugins", "text")[1].splitlines()[-3:] == [
        "commands",
        "  generate  (text-tools 1.2)  Go on from a prompt.",
        "  show  (text-tools 1.2)  UNAVAILABLE: pipetrain has its own command of this name; "
        "rename it",
    ]
    assert "Summarise a run" in command(capsys, "show", "--help")[1]


def test_check_hooks_takes_commands_alone_and_checks_them(install):
    install("a-tools", "a", SOURCE)
    check_hooks("a")
    install("b-tools", "b", SOURCE.replace("times: int", "times: list[list[int]]"))
    with pytest.raises(AssertionError, match='typer cannot read "generate"'):
        check_hooks("b")
    install("c-tools", "c", SOURCE.replace('"""Go on from a prompt."""', ""))
    with pytest.raises(AssertionError, match="has no docstring"):
        check_hooks("c")


def test_the_manuals_command_runs(capsys, install):
    root = Path(__file__).parents[2]
    section = (root / "docs/plugins.md").read_text(encoding="utf-8").partition("## Commands")[2]
    install("acme", "acme", "import pipetrain\n" + re.findall(r"(?s)python\n(.*?)```", section)[0])
    stats = min((root / "tests/stored").rglob("stats.h5"))
    rows = command(capsys, "records", stats, "--table", "valid", "--json")[1]
    expected = len(json.loads(rows)["step"])
    assert command(capsys, "steps", stats, "--split", "valid")[:2] == (0, f"{expected}\n")
