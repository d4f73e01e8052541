"""Faults that show only in a run. Those of loading a plugin are in tests/test_host.py."""

import shutil

import pytest
from pipeline_kit import command, in_empty_folder, install, write  # noqa: F401

import pipetrain
from pipetrain.hookspecs import STAGES

# ruff: noqa: F811

TINY = {
    "drop": ["reporters.progress"],
    "run": {"length": "1 step"},
    "data": {"use": "random_table", "train": 8, "valid": 4, "test": 0},
    "models": {"main": {"use": "mlp"}},
    "losses": {"main": {"use": "cross_entropy"}},
    "optimizers": {"main": {"use": "sgd"}},
}


def plugin(stage, gives):
    return f"""
    import pipetrain, torch
    @pipetrain.hookimpl
    def pipetrain_{stage}():
        return {{"it": lambda *parameters: {gives}}}
    """


def using(stage):
    it = {"use": "acme.it"}
    tables = {"data": {"data": it}, "steps": {"step": it}, "transforms": {"loader.augment": [it]}}
    tables["tasks"] = {"task": it}
    return TINY | tables.get(stage, {stage: {"main": it}})


@pytest.mark.parametrize("stage", STAGES)
def test_a_factory_that_gives_the_wrong_type(install, stage):
    install("acme-nets", "acme", plugin(stage, "None"))
    with pytest.raises(pipetrain.InputError, match=r'"acme.it" \(acme-nets 1.2\) gave a'):
        pipetrain.train(using(stage), out="run")


def test_a_factory_that_raises(install):
    install("acme-nets", "acme", plugin("models", "1 / 0"))
    with pytest.raises(ZeroDivisionError, match=r'Raised in "acme.it" \(acme-nets 1.2\)'):
        pipetrain.train(using("models"), out="run")


@pytest.mark.slow
def test_a_stored_run_says_which_distribution_it_needs(install, capsys):
    install("acme-nets", "acme", plugin("models", "torch.nn.Linear(10, 3)"))
    pipetrain.train(using("models"), out="run")

    info = "site/acme_nets-1.2.dist-info"
    write(f"{info}/METADATA", "Name: acme-nets\nVersion: 2.0\n")
    write(f"{info}/entry_points.txt", "[pipetrain]\nrenamed = acme_nets\n")
    assert "made with acme-nets 1.2, and 2.0 is installed" in command(capsys, "resume", "run")[2]

    shutil.rmtree(info)
    for name in ("resume", "evaluate"):
        status, _, err = command(capsys, name, "run")
        assert (status, "made with acme-nets 1.2, which is not installed" in err) == (2, True)
    assert command(capsys, "show", "run")[0] == 0
