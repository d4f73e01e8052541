"""Rank 0's savers decide, and every rank captures. A job that hangs fails all of these."""

import json
from pathlib import Path

import pytest
import torch
from training_kit import events, torchrun

import pipetrain

pytestmark = pytest.mark.slow

STRATEGIES = ["DDPStrategy", "GatheringStrategy"]
TRAINED = ("models", "evaluation_models", "optimizers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    status, output = torchrun(Path(__file__).with_name("saving_job.py"), 2, folder)
    assert status == 0, output
    return folder


def outcomes(folder, run):
    files = (folder / f"rank{rank}.json" for rank in range(2))
    return [json.loads(file.read_text(encoding="utf-8"))[run] for file in files]


def tensors_saved(run):
    found = {}
    for file in run.rglob("*"):
        if file.suffix == ".weights":
            found[file.name] = torch.load(file, weights_only=True)
        elif file.suffix in (".pt", ".again"):
            saved = torch.load(file, weights_only=True)
            found[file.name] = {key: saved[key] for key in TRAINED}
            found[file.name]["ema"] = saved["components"]["schedules.ema"]
            found[file.name]["optimizers"] = saved["optimizers"]["main"]["state"]
    return found


@pytest.mark.parametrize(
    ("name", "ended", "files", "gathers"),
    [
        ("default", "finished", {"step-00000002.pt", "best.pt", "last.pt"}, 5),
        ("twice", "finished", {"own-2.pt", "own-2.again", "own-2.weights", "final.weights"}, 20),
        ("nothing", "finished", {"final.weights"}, 1),
        ("earlier_best", "finished", {"best.pt", "final.weights"}, 3),
        ("paused", "paused", {"last.pt"}, 1),
        ("signalled", "SystemExit: 143", {"last.pt"}, None),
        ("live", "finished", {"last.pt"}, 2),
    ],
)
def test_both_ranks_gather_whatever_is_saved(folder, name, ended, files, gathers):
    first, second = outcomes(folder, f"GatheringStrategy/{name}")
    assert first == second
    assert first["ended"] == ended
    expected, gathered = (tensors_saved(folder / strategy / name) for strategy in STRATEGIES)
    assert files <= gathered.keys()
    if gathers is not None:  # The step at which a job sees a signal depends on its speed.
        assert len(first["gathers"]) == gathers
        torch.testing.assert_close(gathered, expected, rtol=0, atol=0)


def test_every_ranks_live_model_ends_with_the_same_statistics(folder):
    first, second = outcomes(folder, "DDPStrategy/batch_norm")
    assert first["running_mean"] == second["running_mean"] != [0] * 4


def test_the_final_weights_are_those_of_an_earlier_best(folder):
    saved = tensors_saved(folder / "GatheringStrategy/earlier_best")
    assert pipetrain.open_run(folder / "GatheringStrategy/earlier_best").weights.step == 3
    torch.testing.assert_close(saved["final.weights"], saved["best.pt"]["evaluation_models"])


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("raise", "ValueError: the saver has a fault"),
        ("write_and_raise", "ValueError: the saver has a fault"),
        ("faulty_0", "ValueError: the state has a fault"),
        ("faulty_1", "process 1 could not give its state to be saved. ValueError: the state has"),
    ],
)
def test_an_error_in_saving_ends_every_rank_and_rank_0_says_why(folder, strategy, name, error):
    first, second = outcomes(folder, f"{strategy}/{name}")
    assert error in first["ended"]
    assert second["ended"] == "PeerFailed: 1"
    (failure,) = events(pipetrain.open_run(folder / strategy / name), "failed")
    assert error in failure["error"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_saver_may_catch_a_failed_capture_and_write_later(folder, strategy):
    assert [rank["ended"] for rank in outcomes(folder, f"{strategy}/caught")] == ["finished"] * 2
    run = folder / strategy / "caught"
    assert (run / "own-2.refused").exists()
    assert (run / "own-4.pt").exists()


def test_a_snapshot_that_is_kept_is_refused_only_where_it_would_be_a_shard(folder):
    assert (folder / "DDPStrategy/late/late.weights").exists()
    assert not (folder / "GatheringStrategy/late/late.weights").exists()
    (failure,) = events(pipetrain.open_run(folder / "GatheringStrategy/late"), "reporter_failed")
    assert "only during the saver's call" in failure["error"]
