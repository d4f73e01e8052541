"""A run's metrics over its passes, under names such as "valid.loss"."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.run.options import flat_options
from pipetrain.api.errors import InputError, suggest
from pipetrain.api.protocols import Rows
from pipetrain.records import builtin_names
from pipetrain.records.record import FIXED_COLUMNS, SPLITS, Record, columns_of, is_timing


@dataclass(frozen=True)
class Score:
    """One metric's final and best values. There is no best if its direction is unknown."""

    final: float
    final_step: int
    higher_is_better: bool | None
    best: float | None
    best_step: int | None


def scores(record: Record) -> dict[str, Score]:
    directions = (
        builtin_names.HIGHER_IS_BETTER
        | _stated_directions(record)
        | record.attributes.get("directions", {})
    )
    by_name = {}
    for split in SPLITS:
        passes = record.tables[f"summary/{split}"]
        for name in _metric_columns(record, split, passes):
            higher = directions.get(name, False if is_loss(name) else None)
            by_name[f"{split}.{name}"] = _score(passes, name, higher)
    return by_name


def resolve_metric(
    wanted: str | None, runs: Sequence[Mapping[str, Score]]
) -> tuple[str | None, bool | None]:
    """The full name of the metric to sort by, by default the loss, and whether higher is better."""
    short = wanted or "loss"
    for name in (short, f"valid.{short}", f"train.{short}", f"test.{short}"):
        if directions := [run[name].higher_is_better for run in runs if name in run]:
            return name, next((higher for higher in directions if higher is not None), None)
    if wanted is None:
        return None, None
    known = list(dict.fromkeys(name for run in runs for name in run))
    raise InputError(f'--sort: no run has the metric "{wanted}"; {suggest(wanted, known)}')


def describe_direction(higher_is_better: bool | None) -> str:
    if higher_is_better is None:
        return "lowest first, since nothing says which way is better"
    return "highest first" if higher_is_better else "lowest first"


def history(record: Record, metric: str) -> dict[int, float]:
    """A metric's value in each pass, by step. It is empty if the run lacks the metric."""
    split, _, name = metric.partition(".")
    passes = record.tables[f"summary/{split}"]
    if name not in _metric_columns(record, split, passes):
        return {}
    return dict(zip(passes["step"].tolist(), passes[name].tolist(), strict=True))


def scores_at(record: Record, step: int) -> dict[str, float]:
    """Every metric that was measured at this step, and so with the same weights."""
    by_name: dict[str, float] = {}
    for split in SPLITS:
        passes = record.tables[f"summary/{split}"]
        passes = passes[passes["step"] == step]
        by_name |= {
            f"{split}.{name}": float(passes[name][-1])
            for name in _metric_columns(record, split, passes)
        }
    return by_name


def full_epochs(record: Record) -> Rows:
    """The training summaries, without a closing one that has too few samples to judge by."""
    epochs = record.tables["summary/train"]
    is_full: NDArray[np.bool_] = epochs["size"] * 2 >= epochs["size"].max(initial=0)
    return epochs[is_full]


def sorted_by_split(metrics: Iterable[str]) -> list[str]:
    return sorted(metrics, key=lambda name: SPLITS.index(name.partition(".")[0]))


def is_metric(column: str) -> bool:
    if column in FIXED_COLUMNS:
        return column in ("loss", "accuracy")
    return not (is_timing(column) or is_learning_rate(column))


def is_learning_rate(column: str) -> bool:
    return column == "lr" or column.startswith("lr_")


def is_loss(column: str) -> bool:
    return column == "loss" or column.startswith("loss_")


def _metric_columns(record: Record, split: str, passes: Rows) -> list[str]:
    if not len(passes):
        return []
    is_left_out = {
        "loss": record.attributes.get(f"{split}_has_no_loss"),
        "tokens": record.attributes.get("counts_tokens"),
    }
    return [name for name in columns_of(passes) if is_metric(name) and not is_left_out.get(name)]


def _stated_directions(record: Record) -> dict[str, bool]:
    """The directions that the pipeline states, as in monitor = "max score"."""
    stated = {}
    monitors = (value for key, value in flat_options(record).items() if key.endswith(".monitor"))
    for value in monitors:
        for text in value if isinstance(value, list) else [value]:
            if str(text).startswith(("max ", "min ")):
                stated[text.split()[-1].rpartition(".")[2]] = text.startswith("max")
    return stated


def _score(passes: Rows, name: str, higher: bool | None) -> Score:
    final = float(passes[name][-1]), int(passes["step"][-1])
    finite = passes[np.isfinite(passes[name])]
    if higher is None or not len(finite):
        return Score(*final, higher, None, None)
    best = finite[finite[name].argmax() if higher else finite[name].argmin()]
    return Score(*final, higher, float(best[name]), int(best["step"]))
