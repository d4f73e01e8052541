"""A sweep whose sweep.json is damaged."""

import json
import shutil
from pathlib import Path

import pytest
from pipeline_kit import command
from search_kit import HALVING, Here, assert_same_sweep, pipeline, sweep_here

from pipetrain import InputError
from pipetrain.records.sweep import read_sweep
from pipetrain.toolkit import walk_data


def truncate(path):
    Path(path).write_bytes(Path(path).read_bytes()[:200])


@pytest.mark.slow
def test_a_damaged_state_is_rebuilt_from_the_runs(capsys, monkeypatch):
    pipeline(HALVING)
    run = Here.run

    def keeping_the_first_backup(self, jobs):
        shutil.copy("out/sweep.backup.json", "first")
        return run(self, jobs)

    with monkeypatch.context() as patched:
        patched.setattr(Here, "run", keeping_the_first_backup)
        sweep_here()
    shutil.copytree("out", "intact")
    truncate("out/sweep.json")
    status, shown, _ = command(capsys, "show", "out")
    assert (status, "sweep.json is damaged" in shown) == (0, True)
    assert read_sweep(Path("out")).winner == read_sweep(Path("intact")).winner
    assert not [path for path in walk_data(Path()) if path.parts[0] == "out"]

    shutil.copy("first", "out/sweep.backup.json")  # As a kill leaves it.
    assert not read_sweep(Path("out")).trials
    with pytest.raises(InputError, match=r"optimizers\.main\.momentum was unset"):
        sweep_here("optimizer.momentum=0.5")
    assert not sweep_here().notes
    assert_same_sweep("out", "intact")


def test_without_a_backup_the_message_says_what_to_do(capsys):
    pipeline("sweep.seeds = 2\nrun.length = '1 epoch'")
    sweep_here()
    truncate("out/sweep.json")
    Path("out/sweep.backup.json").unlink()
    for words in (["show", "out"], ["sweep", "sweep.toml", "--out=out"]):
        status, _, errors = command(capsys, *words)
        assert (status, "start the sweep again in another folder" in errors) == (2, True)
    assert command(capsys, "show", "out/trials")[0] == 0


@pytest.mark.slow
def test_a_deleted_or_invalid_state_is_rebuilt_too(capsys):
    pipeline("sweep.seeds = 2\nrun.length = '1 epoch'")
    sweep_here()
    shutil.copytree("out", "intact")
    file = Path("out/sweep.json")
    intact = json.loads(file.read_text())
    wrong = [json.dumps(intact | {key: None}) for key in ("monitor", "notes", "pipeline", "trials")]
    for text in [None, "[" * 100_000, *wrong]:
        file.unlink() if text is None else file.write_text(text)
        status, shown, _ = command(capsys, "show", "out")
        assert (status, "sweep.json is damaged" in shown) == (0, True)
        sweep_here()
        assert_same_sweep("out", "intact")
