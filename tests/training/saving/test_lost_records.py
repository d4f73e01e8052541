"""Records that are lost, old or damaged never cost a run its weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pipeline_kit import command
from training_kit import assert_same_run, checkpoint, hard_pipeline, small, weights

import pipetrain
from pipetrain import InputError

STORED = Path(__file__).parents[2] / "stored/format-1"
KEEP_ALL = {"savers.checkpoint.keep": "all"}


def files(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.pt")}


def with_old_record(then, now, overrides):
    """Paused after step `now`, with the stats.h5 of step `then`, as a careless copy would be."""
    pipetrain.train(hard_pipeline(), out="run", overrides=overrides, until=f"{then} steps")
    old = Path("run/stats.h5").read_bytes()
    pipetrain.resume("run", until=f"{now} steps")
    Path("run/stats.h5").write_bytes(old)
    return files("run/checkpoints")


def test_checkpoints_ahead_of_the_records_are_set_aside_and_the_run_catches_up(capsys):
    before = with_old_record(4, 11, KEEP_ALL)
    steps = {name: checkpoint(pipetrain.open_run("run"), name[:-3])["step"] for name in before}
    ahead = {name: content for name, content in before.items() if steps[name] > 4}
    assert {"best.pt", "last.pt", "step-00000006.pt"} <= ahead.keys()

    pipetrain.resume("run", until="6 steps")
    assert files("run/checkpoints/set-aside-1") == ahead
    assert "set-aside-1" in capsys.readouterr().err
    assert_same_run(pipetrain.resume("run"), pipetrain.train("hard.toml"))
    assert [aside.name for aside in Path("run/checkpoints").glob("set-*")] == ["set-aside-1"]
    assert files("run/checkpoints/set-aside-1") == ahead


@pytest.mark.parametrize(
    "arguments", [("resume", "run"), ("run", "hard.toml", "--out", "run", "--resume")]
)
def test_a_resume_that_would_have_to_start_again_is_refused(capsys, arguments):
    before = with_old_record(1, 13, {})
    status, _, errors = command(capsys, *arguments)
    assert status == 2
    assert "is from step 13, but the records end at step 1," in errors
    assert files("run/checkpoints") == before

    shutil.move("run/checkpoints", "kept")
    assert command(capsys, *arguments)[0] == 0


def test_the_best_weights_outlive_a_start_from_damaged_checkpoints():
    pipetrain.train(hard_pipeline(), out="run", until="11 steps")
    best = Path("run/checkpoints/best.pt").read_bytes()
    for file in Path("run/checkpoints").glob("[sl]*.pt"):
        file.unlink()  # best.pt is another name of one of them.
        file.write_bytes(b"rubbish")
    pipetrain.resume("run", until="6 steps")
    assert files("run/checkpoints/set-aside-1") == {"best.pt": best}


def test_another_runs_checkpoint_is_not_written_over():
    other = pipetrain.train(small(), out="other")
    pipetrain.train(small(), out="run", until="2 steps")
    shutil.copy(other.folder / "checkpoints/best.pt", "run/checkpoints")
    pipetrain.resume("run")
    assert files("run/checkpoints/set-aside-1") == {
        "best.pt": files("other/checkpoints")["best.pt"]
    }


def test_an_ordinary_resume_sets_nothing_aside_and_clears_half_written_files():
    pipetrain.train(hard_pipeline(), out="run", until="7 steps")
    Path("run/checkpoints/.step-00000008.pt.tmp").write_bytes(b"half")
    pipetrain.resume("run")
    pipetrain.resume("run", overrides={"run.length": "18 steps"})
    assert {file.suffix for file in Path("run/checkpoints").iterdir()} == {".pt"}


def cut_short(file):
    file.write_bytes(file.read_bytes()[:3000])


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
def test_a_run_predicts_and_exports_without_its_record_or_its_data(capsys, damage):
    Path("rows.csv").write_text("x,colour,y\n" + "1,red,no\n900,blue,yes\n" * 10)
    pipeline = small(data={"use": "table", "path": "rows.csv", "target": "y"}, split={"valid": 0.2})
    run = pipetrain.train(pipeline, out="run")
    expected = command(capsys, "predict", "run", "rows.csv")[1]
    scores = json.loads(command(capsys, "evaluate", "run", "--json")[1])

    damage(Path("run/stats.h5"))
    again = json.loads(command(capsys, "evaluate", "run", "--json")[1])
    assert (again["loss"], again["held_out"]) == (scores["loss"], True)
    warm = pipetrain.train(pipeline | {"run": {"weights": "run"}})
    assert warm.attributes["warm_start"]["doubt"] is None
    with pytest.raises(InputError, match="A resume needs it"):
        pipetrain.resume("run")
    Path("rows.csv").rename("new.csv")
    assert command(capsys, "predict", "run", "new.csv")[:2] == (0, expected)
    assert command(capsys, "export", "run")[0] == 0
    torch.testing.assert_close(pipetrain.load_model("run").state_dict(), weights(run)["main"])


def test_a_run_without_an_origin_file_takes_its_preprocessing_from_the_data(capsys):
    Path("rows.csv").write_text("x,y\n" + "1,no\n900,yes\n" * 10)
    pipetrain.train(small(data={"use": "table", "path": "rows.csv", "target": "y"}), out="run")
    expected = command(capsys, "predict", "run", "rows.csv")[1]
    Path("run/stats.origin.json").unlink()
    cut_short(Path("run/stats.h5"))
    assert command(capsys, "predict", "run", "rows.csv")[:2] == (0, expected)
    status, _, errors = command(capsys, "evaluate", "run")
    assert (status, "no score can be trusted" in errors) == (2, True)


def test_a_run_of_the_first_release_gives_its_model_without_its_record():
    shutil.copytree(STORED / "finished", "run")
    cut_short(Path("run/stats.h5"))
    expected = json.loads((STORED / "expected.json").read_text())["head_bias"]
    assert pipetrain.load_model("run").head.bias.tolist() == expected
