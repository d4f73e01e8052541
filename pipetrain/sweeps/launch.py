"""Starts or resumes a sweep in a folder, and writes its final status however it ends."""

import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pipetrain.analysis.comparison.leaderboard import leaderboard
from pipetrain.analysis.formatting import join_words, pluralize
from pipetrain.analysis.run.options import pipeline_tables
from pipetrain.analysis.selection import Selection, open_trials
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.reading import LATEST, reading_as
from pipetrain.data.loading.stalls import STOP_SIGNALS
from pipetrain.pipeline.load import dump
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.sweep.load import load_sweep
from pipetrain.pipeline.sweep.settings import Sweep
from pipetrain.records import run_folder
from pipetrain.records.paths import BEST_PIPELINE_FILE, CODE_FOLDER, OUTPUT_FOLDER, TRIALS_FOLDER
from pipetrain.records.process import this_process
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.sweep import SweepState, is_sweep, read_sweep, write_sweep
from pipetrain.sweeps.display import Display
from pipetrain.sweeps.jobs import Executor
from pipetrain.sweeps.search import Search
from pipetrain.sweeps.source import Source, refuse_changes, settings_of
from pipetrain.toolkit.disk_errors import writing

_RESUME_HINT = "Give the same command again to go on."


def run_sweep(
    pipeline: Path, overrides: Sequence[str], out: Path, make_executor: Callable[[Plan], Executor]
) -> SweepState:
    """After a signal the runs save, and KeyboardInterrupt or SystemExit is raised."""
    folder = out.absolute()
    with reading_as({"reading_version": _reading_version(folder)}):
        sweep = load_sweep(pipeline, overrides)
        source = Source.of(pipeline, overrides, sweep)
    run_folder.refuse_to_touch_data(out, sweep.plan.resolved)
    with (
        run_folder.locked(folder),
        writing(folder, f" What was written is intact. {_RESUME_HINT}"),
    ):
        sweep_state = _open_sweep_state(folder, sweep, source)
        sweep_state.status, sweep_state.process, sweep_state.notes = "running", this_process(), []
        write_sweep(folder, sweep_state, with_backup=True)
        try:
            with (
                _exit_on_signals(),
                closing(Display(sweep_state)) as display,
                closing(make_executor(sweep.plan)) as executor,
            ):
                Search(sweep, source, folder, sweep_state, executor, display).run()
            has_scores = sweep_state.winner is not None
            if has_scores and not _are_comparable(folder, sweep_state):
                sweep_state.winner = None
            if sweep_state.winner is not None:
                _write_best(folder, sweep_state)
        except BaseException as error:
            sweep_state.status = "failed" if isinstance(error, Exception) else "paused"
            with suppress(OSError):
                write_sweep(folder, sweep_state, with_backup=True)
            if sweep_state.status == "paused":
                print(f"The sweep has stopped. {_RESUME_HINT}", file=sys.stderr)
            raise
        sweep_state.status = "finished" if has_scores else "failed"
        with suppress(OSError):
            (folder / OUTPUT_FOLDER).rmdir()  # If nothing was printed.
        sweep_state.notes = list(_notes(folder, sweep, sweep_state))
        write_sweep(folder, sweep_state, with_backup=True)
    if not has_scores:
        first = sweep_state.trials[0]
        raise RunFailed(f"Every trial in {out} has failed. Trial {first.number}: {first.cause}")
    return sweep_state


def _reading_version(folder: Path) -> int:
    """A sweep that has trained anything keeps the reading version that it began with."""
    if is_sweep(folder) and (sweep_state := read_sweep(folder)).reading_version != LATEST:
        return sweep_state.reading_version if _has_trained(folder, sweep_state) else LATEST
    return LATEST


def _are_comparable(folder: Path, sweep_state: SweepState) -> bool:
    """Ask the records, which show what the pipeline cannot, such as a model that adds a loss."""
    if sweep_state.ranks_last_weights or len(sweep_state.trials) < 2:
        return True
    runs, _ = open_trials(folder, sweep_state)
    return not leaderboard(Selection(runs, sweep=sweep_state)).caveats([sweep_state.monitor])


def _open_sweep_state(folder: Path, sweep: Sweep, source: Source) -> SweepState:
    monitor = f"{sweep.monitor.split}.{sweep.monitor.name}"
    pipeline, code = {**source.written, **settings_of(sweep, monitor)}, dict(source.code)
    if not is_sweep(folder):
        _refuse_to_overwrite(folder, has_code=bool(code))
    elif _has_trained(folder, sweep_state := read_sweep(folder)):
        refuse_changes(sweep_state.pipeline, pipeline, sweep_state.code, code)
        sweep_state.pipeline = pipeline
        return sweep_state
    else:  # Nothing is lost, and a mistake in the pipeline may have been fixed.
        for run in (run for trial in sweep_state.trials for run in trial.runs):
            shutil.rmtree(folder / TRIALS_FOLDER / run.name, ignore_errors=True)
    return SweepState(monitor=monitor, reading_version=LATEST, pipeline=pipeline, code=code)


def _refuse_to_overwrite(folder: Path, has_code: bool) -> None:
    if has_record(folder):
        raise InputError(f"{folder} holds a run; choose another folder for the sweep")
    for name in (BEST_PIPELINE_FILE, TRIALS_FOLDER, *([CODE_FOLDER] if has_code else [])):
        if (folder / name).exists():
            raise InputError(f"a sweep would overwrite {folder / name}; choose another folder")


def _has_trained(folder: Path, sweep_state: SweepState) -> bool:
    if any(run.scores for trial in sweep_state.trials for run in trial.runs):
        return True
    # After a kill, the folder may hold runs that sweep.json does not list yet.
    runs = filter(has_record, (folder / TRIALS_FOLDER).glob("*"))
    return any(len(read_record(run).tables["train"]) for run in runs)


def _notes(folder: Path, sweep: Sweep, sweep_state: SweepState) -> Iterator[str]:
    if sweep.trials and len(sweep_state.trials) < sweep.trials:
        yield f"The values allow only {pluralize(len(sweep_state.trials), 'different trial')}."
    crashed = [
        trial.number
        for trial in sweep_state.trials
        if trial.status == "failed" and any(run.crashed for run in trial.runs)
    ]
    if crashed:
        yield (
            f"The same command will try trial {join_words(crashed)} again, in case the fault lay "
            "with the machine. The winner may then change."
        )
    if any((folder / OUTPUT_FOLDER).glob("*.txt")):
        yield f"What the runs printed, with any tracebacks, is in the sweep's {OUTPUT_FOLDER}/."


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Raise SystemExit at a stop signal, so that the executor is closed and its runs save."""

    def raise_exit(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number for number in STOP_SIGNALS if in_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, raise_exit)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _write_best(folder: Path, sweep_state: SweepState) -> None:
    """Take the pipeline from a run's record, so that best.toml repeats that run bit for bit."""
    winner = next(trial for trial in sweep_state.trials if trial.number == sweep_state.winner)
    folds = {folder / TRIALS_FOLDER / run.name: run.fold or 0 for run in winner.runs}
    if not (runs := list(filter(has_record, folds))):
        raise InputError(
            f"trial {winner.number} has won, but its runs have gone from "
            f"{folder / TRIALS_FOLDER}, so {BEST_PIPELINE_FILE} cannot be written; put them back"
        )
    # When folds are backtests, the last fold trains on the most data, and on the newest.
    run = max(runs, key=folds.__getitem__) if _is_split_by_time(runs[0]) else runs[0]
    record = read_record(run)
    for name in record.attributes["code"]:
        run_folder.write(folder / name, (run / name).read_bytes())
    claim = f"As it stands, it repeats {run.name}"
    if sweep_state.reading_version != LATEST:
        claim = f"{run.name} was trained from it under an earlier release's defaults"
    heading = f"# Trial {winner.number}, which won the sweep. {claim}.\n\n"
    run_folder.write(
        folder / BEST_PIPELINE_FILE, (heading + dump(pipeline_tables(record))).encode()
    )


def _is_split_by_time(run: Path) -> bool:
    audits = (event["detail"] for event in read_record(run).events if event["kind"] == "audit")
    return any((audit.get("split_by") or {}).get("time") for audit in audits)
