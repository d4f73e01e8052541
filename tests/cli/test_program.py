import json
from importlib import metadata

import numpy as np
import pytest
from pipeline_kit import command

from pipetrain import InputError, RunFailed
from pipetrain.cli import main
from pipetrain.cli.output import emit


def make_check_raise(error, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("pipetrain.pipeline.sweep.load.check_pipeline", fail)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("bad input"), 2, "bad input"),
        (RunFailed("it broke"), 1, "it broke"),
        (KeyboardInterrupt(), 130, ""),
        (SystemExit(143), 143, ""),
    ],
)
def test_each_kind_of_end_has_its_exit_status(capsys, monkeypatch, error, status, message):
    make_check_raise(error, monkeypatch)
    found, _, err = command(capsys, "check", "p.toml")
    assert (found, err.strip()) == (status, message)


@pytest.mark.parametrize("kind", [ZeroDivisionError, EOFError])
def test_other_errors_keep_their_traceback(monkeypatch, kind):
    make_check_raise(kind(), monkeypatch)
    with pytest.raises(kind):
        main(["check", "p.toml"])


def test_a_mistake_in_the_arguments_exits_2(capsys):
    assert command(capsys, "check")[0] == command(capsys, "chekc")[0] == 2


def test_version(capsys):
    assert command(capsys, "--version") == (0, f"pipetrain {metadata.version('pipetrain')}\n", "")


def test_json_is_strict(capsys):
    emit({"loss": np.float32("nan"), "rows": np.array([1, np.inf]), "n": np.int64(2)}, True, "")
    assert json.loads(capsys.readouterr().out) == {"loss": None, "rows": [1, None], "n": 2}


def test_a_traceback_does_not_steer_the_terminal(capsys, monkeypatch):
    make_check_raise(ValueError("cannot read \x1b[2J.png"), monkeypatch)
    status, _, errors = command(capsys, "check", "p.toml")
    assert (status, "Traceback" in errors, "\x1b" in errors) == (1, True, False)
    assert r"ValueError: cannot read \x1b[2J.png" in errors
