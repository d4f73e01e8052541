"""The `table` data set: a user's spreadsheet, with a column to predict."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from pipetrain import Data


def table(
    *,
    path: Path,
    target: str,
    task: Literal["classification", "regression"] | None = None,
    valid: Path | None = None,
    test: Path | None = None,
    columns: Annotated[Sequence[str], Field(min_length=1)] | None = None,
    exclude: Sequence[str] = (),
    categories: Sequence[str] = (),
    max_categories: Annotated[int, Field(gt=0, le=100_000)] = 100,
    name_column: str | None = None,
    missing: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str = "utf-8",
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
) -> Data:
    """Rows of a CSV, TSV, Parquet or xlsx file, from which to predict the column `target`."""
    from pipetrain.builtin.core.table_data import Roles, load

    files = {"train": path, "valid": valid, "test": test}
    return load(
        {split: file for split, file in files.items() if file is not None},
        Roles(target, task, columns, exclude, categories, name_column),
        sheet,
        {
            "encoding": encoding,
            "decimal": decimal,
            "date_format": date_format,
            "missing": list(missing),
        },
        max_categories,
    )
