"""`sweep --slurm`, against a real Slurm of one node that can reach no network."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from pipeline_kit import command, write
from search_kit import GATED, assert_same_sweep, pipeline, run_of, sweep_here
from training_kit import events, start, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Slurm resolves no address unless the machine has one besides 127.0.0.1.
DAEMONS = """
hostname localhost; ip link set lo up; ip address add 127.0.0.2/8 dev lo
trap 'kill $(jobs -p); wait' EXIT
munged -Ff --key-file key --socket $PWD/munge --pid-file pid --log-file log --seed-file seed &
until [ -S munge ]; do sleep 0.1; done
slurmctld -D & slurmd -D &
read
"""


def slurm(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    # The daemons run as root and end jobs by process number, so they see no other processes.
    isolated = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    has_all = all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip", "nsenter", "unshare")))
    if not has_all or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("it needs Slurm's daemons, and root's right to make namespaces")
    folder = tmp_path_factory.mktemp("slurm")
    write(folder / "key", os.urandom(64).hex()).chmod(0o600)
    configuration = write(folder / "slurm.conf", CONFIGURATION.format(folder=folder))
    monkeypatch.setenv("SLURM_CONF", str(configuration))
    with (folder / "daemons.log").open("w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        daemons = subprocess.Popen([*isolated, "bash", "-c", DAEMONS], cwd=folder, **pipes)
    with daemons:
        wait_until((folder / "munge").exists, 20)
        for name in ("sbatch", "squeue", "scancel", "sinfo"):
            inside = f'exec nsenter -t {daemons.pid} --net --uts {shutil.which(name)} "$@"'
            write(folder / "bin" / name, f"#!/bin/sh\n{inside}\n").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        wait_until(lambda: slurm("sinfo", "-ho%t") == "idle", 30)
        yield
        slurm("scancel", "--user=root")


@pytest.mark.slow
def test_a_preempted_job_goes_on_and_the_sweep_is_the_local_one(cluster, capsys, monkeypatch):
    write("gate.py", GATED)
    pipeline('reporters.gate.use = "./gate.py:Gate"\nsweep.values."optimizer.lr" = [0.1, 0.3]')
    sweep_here(out="local")
    status, _, errors = command(capsys, "sweep", "sweep.toml", "--out=no", "--slurm=partition=x")
    assert (status, "nvalid partition" in errors) == (2, True)

    Path("hold-5").touch()
    out, comment = Path('it\'s "o" #1; $(touch b)'), "a; $(touch b) '\"%j #\\n\\"
    monkeypatch.setenv("SBATCH_JOB_NAME", "another")
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    sweep = start("sweep", "sweep.toml", f"--out={out}", f"--slurm=comment={comment}", "--jobs=1")
    monkeypatch.delenv("SQUEUE_PARTITION")
    wait_until(lambda: Path("held").exists() or sweep.poll() is not None)
    assert sweep.poll() is None, sweep.communicate()[0]
    assert slurm("squeue", "-htR", "-o%k") == comment
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--wrap=true")
    wait_until(lambda: "CG" in slurm("squeue", "-ho%t"))
    wait_until(lambda: "PREEMPT" in "".join(map(Path.read_text, out.glob("slurm/*.out"))))
    Path("hold-5").unlink()
    printed = sweep.communicate()[0]
    assert (sweep.returncode, "Trying again" in printed) == (0, False), printed
    assert_same_sweep(out, "local")
    assert events(run_of("001-seed0", out), "resume")
    assert not (out / "slurm").exists()
    assert not Path("b").exists()


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("-p gpu", "one of sbatch's long options"),
        ("comment=a\ntouch b", "one of sbatch's long options"),
        ("comment=a\rtouch b", "on one line"),
        ("job=mine", "needs that option for itself"),
        ("ntasks_per_node=2", "one process"),
        ("output=log", "needs that option for itself"),
        ("partition=gpu", "there is no sbatch here"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(setting, problem, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    arguments = (pipeline("sweep.seeds = 2"), "--out=out", f"--slurm={setting}")
    status, _, errors = command(capsys, "sweep", *arguments)
    assert (status, problem in errors, Path("out").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["two\nlines", "100%", "back\\slash", "a\rb"])
def test_a_folder_that_slurm_would_misread_is_refused(name, capsys):
    arguments = (pipeline("sweep.seeds = 2"), f"--out={name}", "--slurm=time=5")
    status, _, errors = command(capsys, "sweep", *arguments)
    assert (status, "choose another folder" in errors, Path(name).exists()) == (2, True, False)
