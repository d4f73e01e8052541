"""A sample's fields besides its input and target, such as a patient's id or a date."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from pipetrain.api.data import Batch, DatasetMethods
from pipetrain.api.errors import InputError, suggest
from pipetrain.api.members import members_of
from pipetrain.data.samples import Collator, IndexedSplit
from pipetrain.data.splits.groups import Ints
from pipetrain.pipeline.settings import Position
from pipetrain.records.splits import Hashes
from pipetrain.toolkit.column_names import is_person_name
from pipetrain.toolkit.hashing import hash_rows, mix64
from pipetrain.toolkit.split_columns import as_series, integer_codes, time_ranks

COPY_OF = "copy_of"
"""The field by which a dataset says which samples were made from one original."""


@dataclass(frozen=True)
class SplitFields:
    """The fields that the data's train split is divided by."""

    group: Position | None = None
    time: str | None = None
    is_default: bool = False
    """Whether they were found in the data, and not named in `[split]`."""
    is_binding: bool = True
    """False for a run that already has its splits, and may be evaluated on data that these cannot
    divide."""


def listed_fields(dataset: Any) -> Mapping[str, Any]:
    """By name, a value for each item of the dataset."""
    if (listed := members_of(dataset, DatasetMethods).sample_fields) is not None:
        return listed
    if type(dataset) is Subset and (inner := listed_fields(dataset.dataset)):
        indices = list(map(int, dataset.indices))
        return {name: as_series(values).iloc[indices] for name, values in inner.items()}
    joined: dict[str, list[Any]] = {}
    if type(dataset) is ConcatDataset:
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            for name, values in listed_fields(part).items():
                column = joined.setdefault(name, [None] * len(dataset))
                column[end - len(values) : end] = as_series(values).tolist()
    return joined


def ids_in_items(samples: IndexedSplit) -> list[str]:
    """For a dataset with no `sample_fields`, the keys of its items that name a person's id."""
    if samples.reads_whole_batches or listed_fields(samples.dataset):
        return []
    uncollated = Collator(collate=lambda items: Batch(items[0], None, 1))
    item = replace(samples, collator=uncollated).first().input
    if not isinstance(item, Mapping):
        return []
    named = (key for key in item if isinstance(key, str) and is_person_name(key))
    return [key for key in named if _is_one_value(item[key])]


def _is_one_value(value: Any) -> bool:
    return isinstance(value, str | int) or getattr(value, "shape", None) == ()


def has_field(samples: IndexedSplit, field: Position) -> bool:
    if field in listed_fields(samples.dataset):
        return True
    return field != COPY_OF and field in ids_in_items(samples)


def field_hashes(samples: IndexedSplit, field: Position, required: bool = True) -> Hashes:
    """A hash of each sample's value of the field, which is the same for 7, 7.0 and "7".

    A sample with no value gets a unique hash. If the field is `required`, some sample must have it.
    """
    rows = samples.rows.numpy()
    numbers, hashes = np.full(len(rows), -1), np.zeros(len(rows), np.uint64)
    if required or has_field(samples, field):
        numbers, unique = integer_codes(dataset_field(samples, field))
        numbers = numbers[rows]
        hashes = np.append(hash_rows(unique), np.uint64(0))[numbers]
    missing = np.flatnonzero(numbers < 0)
    if required and len(missing) == len(rows):
        raise InputError(f'no sample has a "{field}"', option="split.group")
    # The same position in another file is another sample.
    salt = hash_rows([f"{len(rows)} {hashes.sum()} {samples.name(int(rows[0]))}"])
    hashes[missing] = mix64(missing.astype(np.uint64) ^ salt)
    return hashes


def original_hashes(splits: Iterable[IndexedSplit]) -> Hashes | None:
    """For the samples of these splits in turn, a hash that the copies of one original share."""
    splits = list(splits)
    if not any(COPY_OF in listed_fields(split.dataset) for split in splits):
        return None
    return np.concatenate([field_hashes(split, COPY_OF, required=False) for split in splits])


def field_times(samples: IndexedSplit, field: str) -> tuple[Ints, Any]:
    """Each sample's rank in time, or -1 if it has no time, and the distinct times in order."""
    try:
        ranks, moments = time_ranks(dataset_field(samples, field))
    except InputError as error:
        raise InputError(str(error), option="split.time") from None
    if not len(moments):
        raise InputError(f'no sample has a "{field}"', option="split.time")
    return ranks[samples.rows.numpy()], moments


def dataset_field(samples: IndexedSplit, field: Position) -> Any:
    """The field's value for every item of the dataset, including those outside the split."""
    dataset, listed = samples.dataset, listed_fields(samples.dataset)
    values = listed.get(field, getattr(dataset, field, None)) if isinstance(field, str) else None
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
            known = [*listed, *map(str, item if isinstance(item, Mapping) else ())]
            hint = suggest(str(field), known) if known else "give the dataset `sample_fields`"
            raise InputError(f"the data has no {field!r}; {hint}", option="split.group") from None

    if samples.tensors is not None:
        return of_item(samples.tensors)
    if field in samples.item_fields:
        return samples.item_fields[field]
    # Only the items have the field, so all are read. A dataset with get_batch gives many at once.
    collator = Collator(
        collate=lambda items: Batch([of_item(item) for item in items], None, len(items)),
        adapter=lambda stacked: (of_item(stacked), None),
    )
    everything = replace(IndexedSplit.of(dataset, collator, names=()), names=None)
    samples.item_fields[field] = [
        value.tolist() if hasattr(value, "tolist") else value
        for batch in everything.scan()
        for value in batch.input
    ]
    return samples.item_fields[field]
