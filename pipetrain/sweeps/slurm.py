"""Runs a sweep's jobs on a Slurm cluster, through submitit. Slurm does all of the scheduling."""

import getpass
import hashlib
import logging
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.pipeline.plan import Plan
from pipetrain.sweeps import worker
from pipetrain.sweeps.jobs import Job, Result

SLURM_FOLDER = "slurm"

_SETTING = re.compile(r"(?:--)?([a-z][a-z0-9_-]+)(?:=(.+))?")
_ONE_PROCESS = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-core")
_THE_SWEEPS_OWN = ("array", "error", "job-name", "output", "parsable", "test-only", "wait", "wrap")
_MOST_IN_AN_ARRAY = 1000  # Slurm's default limit.
_SECONDS_BETWEEN_LOOKS = 1, 20
# A network file system may show a result only after Slurm has said that its job is over.
_SECONDS_FOR_A_RESULT = 10
_SECONDS_TO_CANCEL, _SECONDS_WITHOUT_SLURM = 120, 600


def sbatch_options(settings: Sequence[str]) -> dict[str, str | bool]:
    """From the values of `--slurm`. It also checks that jobs can be submitted here."""
    options: dict[str, str | bool] = {}
    for setting in settings:
        if not (match := _SETTING.fullmatch(setting.strip())):
            raise InputError(
                f"--slurm {setting!r}: write one of sbatch's long options, as in partition=gpu"
            )
        key = match[1].replace("_", "-")
        if key in _ONE_PROCESS:
            raise InputError(f"--slurm {key}: each run of a sweep is one process; leave it out")
        if key in _THE_SWEEPS_OWN:
            raise InputError(f"--slurm {key}: the sweep needs that option for itself; leave it out")
        options[key.replace("-", "_")] = match[2] or True
    if find_spec("submitit") is None:
        raise InputError("--slurm needs submitit: pip install submitit")
    if missing := [each for each in ("sbatch", "srun", "squeue") if not shutil.which(each)]:
        raise InputError(f"--slurm: there is no {missing[0]} here; use a cluster's login node")
    return options


class SlurmExecutor:
    """Submits the jobs of each stage as an array, with at most `count` running at a time."""

    def __init__(
        self, plan: Plan, folder: Path, options: dict[str, str | bool], count: int | None = None
    ) -> None:
        import submitit

        if "%" in str(folder.absolute()):
            raise InputError(f"Slurm would take the % in {folder} for a pattern; choose another")
        self._folder, threads = folder.absolute() / SLURM_FOLDER, plan.run.threads or 1
        self._name = f"pipetrain-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:12]}"
        self._own_jobs = [f"--name={self._name}", f"--user={getpass.getuser()}"]
        self._submitter = submitit.SlurmExecutor(self._folder)
        self._submitter.update_parameters(
            job_name=self._name,
            array_parallelism=count or _MOST_IN_AN_ARRAY,
            cpus_per_task=None if "cpus_per_gpu" in options else threads,
            setup=[
                f"export {name}={shlex.quote(value)}"
                for name, value in worker.environment(threads).items()
            ],
            stderr_to_stdout=True,
            # The cluster's own defaults, in place of submitit's.
            time=None,
            wckey=None,
            signal_delay_s=0,
            additional_parameters=options,
        )
        self._answered_at = time.monotonic()
        self._cancel()  # What a killed command has left in the queue would hold the runs' folders.

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Result] | None]:
        for start in range(0, len(jobs), _MOST_IN_AN_ARRAY):
            yield from self._run_array(jobs[start : start + _MOST_IN_AN_ARRAY])

    def _run_array(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Result] | None]:
        waiting, began = dict(zip(jobs, self._submit(jobs), strict=True)), time.monotonic()
        left_queue: dict[Job, float] = {}
        while waiting:
            # Seldom once the jobs prove long, since a cluster's controller is shared.
            least, most = _SECONDS_BETWEEN_LOOKS
            for _ in range(min(max(round((time.monotonic() - began) / 30), least), most)):
                time.sleep(1)
                yield None
            queued, now = self._queued(), time.monotonic()
            for job, submitted in list(waiting.items()):
                # A pre-empted job stays in the queue, and goes on from its checkpoint by itself.
                if queued is None or submitted.job_id in queued:
                    left_queue.pop(job, None)
                    continue
                is_late = now - left_queue.setdefault(job, now) > _SECONDS_FOR_A_RESULT
                if is_late or submitted.paths.result_pickle.exists():
                    yield job, _result_of(waiting.pop(job))

    def _submit(self, jobs: Sequence[Job]) -> list[Any]:
        from submitit.core.utils import FailedJobError

        try:
            return self._submitter.map_array(_in_a_slurm_job, jobs)
        except FailedJobError as error:
            raise InputError(f"Slurm refuses the sweep's jobs: {str(error).strip()}") from None

    def _queued(self) -> set[str] | None:
        """None if Slurm does not answer. submitit would ask `sacct`, which many clusters lack."""
        command = ["squeue", *self._own_jobs, "--all", "--array", "--noheader", "--format=%i"]
        answer = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
        if answer.returncode == 0:
            self._answered_at = time.monotonic()
            return set(answer.stdout.split())
        if time.monotonic() - self._answered_at > _SECONDS_WITHOUT_SLURM:
            raise RunFailed(
                f"Slurm has stopped answering: {answer.stderr.strip()}. Give the same command "
                "again to go on."
            )
        return None

    def _cancel(self) -> None:
        """Runs that are training save first."""
        subprocess.run(["scancel", *self._own_jobs], capture_output=True, check=False)
        deadline = time.monotonic() + _SECONDS_TO_CANCEL
        while self._queued() and time.monotonic() < deadline:
            time.sleep(1)

    def close(self) -> None:
        with suppress(RunFailed):
            self._cancel()
        for leftover in (*self._folder.glob("*.sh"), *self._folder.glob("*.pkl")):
            leftover.unlink()
        with suppress(OSError):
            self._folder.rmdir()  # Unless it has the log of a job that died.


def _in_a_slurm_job(job: Job) -> Result:
    # submitit's handlers would ignore a cancellation, and stop a run without letting it save.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    logging.getLogger("submitit").setLevel(logging.ERROR)  # Or every run would seem to print.
    return worker.do_here(job)


def _result_of(submitted: Any) -> Result:
    """Of a job that has left the queue. Its log is kept only if it may explain a crash."""
    from submitit.core.utils import UncompletedJobError

    paths = submitted.paths
    result = Result("crashed", "it ended without a result")
    if paths.result_pickle.exists():
        with suppress(UncompletedJobError):
            result = submitted.result()
    for path in (paths.submitted_pickle, paths.result_pickle):
        path.unlink(missing_ok=True)
    if result.kind != "crashed":
        paths.stdout.unlink(missing_ok=True)
        return result
    log = f"; see {SLURM_FOLDER}/{paths.stdout.name}" if paths.stdout.exists() else ""
    return Result("crashed", f"Slurm job {submitted.job_id}: {result.cause}{log}")
