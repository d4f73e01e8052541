"""A sweep's state, which is stored in its `sweep.json`."""

import json
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import TypeAdapter

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.records.paths import SWEEP_BACKUP_FILE, SWEEP_FILE, TRIALS_FOLDER
from pipetrain.records.process import is_alive
from pipetrain.toolkit import atomic_write
from pipetrain.toolkit.disk_errors import quoted

SWEEP_FORMAT_VERSION = 1


@dataclass(kw_only=True)
class TrialRun:
    """One seed and fold of a trial. It is an ordinary run, in `DIR/trials/NAME` once begun."""

    name: str
    seed: int
    fold: int | None = None
    role: Literal["search", "confirm"] = "search"
    """A "confirm" run is a finalist's on a new seed, and played no part in making it one."""
    scores: list[float] = field(default_factory=list)
    """The monitor at each rung that the run has reached. A "confirm" run has only its end."""
    finished: bool = False
    """Whether it has trained to its end. Its last score then counts at every later rung."""
    cause: str | None = None
    """Why it failed, if it did."""
    crashed: bool = False
    """The cause may lie with the machine, so the next `pipetrain sweep` tries it again."""

    def score(self, rung: int) -> float | None:
        if rung < len(self.scores):
            return self.scores[rung]
        return self.scores[-1] if self.finished else None


@dataclass(kw_only=True)
class Trial:
    """One choice of the swept options."""

    number: int
    """From 1."""
    options: dict[str, Any]
    status: Literal["running", "cut", "finished", "failed"] = "running"
    """"running" until the trial is decided, and "cut" if halving left it paused at `rung`."""
    rung: int = 0
    """The rung that it is judged at, from 0. Without halving there is only one."""
    confirmed: bool = False
    """Whether it is a finalist, which is judged by its "confirm" runs alone."""
    cause: str | None = None
    runs: list[TrialRun] = field(default_factory=list)

    @property
    def judged_by(self) -> list[TrialRun]:
        return [run for run in self.runs if (run.role == "confirm") == self.confirmed]

    @property
    def scores(self) -> list[float]:
        """The scores of the runs in `judged_by`, or none until all those runs have one."""
        scores = [run.score(self.rung) for run in self.judged_by]
        known = [score for score in scores if score is not None]
        return known if len(known) == len(scores) else []

    @property
    def has_ended(self) -> bool:
        """Whether all the scores at its rung are from its runs' ends."""
        return all(run.finished and len(run.scores) <= self.rung + 1 for run in self.judged_by)

    @property
    def mean(self) -> float | None:
        return fmean(scores) if (scores := self.scores) else None


@dataclass(kw_only=True)
class SweepState:
    """All that a sweep has decided. Its runs' records hold everything else."""

    monitor: str
    """The summaries' column with its split, as in "valid.accuracy" or "valid.loss_total"."""
    reading_version: int = 2
    """The reading version of all its runs, even those that a later release begins."""
    higher_is_better: bool | None = None
    """None until a run has recorded the monitor's direction."""
    status: Literal["running", "paused", "finished", "failed", "killed"] = "running"
    rungs: list[str] = field(default_factory=list)
    """The span of each rung of halving so far. The last may lie beyond the runs' end."""
    trials: list[Trial] = field(default_factory=list)
    winner: int | None = None
    """A trial's number. A finished sweep has none if its scores cannot be compared."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the leaderboard must know."""
    pipeline: dict[str, Any] = field(default_factory=dict)
    """Each written value by its dotted key, [sweep] included, to tell if one changes."""
    code: dict[str, str] = field(default_factory=dict)
    """A digest of each local file, by its path from the pipeline's folder."""
    process: dict[str, Any] = field(default_factory=dict)

    @property
    def ranks_last_weights(self) -> bool:
        """An older sweep ranks its runs by their last weights, and not by their best."""
        return not Rule.BEST_WEIGHTS.applies(self.reading_version)

    @property
    def is_incomparable(self) -> bool:
        return self.status == "finished" and self.winner is None

    def stage_of(self, trial: Trial) -> str:
        """When a trial's score was taken. Scores of different stages are not comparable."""
        if trial.confirmed:
            return "new seeds"
        return "the end" if trial.has_ended or not self.rungs else self.rungs[trial.rung]

    def leaderboard(self) -> list[Trial]:
        return sorted(self.trials, key=self.rank_key)

    def rank_key(self, trial: Trial) -> tuple[Any, ...]:
        """Best first: by how far a trial has come, then by its mean, and then by its number."""
        mean = trial.mean
        if mean is None or trial.status == "failed":
            return (1, trial.status == "failed", trial.number)
        objective = -mean if self.higher_is_better else mean
        return (0, not trial.confirmed, -trial.rung, objective, trial.number)


def is_sweep(folder: Path) -> bool:
    has_backup = (folder / SWEEP_BACKUP_FILE).is_file() and (folder / TRIALS_FOLDER).is_dir()
    return has_backup or (folder / SWEEP_FILE).is_file()


def write_sweep(folder: Path, sweep_state: SweepState, *, with_backup: bool = False) -> None:
    content = {"format_version": SWEEP_FORMAT_VERSION, **asdict(sweep_state)}
    text = json.dumps(content, indent=1, default=str).encode()
    for name in [SWEEP_BACKUP_FILE, SWEEP_FILE] if with_backup else [SWEEP_FILE]:
        with atomic_write(folder / name) as file:
            file.write(text)


class _Damaged(InputError):
    pass


def read_sweep(folder: Path) -> SweepState:
    """The sweep may be live, killed or finished.

    The backup may lack the latest scores, which the next `sweep` reads from the runs' records.
    """
    try:
        return _read(folder / SWEEP_FILE)
    except _Damaged as damage:
        try:
            sweep_state = _read(folder / SWEEP_BACKUP_FILE)
        except InputError:
            raise InputError(
                f"{damage}. Restore an intact copy, or start the sweep again in another folder. "
                f"Its runs are intact, and can be compared with: pipetrain show "
                f"{quoted(folder / TRIALS_FOLDER)}"
            ) from None
    sweep_state.notes.append(
        f"{SWEEP_FILE} is damaged or missing, so this is from {SWEEP_BACKUP_FILE}, which may "
        "lack the latest trials. Give the sweep's command again to rebuild it from the runs."
    )
    return sweep_state


def _read(path: Path) -> SweepState:
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) > SWEEP_FORMAT_VERSION:
            raise InputError(
                f"{path}: the sweep has format {version}, and this pipetrain reads up to "
                f"{SWEEP_FORMAT_VERSION}; upgrade pipetrain"
            )
        # This ignores a later release's keys.
        sweep_state = _state_adapter().validate_python(content)
        is_running = sweep_state.status == "running"
        if is_running and not is_alive(sweep_state.process, path.stat().st_mtime):
            sweep_state.status = "killed"
    except InputError:
        raise
    except FileNotFoundError as error:
        raise _Damaged(f"{path}: {error.strerror}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _Damaged(f"{path}: this file is damaged, or was not written by a sweep") from error
    return sweep_state


@cache
def _state_adapter() -> TypeAdapter[SweepState]:
    return TypeAdapter(SweepState)
