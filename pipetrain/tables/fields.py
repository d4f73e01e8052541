"""`pipetrain.table_fields`: a table's columns as a dataset's `sample_fields`."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from os import PathLike
from typing import Any

import pandas as pd

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.tables.read import Kind, read_table
from pipetrain.toolkit.column_names import is_date_name, is_group_name, is_id_name, loose_name
from pipetrain.toolkit.lazy_fields import LazyFields

_MAY_BE_TIME = re.compile(r"date|time|day|_at$", re.IGNORECASE)
_MAX_EXACT_INTEGER = 2**53
_ROW_DATES = "column 1"


def table_fields(
    table: pd.DataFrame, path: str | PathLike[str], ignore: Collection[str] = (), **reading: Any
) -> Mapping[str, Any]:
    """The `sample_fields` for some rows of a table that `read_table(path, **reading)` gave.

    It lists the file's ids and dates, whether they were read or not, except the columns to
    `ignore`, such as the target. Any other column is read when it is asked for.
    """
    reader = _FieldReader(table, path, {loose_name(name) for name in ignore}, reading)
    return LazyFields(reader.field, reader.listed)


class _FieldReader:
    """Takes a field from the table where its column will do, and otherwise from the file."""

    def __init__(
        self,
        table: pd.DataFrame,
        path: str | PathLike[str],
        ignored: Collection[str],
        reading: Mapping[str, Any],
    ) -> None:
        self._path, self._read_options, self._rows = path, reading, table.index
        self._column_names = {loose_name(name): name for name in table.columns}
        # A stored run's groups are the hashes of their values as it read them.
        self._is_typed = Rule.TYPED_SAMPLE_FIELDS.applies()
        dated = {loose_name(name) for name in table.attrs["dated"]}
        self._dated = dated if self._is_typed else set()
        forms = (reading.get("like") or table.attrs.get("form", {})).get("columns", {})
        timed = [*table.attrs["timed"], *(name for name in forms if forms[name].get("time"))]
        self._timed = set(map(loose_name, timed)) if self._is_typed else set()
        self.listed: dict[str, None] = {}
        self._values: dict[str, Any] = {}
        for heading in table.attrs["headings"]:
            name = self._column_names.get(loose_name(heading), heading)
            values = table.get(name)
            if values is not None and self._is_reusable(name, values):
                self._values[name] = values
            is_date = loose_name(name) in dated or (values is not None and values.dtype.kind == "M")
            may_be_date = is_date_name(name) and (values is None or values.dtype.kind == "f")
            may_be_date = may_be_date and loose_name(name) not in self._timed
            if (is_group_name(name) or is_date or may_be_date) and loose_name(name) not in ignored:
                self.listed[name] = None
        if self._is_typed and (row_dates := table.attrs["row_dates"]):
            self.listed[_ROW_DATES] = None
            self._values[_ROW_DATES] = pd.Series(row_dates).reindex(self._rows)
        for name, form in forms.items():
            if self._is_typed and form.get("codes") and is_group_name(name):
                self._values.pop(name, None)  # 007 is to be the same id in every file.

    def field(self, name: str) -> Any:
        if name not in self._values and name in self.listed:
            # One read gives all the listed fields, unless one of them has a fault.
            with suppress(InputError):
                self._read({key: self._kind(key) for key in self.listed if key not in self._values})
        if name not in self._values:
            try:
                self._read({name: self._kind(name)})
            except InputError as error:
                if loose_name(name) in self._dated:
                    raise InputError(str(error), option="date_format") from None
                try:
                    self._read({name: "category"})
                except InputError:
                    raise InputError(str(error), option="split.group") from None
        return self._values[name]

    def _is_reusable(self, name: str, values: "pd.Series[Any]") -> bool:
        """Whether the column as the table has it can serve as a field, with no second read."""
        if values.dtype.kind == "M" or not self._is_typed:
            return values.dtype.kind == "M" or is_id_name(name)
        if values.dtype.kind == "f":
            is_exact = not (values.abs() > _MAX_EXACT_INTEGER).any()
            return (is_group_name(name) and is_exact) or self._is_parsed(name)
        return is_group_name(name) and values.dtype == "category"

    def _kind(self, name: str) -> Kind:
        if not self._is_typed:
            return "auto" if _MAY_BE_TIME.search(name) else "category"
        if is_group_name(name):
            return "category"
        return "auto" if self._is_parsed(name) else "category"

    def _is_parsed(self, name: str) -> bool:
        """Whether it holds dates or times, which are compared by value and not by spelling."""
        key = loose_name(name)
        return is_date_name(name) or key in self._dated or key in self._timed

    def _read(self, kinds: Mapping[str, Kind]) -> None:
        # The other columns are named, so that the same header is found.
        wanted = set(map(loose_name, kinds))
        others: dict[str, Kind] = {
            other: "skip" for key, other in self._column_names.items() if key not in wanted
        }
        table = read_table(self._path, others | dict(kinds), **self._read_options)
        self._values |= {name: table[name].reindex(self._rows) for name in kinds}
