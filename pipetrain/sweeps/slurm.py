"""Runs a sweep's jobs on a Slurm cluster, through submitit. Slurm does all of the scheduling."""

import getpass
import hashlib
import io
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.pipeline.plan import Plan
from pipetrain.records.paths import SLURM_FOLDER
from pipetrain.sweeps import sbatch, worker
from pipetrain.sweeps.jobs import Job, Result
from pipetrain.toolkit import escape_controls

_MAX_ARRAY_SIZE = 1000  # Slurm's default limit.
_POLL_SECONDS = 1, 20  # At first, and at most.
# A network file system may show a result only after Slurm has said that its job is over.
_RESULT_TIMEOUT = 10
_COMMAND_TIMEOUT, _CANCEL_TIMEOUT, _OUTAGE_TIMEOUT = 120, 120, 600
_TRIES = 3
# Refusals for which the options are not to blame: the controller is busy, or the user's queue full.
_BUSY = re.compile("timed out|temporarily|unable to contact", re.IGNORECASE)
_QUEUE_FULL = re.compile(r"Submit\w*Limit")
# srun inherits sbatch's export=NONE, and in Slurm 22.05 ignores sbatch's cpus-per-task.
_SRUN_SETUP = (
    "export SLURM_EXPORT_ENV=ALL",
    '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
)
_NO_RESULT = Result("crashed", "it ended without a result")
_RESUME_HINT = "Give the same command again to go on."


class SlurmExecutor:
    """Submits jobs as arrays, one array at a time, with at most `count` jobs running.

    All the jobs share a name, by which they are found even if sbatch's reply was lost.
    """

    def __init__(
        self, plan: Plan, folder: Path, options: sbatch.Options, count: int | None = None
    ) -> None:
        import submitit

        self._folder, threads = folder.absolute() / SLURM_FOLDER, plan.run.threads or 1
        self._name = f"pipetrain-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:12]}"
        self._job_filter = [f"--name={self._name}", f"--user={getpass.getuser()}"]
        if isinstance(clusters := options.get("clusters"), str):
            self._job_filter.append(f"--clusters={clusters}")
        self._options, self._array_size, self._has_submitted = options, _MAX_ARRAY_SIZE, False
        environment = worker.environment(threads)
        exports = [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
        self._submitter = submitit.SlurmExecutor(self._folder)
        self._submitter.update_parameters(
            job_name=self._name,
            array_parallelism=count or _MAX_ARRAY_SIZE,
            cpus_per_task=None if "cpus_per_gpu" in options else threads,
            setup=[*_SRUN_SETUP, *exports],
            stderr_to_stdout=True,
            # The cluster's own defaults, in place of submitit's.
            time=None,
            wckey=None,
            signal_delay_s=0,
            additional_parameters=sbatch.escape_for_script(options),
        )
        self._last_error = ""
        self._cancel()  # Jobs that a killed command left in the queue would lock the runs' folders.
        self._clear_folder()

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Result] | None]:
        start = 0
        while start < len(jobs):
            submitted = yield from self._submit(jobs[start : start + self._array_size])
            start += len(submitted)
            yield from self._poll(submitted)

    def _submit(self, jobs: Sequence[Job]) -> Generator[None, None, dict[Job, Any]]:
        """Submit as many of the first jobs as Slurm takes. A cluster may limit arrays or queues."""
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        started_at, tries = time.monotonic(), 0
        while True:
            try:
                with (
                    sbatch.hide_overriding_variables(self._options),
                    redirect_stderr(io.StringIO()),
                ):
                    submitted = self._submitter.map_array(_run_in_slurm_job, jobs)
            except (FailedJobError, FailedSubmissionError) as error:
                refusal = " ".join(str(error).split())
            else:
                self._has_submitted = True
                self._array_size = min(max(2 * len(jobs), self._array_size), _MAX_ARRAY_SIZE)
                return dict(zip(jobs, submitted, strict=True))
            self._cancel()  # It may have been queued all the same.
            if len(jobs) > 1 and not _BUSY.search(refusal):
                self._array_size = (len(jobs) + 1) // 2
                jobs = jobs[: self._array_size]
                continue
            tries += 1
            if self._has_submitted or _BUSY.search(refusal) or _QUEUE_FULL.search(refusal):
                if time.monotonic() - started_at > _OUTAGE_TIMEOUT:
                    raise RunFailed(
                        f"Slurm keeps refusing the sweep's jobs: {refusal}. {_RESUME_HINT}"
                    )
                if tries == 1:
                    _say(f"  Slurm takes no job for now: {refusal}. Trying again.")
            elif tries == _TRIES:
                raise InputError(f"Slurm refuses the sweep's jobs: {refusal}")
            yield from _wait(started_at)

    def _poll(self, waiting: dict[Job, Any]) -> Generator[tuple[Job, Result] | None]:
        started_at = answered_at = time.monotonic()
        left_queue: dict[Job, float] = {}
        while waiting:
            yield from _wait(started_at)
            queued = self._queued([submitted.job_id for submitted in waiting.values()])
            now = time.monotonic()
            for job, submitted in list(waiting.items()):
                # A pre-empted job stays in the queue, and goes on from its checkpoint by itself.
                if queued is not None and submitted.job_id in queued:
                    left_queue.pop(job, None)
                    continue
                result = _stored_result(submitted)
                if queued is None:  # Only a job that was stopped may still be there.
                    has_ended = result is not None and result.kind != "crashed"
                else:
                    waited = now - left_queue.setdefault(job, now)
                    has_ended = result is not None or waited > _RESULT_TIMEOUT
                if has_ended:
                    answered_at = now
                    yield job, _clean_up_job(waiting.pop(job), result)
            if queued is not None:
                answered_at = now
            elif now - answered_at > _OUTAGE_TIMEOUT:
                raise RunFailed(f"Slurm has stopped answering: {self._last_error}. {_RESUME_HINT}")

    def _queued(self, expected: Collection[str] = ()) -> set[str] | None:
        """The queued jobs' ids, or None if Slurm does not answer.

        submitit would ask `sacct`, which many clusters lack.
        """
        succeeded, lines = self._run_command(
            "squeue", "--all", "--array", "--noheader", "--format=%i"
        )
        # With --clusters, each cluster's jobs come under a heading.
        queued = set(re.findall(r"^\s*(\d\S*)", lines, re.MULTILINE))
        # An array is on one cluster, so once it is seen, it does not matter if another is down.
        return queued if succeeded or not queued.isdisjoint(expected) else None

    def _run_command(self, command: str, *arguments: str) -> tuple[bool, str]:
        """Whether a command on the sweep's jobs succeeded, and what it printed."""
        # Such variables hold a user's default filters, which could hide the jobs.
        filters = ("SQUEUE_", "SCANCEL_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
        try:
            answer = subprocess.run(
                [command, *self._job_filter, *arguments],
                env=env,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_COMMAND_TIMEOUT,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self._last_error = str(error)
            return False, ""
        if answer.returncode:
            self._last_error = " ".join(answer.stderr.split())
        return answer.returncode == 0, answer.stdout

    def _cancel(self) -> bool:
        """Cancel all the jobs, which save first. Returns whether they are known to be gone."""
        deadline, failures, is_cancelled = time.monotonic() + _CANCEL_TIMEOUT, 0, False
        while failures < _TRIES and time.monotonic() < deadline:
            is_cancelled = is_cancelled or self._run_command("scancel")[0]
            if (queued := self._queued()) == set():
                return True
            failures += queued is None or not is_cancelled
            time.sleep(1)
        return False

    def _clear_folder(self) -> None:
        for leftover in (*self._folder.glob("*.sh"), *self._folder.glob("*.pkl")):
            leftover.unlink(missing_ok=True)

    def close(self) -> None:
        if not self._cancel() and self._has_submitted:
            command = shlex.join(["scancel", *self._job_filter])
            _say(f"Slurm may still have jobs of this sweep. Cancel them with: {command}")
        self._clear_folder()
        with suppress(OSError):
            self._folder.rmdir()  # Unless it has the log of a job that died.


def _wait(started_at: float) -> Iterator[None]:
    """Sleep between polls. The interval grows with time, since the controller is shared."""
    least, most = _POLL_SECONDS
    for _ in range(min(max(round((time.monotonic() - started_at) / 30), least), most)):
        time.sleep(1)
        yield None


def _say(line: str) -> None:
    print(escape_controls(line), file=sys.stderr)


def _run_in_slurm_job(job: Job) -> Result:
    # submitit's handlers would ignore a cancellation, and stop a run without letting it save.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    logging.getLogger("submitit").setLevel(logging.ERROR)  # Or every run would seem to print.
    return worker.run_here(job)


def _stored_result(submitted: Any) -> Result | None:
    from submitit.core.utils import UncompletedJobError

    if not submitted.paths.result_pickle.exists():
        return None
    with suppress(UncompletedJobError):
        result: Result = submitted.result()
        return result
    return _NO_RESULT


def _clean_up_job(submitted: Any, result: Result | None) -> Result:
    """Delete an ended job's files, except for a log that may explain a crash."""
    paths, result = submitted.paths, result or _NO_RESULT
    for path in (paths.submitted_pickle, paths.result_pickle):
        path.unlink(missing_ok=True)
    if result.kind != "crashed":
        paths.stdout.unlink(missing_ok=True)
        return result
    log = f"; see {SLURM_FOLDER}/{paths.stdout.name}" if paths.stdout.exists() else ""
    return Result("crashed", f"Slurm job {submitted.job_id}: {result.cause}{log}")
