"""What the built-in starters of `pipetrain init` have in common."""

from pathlib import Path
from typing import Any, Literal

from pipetrain import InputError

Tables = dict[str, Any]
Score = Literal["accuracy", "f1", "mae", "iou"]
"""The metric for classification, multi-label data, regression and segmentation."""

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".parquet", ".pq")


def is_table(path: Path) -> bool:
    # Excel keeps a lock file, whose name starts with ~$, beside an open workbook.
    is_hidden = path.name.startswith((".", "~$"))
    return path.suffix.lower() in _TABLE_SUFFIXES and not is_hidden and path.is_file()


def needs_target(table: Path) -> InputError:
    return InputError(f"{table} is a table; say which column to predict with --target NAME")


def supervised(
    data: Tables,
    model: Tables,
    score: Score = "accuracy",
    split: Tables | None = None,
    **loader: Any,
) -> Tables:
    """Twenty epochs with a fifth held out. The `score` picks the best weights, and the loss."""
    metrics = {} if score == "accuracy" else {"metrics": {score: {"use": score}}}
    return {
        "run": {"length": "20 epochs"},
        "data": data,
        "split": {"valid": 0.2} | (split or {}),
        "loader": {"batch_size": 32, **loader},
        "model": model,
        "loss": {"use": {"mae": "mse", "f1": "bce"}.get(score, "cross_entropy")},
        **metrics,
        "optimizer": {"use": "adamw", "lr": 0.003},
        "schedule": {"use": "one_cycle"},
        "savers": {"checkpoint": {"monitor": score}},
    }
