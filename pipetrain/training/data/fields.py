"""What the data says about each sample besides its input and target, such as whose it is."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError, suggest
from pipetrain.pipeline.settings import Position
from pipetrain.stats.splits import Hashes
from pipetrain.toolkit import hash_rows
from pipetrain.training.data.samples import Collator, IndexedSplit


def stated_fields(dataset: Any) -> Mapping[str, Any]:
    """By name, a value for each item of the dataset."""
    return getattr(dataset, "sample_fields", {})


def numbered(values: Any) -> tuple[NDArray[np.intp], list[str]]:
    """Each value's place among the different ones, or -1 if it is missing, and those as text."""
    import pandas as pd

    if isinstance(values, Tensor | np.ndarray):
        values = values.numpy(force=True) if isinstance(values, Tensor) else values
        values = values.reshape(-1) if values.size == len(values) else list(map(str, values))
    numbers, different = pd.factorize(pd.Series(values))
    return numbers, [_as_text(each) for each in different.tolist()]


def field_hashes(samples: IndexedSplit, field: Position) -> Hashes:
    """A hash of each sample's value, which is the same for 7, 7.0 and "7"."""
    numbers, different = numbered(whole_field(samples, field))
    numbers = numbers[samples.rows.numpy()]
    if len(missing := np.flatnonzero(numbers < 0)):
        raise InputError(
            f'{len(missing):,} sample(s) have no "{field}", such as '
            f"{samples.name(int(samples.rows[missing[0]]))}; give each its group",
            option="split.group",
        )
    hashes: Hashes = hash_rows(different)[numbers]
    return hashes


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def whole_field(samples: IndexedSplit, field: Position) -> Any:
    dataset, stated = samples.dataset, stated_fields(samples.dataset)
    values = stated.get(field, getattr(dataset, field, None)) if isinstance(field, str) else None
    if isinstance(values, Sized) and not isinstance(values, str):
        if len(values) != len(dataset):
            raise InputError(
                f'the dataset has {len(values):,} values of "{field}" for {len(dataset):,} samples',
                option="split.group",
            )
        return values

    def of_item(item: Any) -> Any:
        try:
            return item[field]
        except (KeyError, IndexError, TypeError):
            known = [*stated, *map(str, item if isinstance(item, Mapping) else ())]
            hint = suggest(str(field), known) if known else "give the dataset `sample_fields`"
            raise InputError(f"the data has no {field!r}; {hint}", option="split.group") from None

    if samples.tensors is not None:
        return of_item(samples.tensors)
    # Only the items have it, so they are read through. A dataset with get_batch gives many at once.
    collator = Collator(
        collate=lambda items: Batch([of_item(item) for item in items], None, len(items)),
        adapter=lambda stacked: (of_item(stacked), None),
    )
    everything = replace(IndexedSplit.of(dataset, collator, names=()), names=None)
    return [
        each.tolist() if hasattr(each, "tolist") else each
        for batch in everything.scan()
        for each in batch.input
    ]
