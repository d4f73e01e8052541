"""Decides which id or date the data is split by, and stops where the user has to say."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.data.input_hashes import MAX_SAMPLES
from pipetrain.data.samples import IndexedSplit
from pipetrain.data.splits.fields import (
    SplitFields,
    dataset_field,
    has_field,
    ids_in_items,
    listed_fields,
)
from pipetrain.data.splits.history import History
from pipetrain.data.splits.overlap import copy_keys, is_train_itself, sharing_a_key
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TRAIN, StoredSplits
from pipetrain.toolkit.split_columns import (
    SplitCandidate,
    also_in_train,
    as_series,
    find_dates,
    find_ids,
    unique_ids,
)

_SHARED = "is an id that the data's own valid or test split shares with train"


def choose_fields(
    sample_hashes: SampleHashes,
    settings: SplitSettings,
    history: History | None,
    parent: History | None,
) -> SplitFields:
    """`history` is that of a run that has begun, and `parent` that of a warm start's weights."""
    configured = SplitFields(settings.group_by, settings.time or None, is_binding=history is None)
    parts = settings.count_parts(sample_hashes.source_splits)
    # Naming either field says what the held-out samples are meant to test.
    is_settled = configured.group is not None or configured.time is not None
    holds_out = parts or len(sample_hashes.indexed) > 1
    if (
        is_settled
        or not holds_out
        or "train" not in sample_hashes.indexed
        or not Rule.SPLIT_BY_ID_OR_DATE.applies()
    ):
        return configured
    train, default = sample_hashes.indexed["train"], replace(configured, is_default=True)
    if isinstance(fields := listed_fields(train.dataset), dict):
        for name in fields:
            # Refuses a field of the wrong length, which would be skipped in silence.
            dataset_field(train, name)
    ids = (
        []
        if settings.group is False or (history and history.stored)
        else _ids(sample_hashes, parts)
    )
    # If nothing is held out of train, a date can only explain why the data's splits share ids.
    dates = [] if settings.time is False or not (parts or ids) else dates_of(train, parts)
    if dates and not parts:
        ids, dates = [replace(candidate, caveat=_SHARED) for candidate in ids], []
    earlier = history or parent
    # In next month's file an id may be unique, and still be one that was trained on.
    group = _group_of(earlier.stored, train) if earlier and settings.group is None else None
    if group is not None and (history or not (ids or dates)):
        return replace(default, group=group)
    candidates = [*ids, *dates] if settings.shuffle or not parts else _without_shuffling(ids, dates)
    if len(candidates) == 1 and candidates[0].caveat is None:
        name = candidates[0].name
        return replace(default, time=name) if dates else replace(default, group=name)
    if candidates and history is None:
        raise InputError("\n".join(_ask_user(candidates)), option="split")
    return configured


def _ids(sample_hashes: SampleHashes, parts: int) -> list[SplitCandidate]:
    """The ids whose samples would otherwise be in two splits."""
    repeating = ids_of(sample_hashes, parts)
    if repeating or len(sample_hashes.indexed) < 2:
        return [
            candidate
            for candidate in repeating
            if parts or _is_shared(sample_hashes, candidate.name)
        ]
    # Each file may number its rows separately, so unique ids are not used without asking.
    unique = unique_ids_of(sample_hashes)
    return [
        replace(candidate, caveat=_SHARED)
        for candidate in unique
        if _is_shared(sample_hashes, candidate.name)
    ]


def _is_shared(sample_hashes: SampleHashes, field: str) -> bool:
    """Whether the data's valid or test split shares this id with train, apart from copies."""
    train = _Fields.of(sample_hashes, "train")
    for name in sample_hashes.indexed.keys() - {"train"}:
        shared = also_in_train(field, train, _Fields.of(sample_hashes, name))
        if shared.any() and not is_train_itself(sample_hashes, name):
            held_out = sample_hashes.source == SPLITS.index(name)
            copies = sharing_a_key(
                copy_keys(sample_hashes), held_out, sample_hashes.source == TRAIN
            )
            if (shared & ~copies[held_out]).any():
                return True
    return False


def unique_ids_of(sample_hashes: SampleHashes) -> list[SplitCandidate]:
    return unique_ids(_Fields.of(sample_hashes, "train"))


def ids_of(sample_hashes: SampleHashes, parts: int = 2) -> list[SplitCandidate]:
    """The ids that repeat in the data's train split."""
    train = sample_hashes.indexed["train"]

    def copies() -> Any:
        hashes = sample_hashes.copies
        return None if hashes is None else hashes[sample_hashes.source == TRAIN]

    labels = (lambda: train.labels) if sample_hashes.labelled else None
    return find_ids(_Fields.of(sample_hashes, "train"), labels, parts, copies)


def dates_of(samples: IndexedSplit, parts: int = 2) -> list[SplitCandidate]:
    return find_dates(_Fields(samples), parts)


class _Fields(Mapping[str, Any]):
    """The fields that a dataset lists. Each is read only if it is asked for."""

    def __init__(self, samples: IndexedSplit, in_items: Sequence[str] = ()) -> None:
        self._samples = samples
        listed = (name for name in listed_fields(samples.dataset) if isinstance(name, str))
        self._names = [*listed, *in_items]

    @classmethod
    def of(cls, sample_hashes: SampleHashes, split: str) -> "_Fields":
        """Includes the ids among the items' keys, if the dataset is small enough to read."""
        samples = sample_hashes.indexed[split]
        is_small = len(samples.dataset) <= max(MAX_SAMPLES, len(sample_hashes.source))
        is_read = is_small and not sample_hashes.parts and sample_hashes.inputs is not None
        return cls(samples, ids_in_items(samples) if is_read else ())

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return as_series(dataset_field(self._samples, name)).iloc[self._samples.rows.numpy()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _group_of(stored: StoredSplits | None, train: IndexedSplit) -> str | int | None:
    group = None if stored is None else stored.samples.group_by
    return group if group is not None and has_field(train, group) else None


def _without_shuffling(
    ids: Sequence[SplitCandidate], dates: Sequence[SplitCandidate]
) -> list[SplitCandidate]:
    """With `shuffle = false`, a date that the rows are sorted by is the one that is meant."""
    for date in dates:
        if date.codes is not None and not date.has_gaps and (np.diff(date.codes) >= 0).all():
            return [replace(date, caveat=None)]
    caveat = "is an id whose rows lie apart, so to keep them together would undo shuffle = false"
    return [
        *(
            replace(candidate, caveat=caveat) if _is_scattered(candidate) else candidate
            for candidate in ids
        ),
        *dates,
    ]


def _is_scattered(candidate: SplitCandidate) -> bool:
    # Ids are numbered in the order in which they first occur.
    numbers = candidate.codes
    return numbers is not None and bool((np.diff(numbers[numbers >= 0]) < 0).any())


def _ask_user(candidates: Sequence[SplitCandidate]) -> Iterator[str]:
    yield (
        f"it is not clear how to split the samples: {'; '.join(map(str, candidates))}. Say so with "
        "split.time or split.group. Under [split], add one of these:"
    )
    for candidate in candidates:
        aim = f'samples with a new "{candidate.name}"'
        if candidate.key == "time":
            aim = "the latest samples" + ", and leave out those with none" * candidate.has_gaps
            aim += ", once they can be read" * (candidate.codes is None)
        yield f'  {candidate.key} = "{candidate.name}"  # hold out {aim}'
    yield "or, if the samples have nothing to do with each other:"
    yield from (f"  {key} = false" for key in sorted({candidate.key for candidate in candidates}))
