"""Compares a run's held-out scores with those of the best constant prediction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.errors.sample_table import SampleTable
from pipetrain.analysis.findings.chance import Chance, chance_of
from pipetrain.analysis.run.audit import HELD_OUT
from pipetrain.analysis.run.options import first_loss
from pipetrain.analysis.run.scores import full_epochs
from pipetrain.analysis.run.weights import selected_weights
from pipetrain.api.protocols import Rows
from pipetrain.records import builtin_names
from pipetrain.records.record import Record, columns_of
from pipetrain.records.samples import ATTRIBUTE, table_key

Result = Literal["better", "unclear", "no better"]
_RESULTS: tuple[Result, ...] = ("no better", "unclear", "better")
_MAJORITY_CLASS = "always giving the most common class"


@dataclass(frozen=True)
class Baseline:
    """Part of what `show --json` prints, so the field names are public."""

    split: str
    step: int
    measure: str
    score: float
    constant: float
    answer: str
    result: Result
    """"unclear" means a lead that is within the sampling noise."""


# A metric's chance level, the model's score, and the number of samples behind that score.
_Measurement = tuple[Chance, float, float]


def baselines(record: Record) -> list[Baseline]:
    """From the per-sample tables, or else from a metric whose chance level is known."""
    step = selected_weights(record).step
    if scored := scored_splits(record):
        return [baseline for split in scored for baseline in _split_baselines(record, split, step)]
    steps = full_epochs(record)["step"].tolist()
    return _split_baselines(record, "train", step if step in steps else steps[-1]) if steps else []


def scored_splits(record: Record) -> list[str]:
    """The held-out splits on which the run's selected weights have a score."""
    splits = {name.partition(".")[0] for name in selected_weights(record).metrics}
    return [split for split in HELD_OUT if split in splits]


def results_by_split(compared: Sequence[Baseline]) -> dict[str, Result]:
    """Each split's best result, since a model that finds a rare class may lose accuracy."""
    best: dict[str, int] = {}
    for baseline in compared:
        best[baseline.split] = max(best.get(baseline.split, 0), _RESULTS.index(baseline.result))
    return {split: _RESULTS[index] for split, index in best.items()}


def _split_baselines(record: Record, split: str, step: int) -> list[Baseline]:
    passes = record.tables[f"summary/{split}"]
    # There is no such row if the best was the closing validation of a run that was extended.
    rows = passes[passes["step"] == step][-1:]
    measured = [*_measure_samples(record, split, step)] or [
        measurement for row in rows for measurement in _measure_summary(record, row)
    ]
    return [
        Baseline(
            split,
            step,
            chance.metric,
            score,
            chance.level,
            chance.guess,
            _result(chance, score, count),
        )
        for chance, score, count in measured
        if math.isfinite(score)
    ] or [baseline for row in rows for baseline in _perplexity_baselines(record, split, row)]


def _result(chance: Chance, score: float, samples: float) -> Result:
    if chance.metric == "mae":  # Judged like r2, by the share of the error that is removed.
        chance, score = replace(chance, level=0.0), 1 - score / chance.level
    if chance.is_matched_by(score, samples):
        return "no better"
    return "better" if score > chance.level + 2 * chance.error(samples) else "unclear"


def _measure_summary(record: Record, row: np.void) -> Iterator[_Measurement]:
    chance = chance_of(record)
    if chance and chance.metric in columns_of(row):
        yield chance, float(row[chance.metric]), int(row["size"])


def _perplexity_baselines(record: Record, split: str, row: np.void) -> list[Baseline]:
    level = record.task.get("chance_perplexity")
    loss = first_loss(record)
    if "perplexity" in columns_of(row):
        score = float(row["perplexity"])
    elif loss.get("use") == builtin_names.CROSS_ENTROPY_LOSS and not loss.get("label_smoothing"):
        score = float(np.exp(row["loss"]))
    else:
        return []
    if level is None or math.isnan(score):
        return []
    result: Result = "better" if score < 0.95 * level else "no better"
    answer = "always giving the tokens' frequencies"
    return [Baseline(split, int(row["step"]), "perplexity", score, level, answer, result)]


def _measure_samples(record: Record, split: str, step: int) -> Iterator[_Measurement]:
    tables = (record.samples.get(key, (None, None)) for key in (table_key(split, "best"), split))
    rows = next((rows for table_step, rows in tables if table_step == step), None)
    if rows is None or not len(rows) or "visits" in columns_of(rows):
        return
    table = SampleTable(rows, record.attributes.get(ATTRIBUTE, {}))
    sampled = record.task.get("chance_accuracy")
    if table.kind == "classes":
        names, target, prediction = table.classes
        support, right = (
            np.bincount(indices, minlength=len(names))
            for indices in (target, target[target == prediction])
        )
        yield from _measure_classes(support, right, support, len(target))
    elif table.kind == "counts":
        # Otherwise a position has several labels, and the counts lack how many have none.
        if (rows["support"].sum(1) == rows["predicted"].sum(1)).all():
            support, right = (rows[name].sum(0, dtype=float) for name in ("support", "right"))
            yield from _measure_classes(support, right, (rows["support"] > 0).sum(0), len(rows))
    elif table.kind == "labels":
        yield from _measure_labels(rows["target"], rows["prediction"])
    elif table.kind == "numbers":
        yield from _measure_numbers(rows)
    elif "accuracy" in table.columns and sampled is not None and sampled < 1:
        chance = Chance("accuracy", sampled, "always giving the most common answer")
        yield chance, float(np.nanmean(rows["accuracy"])), len(rows)


def _measure_classes(
    support: NDArray[Any], right: NDArray[Any], samples_with: NDArray[Any], samples: int
) -> Iterator[_Measurement]:
    """`support` and `right` count samples or positions, and `samples_with` each class's samples."""
    present = support > 0
    if (count := int(present.sum())) < 2:
        return
    total = support.sum()
    yield (
        Chance("accuracy", float(support.max() / total), _MAJORITY_CLASS),
        float(right.sum() / total),
        samples,
    )
    recall = float((right[present] / support[present]).mean())
    chance = Chance("balanced accuracy", 1 / count, "always giving one class")
    yield chance, recall, _effective_size(samples_with[present])


def _measure_labels(target: NDArray[Any], prediction: NDArray[Any]) -> Iterator[_Measurement]:
    """Uses balanced accuracy, since plain accuracy would pass a model that finds no label."""
    support = np.stack([(target == value).sum(0) for value in (0, 1)])
    right = np.stack([((target == value) & (prediction == value)).sum(0) for value in (0, 1)])
    if (varies := support.all(0)).any():
        support, right = support[:, varies], right[:, varies]
        chance = Chance("balanced accuracy", 0.5, "always giving the same labels")
        yield chance, float((right / support).mean()), _effective_size(support)


def _measure_numbers(rows: Rows) -> Iterator[_Measurement]:
    target, prediction = (
        rows[name].reshape(len(rows), -1).astype(float) for name in ("target", "prediction")
    )
    known = np.isfinite(target)
    varies = np.where(known, target, -np.inf).max(0) > np.where(known, target, np.inf).min(0)
    if not varies.any():
        return
    target = np.where(known, target, np.nan)[:, varies]
    errors = np.where(known[:, varies], target - prediction[:, varies], 0)
    spread = np.nansum((target - np.nanmean(target, 0)) ** 2, 0)
    r2 = float((1 - (errors**2).sum(0) / spread).mean())
    yield Chance("r2", 0.0, "always giving the mean"), r2, len(rows)
    level = float(np.nanmean(abs(target - np.nanmedian(target, 0))))
    mae = float(abs(errors).sum() / known[:, varies].sum())
    yield Chance("mae", level, "always giving the median"), mae, len(rows)


def _effective_size(support: NDArray[Any]) -> float:
    """The number of samples on which a plain share is as noisy as the mean of these recalls."""
    return float(support.size**2 / (1 / support).sum())
