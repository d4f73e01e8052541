"""One row for each sample of a split: from one pass, or averaged over all of training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.protocols import Rows

Columns = dict[str, NDArray[Any]]

_MOST_TEXT_BYTES = 255


class SampleTable:
    """With `averages`, each float but `target` is a mean. The rest is from the latest visit."""

    def __init__(self, size: int, averages: bool) -> None:
        self.visits = np.zeros(size, np.int32)
        self._averages = averages
        self._columns: Columns = {}
        self._names: NDArray[Any] | None = None

    def add(self, positions: NDArray[np.int64], new: Columns, may_repeat: bool) -> bool:
        """Adds samples in the order of the steps. Returns False if their columns have changed."""
        if not self._columns:
            self._columns = {name: self._empty(name, values) for name, values in new.items()}
        shapes = [
            {key: array.shape[1:] for key, array in table.items()} for table in (new, self._columns)
        ]
        if shapes[0] != shapes[1]:
            return False
        np.add.at(self.visits, positions, np.int32(1))
        for name, values in new.items():
            column = self._columns[name]
            if not self._is_summed(name, values):
                if values.dtype != column.dtype:  # Text may be longer than any before.
                    column = self._columns[name] = column.astype(np.result_type(column, values))
                column[positions] = values
            elif may_repeat:
                np.add.at(column, positions, values)
            else:
                column[positions] = column.take(positions, axis=0) + values
        return True

    def _is_summed(self, name: str, values: NDArray[Any]) -> bool:
        return self._averages and values.dtype.kind == "f" and name != "target"

    def _empty(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        is_precise = self._is_summed(name, values) and values.ndim == 1
        dtype = np.dtype(np.float64) if is_precise else values.dtype
        return np.zeros((len(self.visits), *values.shape[1:]), dtype)

    def rows(self, indices: NDArray[np.int64], names: Sequence[str] | None) -> Rows:
        """A row for each sample that has been seen. `indices` are positions in `names`."""
        found: Columns = {"index": indices}
        if names is not None:
            if self._names is None:
                self._names = _as_bytes([names[index] for index in indices.tolist()])
            found["name"] = self._names
        for name, values in self._columns.items():
            if self._is_summed(name, values):
                values = (values.T / np.maximum(self.visits, 1).astype(values.dtype)).T
            found[name] = _as_bytes(values.tolist()) if values.dtype.kind == "U" else values
        if self._averages:
            _predict_from_mean_probabilities(found)
            found["visits"] = self.visits
        for name in found.keys() & {"loss", "confidence"}:
            with np.errstate(over="ignore"):
                found[name] = found[name].astype(np.float32)
        rows = np.empty(
            len(indices), [(key, array.dtype, array.shape[1:]) for key, array in found.items()]
        )
        for name, values in found.items():
            rows[name] = values
        return rows if self.visits.all() else rows[self.visits > 0]

    def state_dict(self) -> dict[str, Any]:
        return {"visits": self.visits, "columns": self._columns} if self._columns else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "visits" in state:
            self.visits = state["visits"].copy()
            self._columns = {name: values.copy() for name, values in state["columns"].items()}


def _predict_from_mean_probabilities(found: Columns) -> None:
    """The latest prediction would hide a wrong label that the model has memorised by the end."""
    if "probabilities" in found and "prediction" in found and found["prediction"].ndim == 1:
        means = found.pop("probabilities")
        found["prediction"] = means.argmax(1).astype(found["prediction"].dtype)
        found["confidence"] = np.take_along_axis(means, found["prediction"][:, None], 1)[:, 0]


def _as_bytes(texts: Sequence[object]) -> NDArray[Any]:
    """Fixed-width UTF-8. A very long text keeps its end, which in a path says the most."""
    encoded = [str(text).encode(errors="backslashreplace") for text in texts]
    limit = _MOST_TEXT_BYTES
    cut = [text if len(text) <= limit else b"..." + text[3 - limit :] for text in encoded]
    return np.array(cut, f"S{max(map(len, cut), default=1) or 1}")
