from pathlib import Path

from pipeline_kit import command, in_empty_folder  # noqa: F401

import pipetrain
from pipetrain.records import run_folder


def test_two_evaluations_at_once_get_a_folder_each(capsys, monkeypatch):
    uses = {"data": "random_table", "model": "mlp", "loss": "cross_entropy", "optimizer": "sgd"}
    pipetrain.train({key: {"use": use} for key, use in uses.items()}, out="run", quiet=True)
    evaluating_into = run_folder.evaluating_into

    def after_a_rival(folder):
        """The rival starts when the first has picked its folder and not yet written to it."""
        monkeypatch.setattr(run_folder, "evaluating_into", evaluating_into)
        assert command(capsys, "evaluate", "run")[0] == 0
        return evaluating_into(folder)

    monkeypatch.setattr(run_folder, "evaluating_into", after_a_rival)
    assert command(capsys, "evaluate", "run")[0] == 0
    assert len(list(Path("run/evaluations").glob("*/stats.h5"))) == 2
