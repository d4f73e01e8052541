"""Begins a sweep in a folder or goes on with it, and closes its account however it ends."""

import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pipetrain.analysis.leaderboard import standings
from pipetrain.analysis.opening import Selection, open_trials
from pipetrain.analysis.wording import counted, listed
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.reading import LATEST, reading_as
from pipetrain.data.loading.stalls import STOP_SIGNALS
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.sweep import Sweep, load_sweep
from pipetrain.records import run_folder
from pipetrain.records.process import this_process
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.sweep import (
    BEST_FILE,
    TRIALS_FOLDER,
    Account,
    is_sweep,
    read_sweep,
    write_sweep,
)
from pipetrain.sweeps.best import write_best
from pipetrain.sweeps.display import Display
from pipetrain.sweeps.jobs import Executor
from pipetrain.sweeps.search import Search
from pipetrain.sweeps.source import Source, refuse_changes, settings_of
from pipetrain.sweeps.worker import OUTPUT_FOLDER
from pipetrain.toolkit.disk_errors import writing

_AGAIN = "Give the same command again to go on."


def run_sweep(
    pipeline: Path, overrides: Sequence[str], out: Path, make_executor: Callable[[Plan], Executor]
) -> Account:
    """After a signal the runs save, and KeyboardInterrupt or SystemExit is raised."""
    folder = out.absolute()
    with reading_as({"reading_version": _reading_version(folder)}):
        sweep = load_sweep(pipeline, overrides)
        source = Source.of(pipeline, overrides, sweep)
    run_folder.refuse_to_touch_data(out, sweep.plan.resolved)
    with run_folder.claimed(folder), writing(folder, f" What was written is intact. {_AGAIN}"):
        account = _open_account(folder, sweep, source)
        account.status, account.process, account.notes = "running", this_process(), []
        write_sweep(folder, account, with_backup=True)
        try:
            with (
                _exiting_at_signals(),
                closing(Display(account)) as display,
                closing(make_executor(sweep.plan)) as executor,
            ):
                Search(sweep, source, folder, account, executor, display).run()
            has_scores = account.winner is not None
            if has_scores and not _are_comparable(folder, account):
                account.winner = None
            if account.winner is not None:
                write_best(folder, account)
        except BaseException as error:
            account.status = "failed" if isinstance(error, Exception) else "paused"
            with suppress(OSError):
                write_sweep(folder, account, with_backup=True)
            if account.status == "paused":
                print(f"The sweep has stopped. {_AGAIN}", file=sys.stderr)
            raise
        account.status = "finished" if has_scores else "failed"
        with suppress(OSError):
            (folder / OUTPUT_FOLDER).rmdir()  # If nothing was printed.
        account.notes = list(_notes(folder, sweep, account))
        write_sweep(folder, account, with_backup=True)
    if not has_scores:
        first = account.trials[0]
        raise RunFailed(f"Every trial in {out} has failed. Trial {first.number}: {first.cause}")
    return account


def _reading_version(folder: Path) -> int:
    """A sweep that has trained goes on under the rules that it began with."""
    if is_sweep(folder) and (account := read_sweep(folder)).reading_version != LATEST:
        return account.reading_version if _has_trained(folder, account) else LATEST
    return LATEST


def _are_comparable(folder: Path, account: Account) -> bool:
    """By the records, which show what no key does, such as a model with a loss of its own."""
    if account.ranks_last_weights or len(account.trials) < 2:
        return True
    runs, _ = open_trials(folder, account)
    return not standings(Selection(runs, sweep=account)).caveats([account.monitor])


def _open_account(folder: Path, sweep: Sweep, source: Source) -> Account:
    monitor = f"{sweep.monitor.split}.{sweep.monitor.name}"
    pipeline, code = {**source.written, **settings_of(sweep, monitor)}, dict(source.code)
    if not is_sweep(folder):
        _refuse_to_overwrite(folder, has_code=bool(code))
    elif _has_trained(folder, account := read_sweep(folder)):
        refuse_changes(account.pipeline, pipeline, account.code, code)
        account.pipeline = pipeline
        return account
    else:  # Nothing is lost, and a mistake in the pipeline may have been mended.
        for run in (run for trial in account.trials for run in trial.runs):
            shutil.rmtree(folder / TRIALS_FOLDER / run.name, ignore_errors=True)
    return Account(
        monitor=monitor,
        reading_version=LATEST,
        pipeline=pipeline,
        code=code,
    )


def _refuse_to_overwrite(folder: Path, has_code: bool) -> None:
    if has_record(folder):
        raise InputError(f"{folder} holds a run; choose another folder for the sweep")
    for name in (BEST_FILE, TRIALS_FOLDER, *(["code"] if has_code else [])):
        if (folder / name).exists():
            raise InputError(f"a sweep would overwrite {folder / name}; choose another folder")


def _has_trained(folder: Path, account: Account) -> bool:
    if any(run.scores for trial in account.trials for run in trial.runs):
        return True
    # After a kill, the folder may hold runs that the account has not heard of.
    runs = filter(has_record, (folder / TRIALS_FOLDER).glob("*"))
    return any(len(read_record(run).tables["train"]) for run in runs)


def _notes(folder: Path, sweep: Sweep, account: Account) -> Iterator[str]:
    if sweep.trials and len(account.trials) < sweep.trials:
        yield f"The values allow only {counted(len(account.trials), 'different trial')}."
    crashed = [
        trial.number
        for trial in account.trials
        if trial.status == "failed" and any(run.crashed for run in trial.runs)
    ]
    if crashed:
        yield (
            f"The same command will try trial {listed(crashed)} again, in case the fault lay with "
            "the machine. The winner may then change."
        )
    if any((folder / OUTPUT_FOLDER).glob("*.txt")):
        yield f"What the runs printed, with any tracebacks, is in the sweep's {OUTPUT_FOLDER}/."


@contextmanager
def _exiting_at_signals() -> Iterator[None]:
    """As Ctrl-C does, so that the executor is closed and its runs save."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [
        each for each in STOP_SIGNALS if in_main and signal.getsignal(each) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
