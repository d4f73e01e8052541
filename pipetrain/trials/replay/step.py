"""`replay`: one recorded step again, checked against its row and taken apart by sample."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.stats.reader import read_record
from pipetrain.stats.record import columns_of
from pipetrain.training import randomness
from pipetrain.training.building import provenance
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.launch import Location, existing_run
from pipetrain.trials.replay import samples as replay_samples
from pipetrain.trials.replay.rerun import Rerun, rerun
from pipetrain.trials.replay.samples import Sample, Scored


@dataclass(frozen=True)
class Replay:
    step: int
    epoch: int
    batch: int
    from_step: int
    checkpoint: str | None
    recorded: dict[str, float]
    replayed: dict[str, float]
    first_difference: int | None
    """The first step, of those trained again, whose losses differ from the record's."""
    reasons: list[str]
    """Why the loss is not confirmed, if it is not."""
    scored: str | None
    """Either "in_batch" or "alone"; None if the samples have no loss of their own."""
    notes: list[str]
    samples: list[Sample]

    @property
    def confirmed(self) -> bool:
        return self.first_difference is None


def replay(
    location: Location, step: int, overrides: Sequence[str] = ()
) -> tuple[Replay, Batch, DataInfo]:
    """Writes nothing in the run's folder. Also gives the batch, and what describes it."""
    folder = existing_run(location)
    record = read_record(folder)
    recorded = record.tables["train"]
    if not 1 <= step <= len(recorded):
        held = f"steps 1 to {len(recorded)}" if len(recorded) else "no steps yet"
        raise InputError(f"--step {step}: {location} has {held}")
    with tempfile.TemporaryDirectory(prefix="pipetrain-replay-") as parent, randomness.fenced():
        scratch = Path(parent, folder.name)
        scratch.mkdir()
        again = rerun(folder, record, step, overrides, scratch)
        run, row = again.run, again.rows[step - 1]
        batch = run.view.batch
        assert batch is not None
        scored, scores, notes = _score(run, batch, row)
        samples = replay_samples.describe(run, batch, row, scores)
    names = [
        name
        for name in columns_of(again.rows)
        if name.partition("_")[0] == "loss" and name in columns_of(recorded)
    ]
    difference = _first_difference(recorded[:step], again.rows[:step], names)
    result = Replay(
        step=step,
        epoch=int(row["epoch"]),
        batch=int(row["batch"]),
        from_step=again.after,
        checkpoint=again.checkpoint,
        recorded={name: float(recorded[name][step - 1]) for name in names},
        replayed={name: float(row[name]) for name in names},
        first_difference=difference,
        reasons=[] if difference is None else _reasons(folder, again, overrides),
        scored=scored,
        notes=[*notes, *_diagnosis(run, row, samples)],
        samples=samples,
    )
    return result, batch, run.view.data


def _score(run: Assembly, batch: Batch, row: np.void) -> tuple[str | None, list[Scored], list[str]]:
    if scores := replay_samples.score_in_batch(run, batch, row):
        return "in_batch", scores, []
    try:
        return "alone", replay_samples.score_alone(run, batch), []
    except Exception as error:
        note = f"The step cannot take one sample by itself ({type(error).__name__}: {error})."
        return None, [Scored(None, None)] * batch.size, [note]


def _first_difference(recorded: Rows, replayed: Rows, names: Sequence[str]) -> int | None:
    """Every step on the way counts: a NaN, or a loss that is stuck, would match by itself."""
    same = np.ones(len(recorded), bool)
    for name in names:
        if name != "loss_total":  # It follows from the others, and may have been rounded otherwise.
            same &= np.isclose(recorded[name], replayed[name], rtol=0, atol=0, equal_nan=True)
    return None if same.all() else int(same.argmin()) + 1


def _reasons(folder: Path, again: Rerun, overrides: Sequence[str]) -> list[str]:
    found = list(dict.fromkeys(_differences(folder, again)))
    if overrides:
        found.append(f"--set changed the pipeline: {', '.join(overrides)}")
    if again.checkpoint is None and (weights := again.run.plan.run.weights):
        found.append(f"the first weights come from {weights}, which may have changed")
    return found or [
        "nothing on record differs, so some component is not repeatable: it may read the clock, "
        "keep unsaved state, use an operation that is not deterministic, or read data that has "
        "changed; `pipetrain verify` looks for it"
    ]


def _differences(folder: Path, again: Rerun) -> Iterator[str]:
    for stretch in again.stretches:
        for key, now in provenance.environment(again.run).items():
            then = stretch.attributes.get(key)
            if key == "plugins":  # Those of reporters and savers are not loaded here.
                then = {name: (then or {}).get(name) for name in now}
            if then != now:
                advice = f"; try OMP_NUM_THREADS={then}" if key == "threads" else ""
                yield f"{key} was {then} and is {now} here{advice}"
        for name, digest in stretch.attributes.get("code", {}).items():
            if name in again.run.plan.code and not _digest(folder / name).startswith(digest):
                yield f"{name} has been edited since"


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _diagnosis(run: Assembly, row: np.void, samples: Sequence[Sample]) -> Iterator[str]:
    """For a loss that is not finite, and yet is not the fault of one sample."""
    if not run.recorders["train"].bad_loss:
        return
    parameters = (each for model in run.view.models.values() for each in model.parameters())
    spoilt = sum(sample.problem is not None for sample in samples)
    if row["step"] > 1 and not all(each.isfinite().all() for each in parameters):
        yield (
            "The weights were not finite before this step, so its samples are not to blame. "
            f"Replay step {row['step'] - 1}, whose update spoilt them."
        )
    elif not spoilt:
        yield "No sample is at fault by itself. Try a lower rate, or run.clip_norm."
    elif spoilt == len(samples) > 1:
        yield "Every sample fails, which points to the rate or the preprocessing and not to one."
