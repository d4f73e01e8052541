"""One file's rows as a dataset, which also says what each row is known by and whose it is."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.core.data import table_storage
from pipetrain.builtin.shared.sample_fields import LazyFields
from pipetrain.toolkit import is_id_name, loose_name

_DATE_NAME = re.compile(r"date|time|day|_at$", re.IGNORECASE)
# Each skipped column that the audit looks at costs a read of the file.
_MOST_READ_AGAIN = 2


class TableRows(TensorDataset):
    """The stored inputs and targets. `reading` has the options that `table` was read with."""

    def __init__(
        self,
        table: pd.DataFrame,
        inputs: Mapping[str, str],
        targets: Tensor,
        path: Path,
        reading: Mapping[str, Any],
    ) -> None:
        super().__init__(table_storage.stored_inputs(table, inputs, path), targets)
        self._parts = [
            f"{loose_name(str(each.name))} ({table_storage.kind_of(each)})"
            for each in table_storage.fields(table.head(1), inputs)
        ]
        at_hand = {
            name: table[name]
            for name in table.columns
            if is_id_name(name) or table_storage.kind_of(table[name]) == "date"
        }
        read = {loose_name(name) for name in table.columns}
        skipped = [name for name in table.attrs["headings"] if loose_name(name) not in read]
        ids, dates = list(filter(is_id_name, skipped)), list(filter(_DATE_NAME.search, skipped))
        self.sample_fields = LazyFields(
            partial(_column, path, list(table.columns), table.index, reading),
            [*ids[:_MOST_READ_AGAIN], *dates[:_MOST_READ_AGAIN]],
            at_hand,
        )

    @property
    def sample_keys(self) -> dict[str, Tensor]:
        # The first 24 bits of each number survive a trip through a spreadsheet or pandas.
        inputs, targets = self.tensors
        keys = {name: inputs[:, at, 0] for at, name in enumerate(self._parts)}
        return keys | {"target": targets[:, 0]} if targets.is_floating_point() else keys


def _column(
    path: Path, known: Sequence[str], rows: "pd.Index[Any]", reading: Mapping[str, Any], name: str
) -> "pd.Series[Any]":
    # The other columns are named, so that the same header is found.
    others = {each: "skip" for each in known if loose_name(each) != loose_name(name)}

    def read(kind: str) -> "pd.Series[Any]":
        kinds: dict[str, Any] = others | {name: kind}
        return pipetrain.read_table(path, kinds, **reading)[name].reindex(rows)

    if _DATE_NAME.search(name):
        with suppress(InputError):
            return read("auto")
    try:
        return read("category")
    except InputError as error:
        raise InputError(str(error), option="split.group") from None
