"""One file's rows as a dataset, with keys that identify them and fields to group them by."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain import DatasetMethods
from pipetrain.builtin.core.data.table.encoders import fields, kind_of, store_inputs
from pipetrain.toolkit import loose_name


class TableRows(TensorDataset, DatasetMethods):
    """The stored inputs and targets. `reading` has the options that `table` was read with."""

    def __init__(
        self,
        table: pd.DataFrame,
        inputs: Mapping[str, str],
        targets: Tensor,
        path: Path,
        reading: Mapping[str, Any],
        excluded_fields: Collection[str] = (),
    ) -> None:
        super().__init__(store_inputs(table, inputs, path), targets)
        self._key_names = [
            f"{loose_name(str(values.name))} ({kind_of(values)})"
            for values in fields(table.head(1), inputs)
        ]
        self.sample_fields = pipetrain.table_fields(table, path, excluded_fields, **reading)

    @property
    def sample_keys(self) -> dict[str, Tensor]:
        # The first 24 bits of each number survive a trip through a spreadsheet or pandas.
        inputs, targets = self.tensors
        keys = {name: inputs[:, index, 0] for index, name in enumerate(self._key_names)}
        return keys | {"target": targets[:, 0]} if targets.is_floating_point() else keys
