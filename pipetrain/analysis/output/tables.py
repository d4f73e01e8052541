"""A record's tables for other tools: CSV, Parquet, and many runs in one DataFrame."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from pipetrain.analysis.comparison.leaderboard import leaderboard
from pipetrain.analysis.run.option_changes import option_changes, options_at
from pipetrain.analysis.run.options import option_text, run_labels
from pipetrain.analysis.run.weights import selected_weights
from pipetrain.analysis.selection import open_selection, tags_or_error
from pipetrain.api.errors import InputError, suggest
from pipetrain.records.record import SPLITS, TABLES, columns_of
from pipetrain.records.run import Run, record_of, sample_columns
from pipetrain.records.splits import read_splits, split_columns
from pipetrain.toolkit import escape_controls, escape_formula

if TYPE_CHECKING:
    import pandas as pd


def read_runs(
    runs: str | os.PathLike[str] | Run | Iterable[str | os.PathLike[str] | Run],
    *,
    table: str = "train",
    tags: str | Iterable[str] = (),
) -> pd.DataFrame:
    """One table of many runs, or of a sweep's, with columns that identify each row's run.

    `table` is a path in stats.h5, such as "summary/valid". The columns added are `run`, `group`,
    `status`, `in_mean`, `weights_step`, `data_fingerprint`, `tags`, `note` and one for each option,
    named as for `--set`, with its value at the row's step. Only runs with all the `tags` are read.
    A damaged run is left out, with a warning.
    """
    import pandas as pd

    if isinstance(runs, str | os.PathLike | Run):
        runs = [runs]
    selection = open_selection(runs, [tags] if isinstance(tags, str) else list(tags))
    opened = selection.runs
    for problem in selection.unreadable.values():
        warnings.warn(escape_controls(f"Left out {problem}"), stacklevel=2)
    if not opened:
        raise InputError("read_runs was given no runs")
    frames = [pd.DataFrame(table_columns(run, table)) for run in opened]
    names = run_labels(opened)
    membership = {
        member.name: {"group": group.name, "in_mean": member.score is not None}
        for group in leaderboard(selection).groups
        for member in group.members
    }
    cells: list[dict[str, Any]] = []
    row_cells = []
    for name, run, frame in zip(names, opened, frames, strict=True):
        record = record_of(run)
        shared = membership[name] | _run_cells(run)
        # One row of cells for each span between option changes. A table without a step column
        # gets the options of the selected weights.
        ends = sorted({change.step for change in option_changes(record)})
        steps = frame["step"] if "step" in frame else [shared["weights_step"]] * len(frame)
        row_cells.append(len(cells) + np.searchsorted(ends, np.asarray(steps)))
        cells += [shared | _as_cells(options_at(record, end)) for end in [*ends, math.inf]]
    settings = pd.DataFrame(cells)
    # As categories, text costs a byte a row.
    texts = settings.select_dtypes(exclude=["number", "bool"]).columns
    settings = settings.astype(dict.fromkeys(texts, "category"))
    row_runs = np.repeat(np.arange(len(opened)), [len(frame) for frame in frames])
    settings = settings.take(np.concatenate(row_cells)).reset_index(drop=True)
    rows = pd.concat(frames, ignore_index=True)
    # A metric that is named "group" or "status" keeps its name.
    settings = settings.drop(columns=rows.columns, errors="ignore")
    run_column = pd.DataFrame({"run": pd.Categorical(names, categories=names).take(row_runs)})
    return pd.concat([run_column, rows, settings], axis=1)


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
    if name == "splits":
        return split_columns(read_splits(run.folder, record.attributes.get("run_id", "")).samples)
    if name.startswith("samples/"):
        return _sample_columns(run, name.removeprefix("samples/"))
    if name not in TABLES:
        hint = suggest(
            name, [*TABLES, "events", "splits", *(f"samples/{split}" for split in SPLITS)]
        )
        raise InputError(f'no table is named "{table}"; {hint}')
    rows = record.tables[name]
    return {column: rows[column] for column in columns_of(rows)}


def _sample_columns(run: Run, key: str) -> dict[str, Any]:
    tables = sample_columns(run)
    if key == "test" and not len(record_of(run).tables["summary/test"]):
        return {}  # Of a sweep, only the winner has test scores.
    if key not in tables:
        raise InputError(f'{run.name} has no "samples/{key}"; `pipetrain errors` says why')
    return tables[key]


def write_csv(columns: dict[str, Any], file: BinaryIO) -> None:
    import pyarrow.csv

    cells = [
        list(map(escape_formula, values)) if values.dtype == object else values
        for values in columns.values()
    ]
    pyarrow.csv.write_csv(pyarrow.table(cells, names=list(map(escape_formula, columns))), file)


def write_parquet(columns: dict[str, Any], file: BinaryIO) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file)


def _run_cells(run: Run) -> dict[str, Any]:
    fingerprint = run.attributes.get("data_fingerprint")
    tagged = tags_or_error(run)
    values = {"weights_step": selected_weights(record_of(run)).step, "status": run.status}
    return values | {
        "data_fingerprint": fingerprint,
        "tags": ", ".join(tagged.tags),
        "note": tagged.note,
    }


def _as_cells(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: option_text(value) if isinstance(value, list) else value
        for key, value in values.items()
    }
