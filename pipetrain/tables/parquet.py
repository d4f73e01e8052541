"""Opens Parquet files. Each cell becomes the text that a CSV of the same table would have."""

import json
from collections.abc import Collection
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.tables.headings import Header
from pipetrain.tables.sheet import Column, MixedCellsError, Sheet, as_series, refuse_if_huge


def open_parquet(path: Path, wanted: Collection[str]) -> Sheet:
    with pyarrow.parquet.ParquetFile(path) as file:
        refuse_if_huge(str(path), file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
    # pandas stores a nameless index under a name of its own.
    table = table.drop_columns(
        [name for name in table.column_names if name.startswith("__index_level_")]
    )
    header = Header.find([table.column_names], wanted)
    if header.missing:
        raise InputError(f"{path}: {header.error_message}")
    rows, fields = pd.RangeIndex(1, len(table) + 1, name="row"), list(table.schema)
    # A stored run took durations and periods for the whole numbers that hold them.
    reads_times = Rule.TIME_COLUMNS.applies()

    def column(position: int) -> Column:
        values, name = table.column(position), header.headings.names[position]
        try:
            cells = _with_times_as_text(values, fields[position]) if reads_times else values
            cells = cells.cast(pa.large_string()).fill_null("")
        except pa.ArrowException:
            raise MixedCellsError(
                f'{path}: column "{name}" holds {values.type}, where a cell should be one number, '
                "date or text; leave the column out"
            ) from None
        native = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
        return Column(str(path), name, as_series(cells, rows), native)

    type_tests = (
        pa.types.is_floating,
        pa.types.is_integer,
        pa.types.is_decimal,
        pa.types.is_nested,
    )
    typed = {
        position
        for position, field in enumerate(fields)
        if any(is_type(field.type) for is_type in type_tests) and _period(field) is None
    }
    return Sheet(str(path), header.headings, rows, column, typed=typed)


def _with_times_as_text(values: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    dtype, period = values.type, _period(field)
    if pa.types.is_timestamp(dtype) and dtype.tz:
        # It is stored in UTC. Local time needs a database of zones, which Windows may lack.
        return values.cast(pa.timestamp(dtype.unit))
    if pa.types.is_time(dtype):
        return pc.replace_substring_regex(values.cast(pa.string()), r"\.0+$", "")
    if period is None and not pa.types.is_duration(dtype):
        return values
    counts = values.cast(pa.int64())
    distinct = pc.unique(counts).drop_null()
    if period is None:
        written = pd.TimedeltaIndex(distinct.cast(dtype).to_numpy()).map(str)
    else:
        periods = pd.PeriodIndex.from_ordinals(distinct.to_numpy(), freq=period)
        # "2024Q1" would be read as a calendar quarter.
        is_fiscal = period[:2] in ("Q-", "Y-", "A-") and not period.endswith("DEC")
        written = (periods.start_time if is_fiscal else periods).astype("str")
    texts = pa.chunked_array([written.tolist()], pa.large_string())
    return texts.take(pc.index_in(counts, distinct))


def _period(field: pa.Field) -> str | None:
    """The frequency of pandas' periods. Arrow knows their type only once pandas has told it."""
    metadata = field.metadata or {}
    if isinstance(field.type, pa.ExtensionType) and field.type.extension_name == "pandas.period":
        return str(field.type.freq)
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None
