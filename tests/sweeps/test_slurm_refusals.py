"""`sweep --slurm` when Slurm refuses or is remote, against a fake with its own clock."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from pipeline_kit import command
from search_kit import pipeline
from submitit.core import utils

from pipetrain.records.sweep import read_sweep
from pipetrain.sweeps import slurm
from pipetrain.sweeps.jobs import Result

RATES = [0.1, 0.2, 0.3, 0.4, 0.5]
TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
QUEUE_FULL = "sbatch: error: QOSMaxSubmitJobPerUserLimit"


class Cluster:
    """A job stays queued for 30 seconds, and then scores its learning rate."""

    def __init__(self):
        self.name, self.now, self.queue, self.ran, self.calls = None, 0, {}, [], []
        self.refuse = lambda command, size: None

    def sleep(self, seconds):
        self.now += seconds
        for number in [number for number, end in self.queue.items() if end <= self.now]:
            del self.queue[number]
            if (file := Path(f"out/slurm/{number}_submitted.pkl")).exists():
                (job,) = pickle.loads(file.read_bytes()).args
                self.ran.append(rate := job.options["optimizer.lr"])
                result = Result("done", score=rate, finished=True, higher_is_better=True)
                stored = Path(f"out/slurm/{number}_0_result.pkl")
                stored.write_bytes(pickle.dumps(("success", result)))

    def sbatch(self, script):
        self.calls.append("sbatch")
        text, number = Path(script).read_text(), len(self.calls)
        self.script = text
        assert self.name is None or f"#SBATCH --clusters={self.name}\n" in text
        array = re.search(r"--array=0-(\d+)", text)
        ids = (
            [f"{number}_{index}" for index in range(int(array[1]) + 1)] if array else [str(number)]
        )
        refusal = self.refuse("sbatch", len(ids))
        if refusal in (None, TIMED_OUT):
            self.queue |= dict.fromkeys(ids, self.now + (30 if refusal is None else 10_000))
        if refusal:
            raise utils.FailedJobError(refusal)
        return f"Submitted batch job {number}" + (f" on cluster {self.name}" if self.name else "")

    def run(self, words, env, **_):
        self.calls.append(words[0])
        if refusal := self.refuse(words[0], 0):
            return subprocess.CompletedProcess(words, 1, "", refusal)
        sees = self.name is None or f"--clusters={self.name}" in words
        if words[0] == "scancel" and sees:
            self.queue.clear()
        lines = [f"CLUSTER: {self.name}"] * bool(self.name) + list(self.queue) * sees
        return subprocess.CompletedProcess(words, 0, "\n".join(lines), "")

    def refusing(self, name, refusal, calls):
        """The calls of one command with these numbers, counted from 1."""
        self.refuse = lambda called, _: (
            refusal if called == name and self.calls.count(called) in calls else None
        )


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    clock = SimpleNamespace(sleep=cluster.sleep, monotonic=lambda: cluster.now)
    monkeypatch.setattr(slurm, "time", clock)
    monkeypatch.setattr(
        slurm, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": cluster.run})
    )
    monkeypatch.setattr(
        utils.CommandFunction, "__call__", lambda function: cluster.sbatch(function.command[1])
    )
    monkeypatch.setattr("submitit.core.core.PicklingExecutor._throttle", lambda _: None)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("pipetrain.sweeps.launch._write_best", lambda *_: None)
    pipeline(f'sweep.values."optimizer.lr" = {RATES}')
    return cluster


def sweep(capsys, setting="time=5"):
    status, _, errors = command(capsys, "sweep", "sweep.toml", "--out=out", f"--slurm={setting}")
    return status, errors


def assert_each_ran_once(cluster, status, errors):
    assert status == 0, errors
    assert (sorted(cluster.ran), cluster.queue) == (RATES, {})
    assert [trial.mean for trial in read_sweep(Path("out")).trials] == RATES


@pytest.mark.parametrize("way", ["clusters", "cluster", "SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_jobs_on_another_cluster_are_followed_and_cancelled_there(
    cluster, capsys, way, monkeypatch
):
    cluster.name, cluster.queue["99"] = "gpu", 10_000  # A killed command has left one.
    if way.isupper():
        monkeypatch.setenv(way, "gpu")
    assert_each_ran_once(cluster, *sweep(capsys, "time=5" if way.isupper() else f"{way}=gpu"))
    assert cluster.calls.count("sbatch") == 1
    assert cluster.now < 40


@pytest.mark.parametrize(
    ("name", "refusal", "calls"),
    [
        ("sbatch", "something new", [1]),
        ("sbatch", TIMED_OUT, [1, 2]),
        ("sbatch", QUEUE_FULL, range(20)),
        ("squeue", "slurm_load_jobs error", range(2, 25)),
        ("squeue", "slurm_load_jobs error", range(2, 10_000)),
    ],
)
def test_a_refusal_costs_no_trial(cluster, capsys, name, refusal, calls):
    cluster.refusing(name, refusal, calls)
    assert_each_ran_once(cluster, *sweep(capsys))


def test_a_refused_cancellation_is_repeated(cluster, capsys):
    cluster.queue["99"] = 10_000
    cluster.refusing("scancel", "busy", [1])
    cluster.refuse = lambda name, size, refuse=cluster.refuse: (
        pytest.fail("too early") if name == "sbatch" and cluster.queue else refuse(name, size)
    )
    assert_each_ran_once(cluster, *sweep(capsys))


def test_arrays_shrink_to_what_the_cluster_allows(cluster, capsys):
    cluster.refuse = lambda _, size: "Invalid job array specification" if size > 2 else None
    assert_each_ran_once(cluster, *sweep(capsys))


def test_a_wrong_option_is_soon_refused(cluster, capsys):
    cluster.refusing("sbatch", "invalid partition specified: x", range(1000))
    status, errors = sweep(capsys)
    assert (status, "invalid partition" in errors, cluster.now < 5) == (2, True, True)


def test_a_slurm_that_stays_down_stops_the_sweep_with_its_scores_kept(cluster, capsys):
    cluster.refuse = lambda _, size: "down" if size > 3 or cluster.ran else None
    status, errors = sweep(capsys)
    assert (status, "same command again" in errors, "scancel --name=" in errors) == (1, True, True)
    cluster.refuse = lambda *_: None
    assert_each_ran_once(cluster, *sweep(capsys))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell")
@pytest.mark.parametrize(
    ("cores", "wanted"), [({"SLURM_CPUS_PER_TASK": "4"}, "ALL 4"), ({}, "ALL unset")]
)
def test_srun_gets_the_jobs_environment_and_cores(cluster, capsys, cores, wanted):
    sweep(capsys, "export=NONE")
    stand_in = 'srun() { echo "$SLURM_EXPORT_ENV ${SRUN_CPUS_PER_TASK-unset}"; }\n'
    environment = {"SLURM_EXPORT_ENV": "NONE", "PATH": "nowhere", **cores}
    said = subprocess.check_output(["/bin/sh", "-c", stand_in + cluster.script], env=environment)
    assert said.decode().strip() == wanted
