"""One file's rows as a dataset, which also says what each row is known by and whose it is."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain.builtin.core.data import table_storage
from pipetrain.toolkit import loose_name


class TableRows(TensorDataset):
    """The stored inputs and targets. `reading` has the options that `table` was read with."""

    def __init__(
        self,
        table: pd.DataFrame,
        inputs: Mapping[str, str],
        targets: Tensor,
        path: Path,
        reading: Mapping[str, Any],
        not_fields: Collection[str] = (),
    ) -> None:
        super().__init__(table_storage.stored_inputs(table, inputs, path), targets)
        self._parts = [
            f"{loose_name(str(each.name))} ({table_storage.kind_of(each)})"
            for each in table_storage.fields(table.head(1), inputs)
        ]
        self.sample_fields = pipetrain.table_fields(table, path, not_fields, **reading)

    @property
    def sample_keys(self) -> dict[str, Tensor]:
        # The first 24 bits of each number survive a trip through a spreadsheet or pandas.
        inputs, targets = self.tensors
        keys = {name: inputs[:, at, 0] for at, name in enumerate(self._parts)}
        return keys | {"target": targets[:, 0]} if targets.is_floating_point() else keys
