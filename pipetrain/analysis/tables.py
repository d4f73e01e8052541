"""A record's tables for other tools: CSV, Parquet, and many runs in one DataFrame."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from pipetrain.analysis.options import labels, option_text, options
from pipetrain.api.errors import InputError, suggest
from pipetrain.stats.record import TABLES, columns_of
from pipetrain.stats.run import Run, open_run, record_of

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_runs(
    runs: Iterable[str | os.PathLike[str] | Run], *, table: str = "train"
) -> pd.DataFrame:
    """One table of many runs, with a `run` column and a column for each option.

    `table` is a path in stats.h5, such as "summary/valid". Options are named as for `--set`.
    """
    import pandas as pd

    if isinstance(runs, str | os.PathLike | Run):
        runs = [runs]
    opened = [run if isinstance(run, Run) else open_run(run) for run in runs]
    if not opened:
        raise InputError("read_runs was given no runs")
    frames = [pd.DataFrame(table_columns(run, table)) for run in opened]
    settings = pd.DataFrame([_cells(options(run)) for run in opened])
    # As categories, text costs a byte a row.
    texts = settings.select_dtypes(exclude=["number", "bool"]).columns
    settings = settings.astype(dict.fromkeys(texts, "category"))
    names = labels(opened)
    owner = np.repeat(np.arange(len(opened)), [len(frame) for frame in frames])
    rows = pd.concat(frames, ignore_index=True)
    run_column = pd.DataFrame({"run": pd.Categorical(names, categories=names).take(owner)})
    return pd.concat([run_column, rows, settings.take(owner).reset_index(drop=True)], axis=1)


def table_columns(run: Run, table: str) -> dict[str, Any]:
    record, name = record_of(run), table.removeprefix("/")
    if name == "events":
        events = record.events
        return {
            "step": np.array([event["step"] for event in events], np.int64),
            "time": np.array([event["time"] for event in events], np.float64),
            "kind": np.array([event["kind"] for event in events], object),
            "detail": np.array([json.dumps(event["detail"]) for event in events], object),
        }
    if name not in TABLES:
        raise InputError(f'no table is named "{table}"; {suggest(name, [*TABLES, "events"])}')
    rows = record.tables[name]
    return {column: rows[column] for column in columns_of(rows)}


def write_csv(columns: dict[str, Any], file: BinaryIO) -> None:
    import pyarrow.csv

    # A spreadsheet would run a heading that starts like a formula.
    names = [f"'{name}" if name.startswith(_FORMULA_STARTS) else name for name in columns]
    pyarrow.csv.write_csv(pyarrow.table(list(columns.values()), names=names), file)


def write_parquet(columns: dict[str, Any], file: BinaryIO) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file)


def _cells(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: option_text(value) if isinstance(value, list) else value
        for key, value in values.items()
    }
