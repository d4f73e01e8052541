"""Finds the per-sample table of a given split and checkpoint, in a run or its evaluations."""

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
    """The per-sample table of one pass, and the weights that it was made with."""

    table: SampleTable
    split: str
    checkpoint: str
    step: int
    notes: tuple[str, ...] = ()


def find_samples(
    path: Path, record: Record, split: str | None, checkpoint: str | None
) -> SamplesOfPass | None:
    """By default the valid samples, or else the test. None if none were named and none exist."""
    if split is not None and split not in SPLITS:
        raise InputError(f'--split: there is no "{split}"; {suggest(split, SPLITS)}')
    is_default = checkpoint is None
    checkpoint = (checkpoint or default_checkpoint(record)).removesuffix(CHECKPOINT_SUFFIX)
    splits = [split] if split else ["valid", "test", "train"]
    for candidate in splits:
        if samples := find_in_record(record, candidate, checkpoint):
            return samples
    for candidate in splits:
        if samples := next(_find_in_evaluations(path, record, candidate, checkpoint), None):
            return samples
    if split is None and (is_default or checkpoint == "last"):
        return None
    sizes = record.attributes.get("data", {}).get("sizes", {})
    if split and sizes and split not in sizes:
        raise InputError(f"--split {split}: the run has only {' and '.join(sizes)}")
    if reason := record.attributes.get(ATTRIBUTE, {}).get("missing", {}).get(splits[0]):
        raise InputError(f"the {splits[0]} samples are not on record: {reason}")
    if _checkpoint_step(record, checkpoint) is None and checkpoint != "last":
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
    metadata = record.attributes.get(ATTRIBUTE, {})
    wanted_step = _checkpoint_step(record, checkpoint)
    passes = record.tables[f"summary/{split}"]["step"]
    for key in dict.fromkeys([table_key(split, checkpoint), split]):
        step, rows = record.samples.get(key, (0, None))
        # The table with `visits` averages over many weights. Extending a run drops its last passes.
        if rows is None or "visits" in columns_of(rows) or step not in passes:
            continue
        table = SampleTable(rows, metadata)
        if "checkpoint" in record.attributes:  # The record is from `pipetrain evaluate`.
            evaluated = PureWindowsPath(record.attributes["checkpoint"]).stem
            if checkpoint in ("last", evaluated):
                return SamplesOfPass(table, split, evaluated, step)
        elif checkpoint == "last":
            if split == "test" and step < record.attributes.get("progress", {}).get("step", 0):
                continue  # The test used the best weights.
            is_behind = max(wanted_step or 0, passes[-1]) > step
            note = f"The run has trained further since this pass, at step {step:,}."
            return SamplesOfPass(table, split, checkpoint, step, (note,) if is_behind else ())
        elif step == wanted_step:
            return SamplesOfPass(table, split, checkpoint, step)
    return None


def _checkpoint_step(record: Record, checkpoint: str) -> int | None:
    if checkpoint == "best" and (weights := run_weights(record)).is_best:
        return weights.step
    number = checkpoint.removeprefix("step-")
    return int(number) if number.isdecimal() else kept_checkpoints(record).get(checkpoint)


def _find_in_evaluations(
    path: Path, record: Record, split: str, checkpoint: str
) -> Iterator[SamplesOfPass]:
    """Tables from `pipetrain evaluate`, on the same data and with the checkpoint's current step."""
    fingerprint = record.attributes.get("data_fingerprint")
    for folder in sorted((path / EVALUATIONS_FOLDER).glob(f"{split}-*")):
        with suppress(InputError):
            evaluation = read_record(folder, with_batches=False)
            samples = find_in_record(evaluation, split, checkpoint)
            is_same_data = evaluation.attributes.get("data_fingerprint") == fingerprint
            if samples and is_same_data and samples.step == _checkpoint_step(record, checkpoint):
                yield samples
