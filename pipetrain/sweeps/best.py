"""`best.toml`: the winner's pipeline, with copies of its local code beside it."""

from pathlib import Path

from pipetrain.analysis.run.options import pipeline_tables
from pipetrain.api.errors import InputError
from pipetrain.api.reading import LATEST
from pipetrain.pipeline.load import dump
from pipetrain.records import run_folder
from pipetrain.records.paths import BEST_PIPELINE_FILE, TRIALS_FOLDER
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.sweep import SweepState


def write_best(folder: Path, sweep_state: SweepState) -> None:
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
