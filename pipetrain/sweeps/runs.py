"""The runs of a trial: one for each seed and fold."""

from typing import Any, Literal

from pipetrain.analysis.run.options import flatten
from pipetrain.api.monitor import Monitor
from pipetrain.pipeline.sweep.monitor import monitor_priority
from pipetrain.pipeline.sweep.settings import Sweep
from pipetrain.records.sweep import Trial, TrialRun


def new_runs(sweep: Sweep, trial: Trial, role: Literal["search", "confirm"]) -> list[TrialRun]:
    """The runs that the trial lacks. Seeds count up from run.seed, the same for all trials."""
    first = flatten(trial.options).get("run.seed", sweep.plan.run.seed)
    offsets = range(1 if sweep.halving else sweep.seeds)
    if role == "confirm":
        offsets = range(1, sweep.seeds + 1)
    count = sweep.plan.split.folds
    runs = [
        TrialRun(name=_name(trial, first + offset, fold), seed=first + offset, fold=fold, role=role)
        for offset in offsets
        for fold in (range(1, count + 1) if count else [None])
    ]
    known = {run.name for run in trial.runs}
    return [run for run in runs if run.name not in known]


def _name(trial: Trial, seed: int, fold: int | None) -> str:
    return f"{trial.number:03d}-seed{seed}" + (f"-fold{fold}" if fold else "")


def run_options(sweep: Sweep, trial: Trial, run: TrialRun) -> dict[str, Any]:
    """The overrides for one run. The number of threads is fixed, since it affects rounding."""
    options = {"run.threads": sweep.plan.run.threads or 1, **trial.options, "run.seed": run.seed}
    return options | ({"split.fold": run.fold} if run.fold else {}) | _monitor_option(sweep)


def _monitor_option(sweep: Sweep) -> dict[str, Any]:
    """Put the sweep's monitor first among the saver's, so that it also chooses best.pt."""
    if not sweep.sets_monitor:
        return {}
    monitor = sweep.monitor
    for saver in filter(monitor_priority, sweep.plan.sections["savers"].values()):
        stated = saver.options.get("monitor")
        if stated == []:  # That asks for the last weights.
            continue
        others = [
            str(other)
            for other in ([stated] if isinstance(stated, Monitor) else stated or ())
            if (other.split, other.name) != (monitor.split, monitor.name)
        ]
        return {f"{saver.key}.monitor": [str(monitor), *others] if others else str(monitor)}
    return {}
