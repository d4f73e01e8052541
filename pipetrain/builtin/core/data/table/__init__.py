"""The data source `table`: CSV, TSV, Parquet and xlsx files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain import Data


def table(
    *,
    path: Path,
    target: str,
    task: Literal["classification", "regression"] | None = None,
    standardize: bool | None = None,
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
    multiline: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
    time_format: Literal["h:mm", "m:ss"] | None = None,
) -> Data:
    """Rows of a CSV, TSV, Parquet or xlsx file, from which to predict the column `target`.

    Args:
        path: The file to train on.
        target: The column to predict.
        task: By default the loss decides whether the target holds classes or numbers.
        standardize: Whether the loss gets a number's standardised value. By default it does under
            `mse`, `l1` and `huber`. Metrics and predictions are always in the target's units.
        valid: A file of validation rows, with the same columns in any order.
        test: A file of test rows, likewise.
        columns: The input columns. The default is all but the target.
        exclude: Columns to leave out.
        categories: Columns to read as categories whatever they hold, such as postcodes.
        max_categories: How many of a column's commonest categories get an input.
        name_column: The column that names the rows in predictions and records. It is not an input.
        missing: Further cell texts that mean no value in any column, such as ["-999"].
        sheet: The workbook's sheet to read. The default is the one that has the columns.
        encoding: The encoding of a text file, such as "cp1252" or "utf-16". A UTF-8 BOM overrides
            it.
        multiline: Whether a quoted cell of a text file may have several lines. By default it may,
            unless the lines look like rows. With false, a quote that encloses no cell is text.
        decimal: The decimal separator. By default it is worked out from the cells.
        date_format: How dates are written, in strptime's notation, such as "%d/%m/%Y". By default
            the order of day and month is worked out from the cells.
        time_format: What a duration or time such as 1:30 means. Times are read as seconds.
    """
    from pipetrain.builtin.core.data.table.load import ColumnRoles, load

    files = {"train": path, "valid": valid, "test": test}
    given = {split: file for split, file in files.items() if file is not None}
    roles = ColumnRoles(target, task, columns, exclude, categories, name_column, standardize)
    formats: dict[str, Any] = {"encoding": encoding, "decimal": decimal, "date_format": date_format}
    # Checkpoints hold these options, and those of a stored run lack the next two.
    later_options = {"time_format": time_format, "multiline": multiline}
    formats |= {name: value for name, value in later_options.items() if value is not None}
    return load(given, roles, sheet, {**formats, "missing": list(missing)}, max_categories)
