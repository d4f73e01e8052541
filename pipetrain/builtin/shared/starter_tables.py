"""What the built-in starters of `pipetrain init` have in common."""

from pathlib import Path
from typing import Any

from pipetrain import InputError

Tables = dict[str, Any]

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".parquet", ".pq")


def is_table(path: Path) -> bool:
    # Excel keeps a lock file, whose name starts with ~$, beside an open workbook.
    is_hidden = path.name.startswith((".", "~$"))
    return path.suffix.lower() in _TABLE_SUFFIXES and not is_hidden and path.is_file()


def needs_target(table: Path) -> InputError:
    return InputError(f"{table} is a table; say which column to predict with --target NAME")


def supervised(data: Tables, model: Tables, is_regression: bool = False, **loader: Any) -> Tables:
    """Twenty epochs with a fifth held out, and a scoring that suits classes or numbers."""
    scoring: Tables = {"loss": {"use": "cross_entropy"}}
    if is_regression:
        scoring = {"loss": {"use": "mse"}, "metrics": {"mae": {"use": "mae"}}}
    return {
        "run": {"length": "20 epochs"},
        "data": data,
        "split": {"valid": 0.2},
        "loader": {"batch_size": 32, **loader},
        "model": model,
        **scoring,
        "optimizer": {"use": "adamw", "lr": 0.003},
        "schedule": {"use": "one_cycle"},
    }
