"""Streams and data that differ between processes, in one job that ends by killing its launcher."""

import itertools
import json
import os
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from training_kit import assert_same_run, checkpoint, events, torchrun, weights

import pipetrain
from pipetrain.cli import processes

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("data_job.py")
job = SimpleNamespace(**runpy.run_path(str(JOB)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data_job")
    status, output = torchrun(JOB, 3, folder)
    assert status == -signal.SIGKILL, output
    return folder


def notes(run):
    return " ".join(note["message"] for note in events(run, "note"))


def plain_loop(sizes):
    """Each step's loss and size, and the last pass's loss, where a batch is 3 + 2 + 2 samples."""
    shards = [
        [numbers[first : first + share] for first in range(0, len(numbers), share)]
        for numbers, share in zip(map(job.shard, [sizes] * 3, range(3)), (3, 2, 2), strict=True)
    ]
    batches = [[*itertools.chain(*parts)] for parts in itertools.zip_longest(*shards, fillvalue=())]
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def loss_of(numbers):
        x, y = torch.utils.data.default_collate(list(map(job.sample, numbers)))
        return nn.functional.cross_entropy(model(x), y)

    losses = []
    for numbers in batches * 2:
        optimizer.zero_grad()
        (loss := loss_of(numbers)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, list(map(len, batches * 2)), loss_of(range(sum(sizes))).item()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((name, job.UNEVEN) for name in ("divided", "in_workers", "saving")),
        ("empty_shard", (0, 5, 0)),
    ],
)
def test_a_sharded_stream_trains_as_a_plain_loop_does(folder, name, sizes):
    run, (losses, batch_sizes, valid_loss) = pipetrain.open_run(folder / name), plain_loop(sizes)
    assert list(run.train["size"]) == batch_sizes
    assert list(run.train["loss"]) == pytest.approx(losses, abs=1e-5)
    assert run.summary["valid"]["loss"].iloc[-1] == pytest.approx(valid_loss, abs=1e-5)
    assert name == "saving" or list(run.summary["train"]["read"]) == [sum(sizes)] * 2
    assert "stream" not in notes(run)


def test_batch_norm_keeps_statistics_of_real_samples_once_the_first_shard_has_ended(folder):
    norm = nn.BatchNorm2d(2)
    for numbers in [(0, 1, 2), (5, 6), (7, 8)] * 2:  # Its own, and then the next rank's.
        norm(torch.stack([job.sample(number)[0] for number in numbers]).view(-1, 2, 2, 1))
    saved = weights(pipetrain.open_run(folder / "own_statistics"))["main"]
    torch.testing.assert_close(saved["1.running_var"], norm.running_var)


@pytest.mark.parametrize("name", ["paused", "hung"])
def test_a_sharded_stream_resumes_exactly_after_any_step_or_a_rank_that_hung(folder, name):
    run = pipetrain.open_run(folder / name)
    assert len(events(run, "resume")) == (11 if name == "paused" else 1)
    assert_same_run(run, pipetrain.open_run(folder / "saving"))


def test_a_rank_whose_worker_hangs_reads_on_by_itself_until_the_job_has_saved(folder):
    run = pipetrain.open_run(folder / "hung_worker")
    assert events(run, "resume") == [{"previous_status": "interrupted"}]
    assert_same_run(run, pipetrain.open_run(folder / "items"))


def test_a_sharded_stream_does_not_resume_in_another_number_of_processes(folder):
    longer = job.divided(job.Saving, run={"length": "3 epochs", "device": "cpu"})
    with pytest.raises(pipetrain.InputError, match="resume with 3 process"):
        pipetrain.train(longer, out=folder / "saving", resume=True)


def test_what_would_hang_leak_mislabel_or_crash_is_refused(folder):
    refusals = json.loads((folder / "refusals.json").read_text())
    causes = {
        "small_batch": "each of the 3 processes needs a sample",
        "other_lengths": "a batch of 7 as its last, and process 1 has a batch of 7 with more",
        "other_valid": "the valid stream differs",
        "other_sizes": "14 samples in process 0, and 21 in process 1",
        "other_values": "processes 0 and 1 have different samples",
        "other_samples": "gives processes 0 and 1 different samples",
        "undivided": "gives every process the same samples",
        "other_classes": "different classes",
        "torch": "SyncBatchNorm needs GPUs",
    }
    assert refusals.keys() == causes.keys()
    for name, cause in causes.items():
        assert cause in refusals[name]


def test_a_synchronised_norm_keeps_its_own_activation(folder):
    alone = pipetrain.train(job.normed("activated"))
    assert_same_run(pipetrain.open_run(folder / "activated"), alone, tolerance=2e-5)


def test_ranks_save_and_end_when_their_launcher_is_killed(folder):
    run = pipetrain.open_run(folder / "orphaned")
    assert (run.status, checkpoint(run)["step"]) == ("interrupted", len(run.train))


def test_the_manuals_stream_is_whole_in_one_process_and_divides_without_overlap():
    page = (Path(__file__).parents[2] / "docs/processes.md").read_text(encoding="utf-8")
    names = {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    for number in range(5):
        torch.save([job.sample(number)], f"{number}.pt")
    stream = names["Files"]([f"{number}.pt" for number in range(5)])
    assert list(pipetrain.train(job.pipeline(lambda: stream)).train["size"]) == [5, 5]
    for rank, numbers in enumerate([(0, 2, 4), (1, 3)]):
        stream.set_shard(rank, 2)
        torch.testing.assert_close(list(stream), list(map(job.sample, numbers)))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_nproc_divides_the_cores_that_it_may_use():
    with (
        mock.patch.dict(os.environ),
        mock.patch("os.sched_getaffinity", return_value=range(6)),
        mock.patch("os.cpu_count", return_value=128),
        mock.patch("torch.distributed.launcher.api.elastic_launch"),
        mock.patch("logging.disable"),
    ):
        del os.environ["OMP_NUM_THREADS"]
        with pytest.raises(SystemExit):
            processes.launch(2, [])
        assert os.environ["OMP_NUM_THREADS"] == "3"
