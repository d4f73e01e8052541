"""Finds the table of one split under one checkpoint's weights."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from pipetrain.analysis.errors.sample_table import SampleTable
from pipetrain.analysis.run.weights import kept_checkpoints
from pipetrain.api.errors import InputError, suggest
from pipetrain.records.paths import CHECKPOINT_SUFFIX, EVALUATIONS_FOLDER
from pipetrain.records.reader import read_record
from pipetrain.records.record import SPLITS, Record, columns_of
from pipetrain.records.samples import ATTRIBUTE, table_key
from pipetrain.records.weights import run_weights
from pipetrain.toolkit.disk_errors import quoted


@dataclass(frozen=True)
class SamplesOfPass:
    table: SampleTable
    split: str
    checkpoint: str
    step: int
    notes: tuple[str, ...] = ()


def find_samples(
    path: Path, record: Record, split: str | None, checkpoint: str | None
) -> SamplesOfPass | None:
    """By default of valid, or else of test. None if nothing was asked for and neither is there."""
    if split is not None and split not in SPLITS:
        raise InputError(f'--split: there is no "{split}"; {suggest(split, SPLITS)}')
    is_default = checkpoint is None
    checkpoint = (checkpoint or default_checkpoint(record)).removesuffix(CHECKPOINT_SUFFIX)
    splits = [split] if split else ["valid", "test", "train"]
    for each in splits:
        if found := find_in_record(record, each, checkpoint):
            return found
    for each in splits:
        if found := next(_evaluated(path, record, each, checkpoint), None):
            return found
    if split is None and (is_default or checkpoint == "last"):
        return None
    sizes = record.attributes.get("data", {}).get("sizes", {})
    if split and sizes and split not in sizes:
        raise InputError(f"--split {split}: the run has only {' and '.join(sizes)}")
    if why := record.attributes.get(ATTRIBUTE, {}).get("missing", {}).get(splits[0]):
        raise InputError(f"the {splits[0]} samples are not on record: {why}")
    if _step_of(record, checkpoint) is None and checkpoint != "last":
        hint = suggest(checkpoint, kept_checkpoints(record))
        raise InputError(f'--checkpoint: the run has no "{checkpoint}"; {hint}')
    options = f"--split {splits[0]} --checkpoint {quoted(Path(checkpoint))}"
    command = f"pipetrain evaluate {quoted(path)} {options}"
    raise InputError(
        f"the {checkpoint} weights have no record of the {splits[0]} samples. To make one, and "
        f"then give this command again: {command}"
    )


def default_checkpoint(record: Record) -> str:
    return "best" if run_weights(record).is_best else "last"


def find_in_record(record: Record, split: str, checkpoint: str) -> SamplesOfPass | None:
    about, wanted = record.attributes.get(ATTRIBUTE, {}), _step_of(record, checkpoint)
    passes = record.tables[f"summary/{split}"]["step"]
    for key in dict.fromkeys([table_key(split, checkpoint), split]):
        step, rows = record.samples.get(key, (0, None))
        # Training's own table is of no one set of weights. A run made longer drops its last passes.
        if rows is None or "visits" in columns_of(rows) or step not in passes:
            continue
        if "checkpoint" in record.attributes:  # It is the record of one evaluation.
            own = PureWindowsPath(record.attributes["checkpoint"]).stem
            if checkpoint in ("last", own):
                return SamplesOfPass(SampleTable(rows, about), split, own, step)
        elif checkpoint == "last":
            if split == "test" and step < record.attributes.get("progress", {}).get("step", 0):
                continue  # It is of the best weights.
            is_behind = max(wanted or 0, passes[-1]) > step
            note = f"The run has trained on since this pass, at step {step:,}."
            return SamplesOfPass(
                SampleTable(rows, about), split, checkpoint, step, (note,) * bool(is_behind)
            )
        elif step == wanted:
            return SamplesOfPass(SampleTable(rows, about), split, checkpoint, step)
    return None


def _step_of(record: Record, checkpoint: str) -> int | None:
    if checkpoint == "best" and (weights := run_weights(record)).is_best:
        return weights.step
    number = checkpoint.removeprefix("step-")
    return int(number) if number.isdecimal() else kept_checkpoints(record).get(checkpoint)


def _evaluated(path: Path, record: Record, split: str, checkpoint: str) -> Iterator[SamplesOfPass]:
    """By `pipetrain evaluate`, on the same data and while that checkpoint had the same step."""
    for folder in sorted((path / EVALUATIONS_FOLDER).glob(f"{split}-*")):
        with suppress(InputError):
            other = read_record(folder, with_batches=False)
            found = find_in_record(other, split, checkpoint)
            fingerprints = {each.attributes.get("data_fingerprint") for each in (record, other)}
            if found and found.step == _step_of(record, checkpoint) and len(fingerprints) == 1:
                yield found
