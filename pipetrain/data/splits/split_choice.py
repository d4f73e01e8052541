"""Decides which id or date the data is split by, and stops where the user has to say."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.data.input_hashes import MOST_SAMPLES
from pipetrain.data.samples import IndexedSplit
from pipetrain.data.splits.fields import (
    SplitFields,
    has_field,
    ids_in_items,
    stated_fields,
    whole_field,
)
from pipetrain.data.splits.history import History
from pipetrain.data.splits.overlap import is_train_itself, same_samples, sharing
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
    own: History | None,
    parent: History | None,
) -> SplitFields:
    """`own` is of a run that has begun, and `parent` of the weights that a new one starts from."""
    stated = SplitFields(settings.group_by, settings.time or None, is_binding=own is None)
    parts = settings.count_parts(sample_hashes.given)
    # To name one of the two says what the held-out samples are to test.
    is_settled = stated.group is not None or stated.time is not None
    holds_out = parts or len(sample_hashes.indexed) > 1
    if (
        is_settled
        or not holds_out
        or "train" not in sample_hashes.indexed
        or not Rule.SPLIT_BY_ID_OR_DATE.applies()
    ):
        return stated
    train, default = sample_hashes.indexed["train"], replace(stated, is_default=True)
    if isinstance(fields := stated_fields(train.dataset), dict):
        for name in fields:
            whole_field(train, name)  # Refuses one of the wrong length, which would be passed over.
    ids = [] if settings.group is False or (own and own.stored) else _ids(sample_hashes, parts)
    # Where nothing is carved, a date may only be the reason why the data's own splits share ids.
    dates = [] if settings.time is False or not (parts or ids) else dates_of(train, parts)
    if dates and not parts:
        ids, dates = [replace(each, caveat=_SHARED) for each in ids], []
    earlier = own or parent
    # In next month's file an id may not repeat, though it repeats those that were trained on.
    group = _group_of(earlier.stored, train) if earlier and settings.group is None else None
    if group is not None and (own or not (ids or dates)):
        return replace(default, group=group)
    found = [*ids, *dates] if settings.shuffle or not parts else _in_the_datas_order(ids, dates)
    if len(found) == 1 and found[0].caveat is None:
        name = found[0].name
        return replace(default, time=name) if dates else replace(default, group=name)
    if found and own is None:
        raise InputError("\n".join(_question(found)), option="split")
    return stated


def _ids(sample_hashes: SampleHashes, parts: int) -> list[SplitCandidate]:
    """Those that would otherwise be in two splits."""
    repeating = ids_of(sample_hashes, parts)
    if repeating or len(sample_hashes.indexed) < 2:
        return [each for each in repeating if parts or _is_shared(sample_hashes, each.name)]
    # Each file may number its rows by itself, so these are not used unasked.
    unique = unique_ids_of(sample_hashes)
    return [replace(it, caveat=_SHARED) for it in unique if _is_shared(sample_hashes, it.name)]


def _is_shared(sample_hashes: SampleHashes, field: str) -> bool:
    """With the data's own valid or test split, by samples that are not left out as copies."""
    train = _Fields.of(sample_hashes, "train")
    for name in sample_hashes.indexed.keys() - {"train"}:
        shared = also_in_train(field, train, _Fields.of(sample_hashes, name))
        if shared.any() and not is_train_itself(sample_hashes, name):
            held = sample_hashes.source == SPLITS.index(name)
            copies = sharing(same_samples(sample_hashes), held, sample_hashes.source == TRAIN)
            if (shared & ~copies[held]).any():
                return True
    return False


def unique_ids_of(sample_hashes: SampleHashes) -> list[SplitCandidate]:
    return unique_ids(_Fields.of(sample_hashes, "train"))


def ids_of(sample_hashes: SampleHashes, parts: int = 2) -> list[SplitCandidate]:
    """The ids that repeat in the data's train split."""
    train = sample_hashes.indexed["train"]

    def copies() -> Any:
        return (
            None
            if sample_hashes.copies is None
            else sample_hashes.copies[sample_hashes.source == TRAIN]
        )

    labels = (lambda: train.labels) if sample_hashes.labelled else None
    return find_ids(_Fields.of(sample_hashes, "train"), labels, parts, copies)


def dates_of(samples: IndexedSplit, parts: int = 2) -> list[SplitCandidate]:
    return find_dates(_Fields(samples), parts)


class _Fields(Mapping[str, Any]):
    """The fields that a dataset lists. Each is read only if it is asked for."""

    def __init__(self, samples: IndexedSplit, in_items: Sequence[str] = ()) -> None:
        self._samples = samples
        stated = (name for name in stated_fields(samples.dataset) if isinstance(name, str))
        self._names = [*stated, *in_items]

    @classmethod
    def of(cls, sample_hashes: SampleHashes, split: str) -> "_Fields":
        """With the ids among the items' keys, if the dataset is small enough to read through."""
        samples = sample_hashes.indexed[split]
        is_small = len(samples.dataset) <= max(MOST_SAMPLES, len(sample_hashes.source))
        is_read = is_small and not sample_hashes.parts and sample_hashes.inputs is not None
        return cls(samples, ids_in_items(samples) if is_read else ())

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return as_series(whole_field(self._samples, name)).iloc[self._samples.rows.numpy()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _group_of(stored: StoredSplits | None, train: IndexedSplit) -> str | int | None:
    group = None if stored is None else stored.samples.group_by
    return group if group is not None and has_field(train, group) else None


def _in_the_datas_order(
    ids: Sequence[SplitCandidate], dates: Sequence[SplitCandidate]
) -> list[SplitCandidate]:
    """With `shuffle = false`, a date that the rows are sorted by is the one that is meant."""
    for each in dates:
        if each.codes is not None and not each.has_gaps and (np.diff(each.codes) >= 0).all():
            return [replace(each, caveat=None)]
    doubt = "is an id whose rows lie apart, so to keep them together would undo shuffle = false"
    return [*(replace(it, caveat=doubt) if _lies_apart(it) else it for it in ids), *dates]


def _lies_apart(candidate: SplitCandidate) -> bool:
    # Ids are numbered in the order in which they first occur.
    numbers = candidate.codes
    return numbers is not None and bool((np.diff(numbers[numbers >= 0]) < 0).any())


def _question(found: Sequence[SplitCandidate]) -> Iterator[str]:
    yield (
        f"it is not clear how to split the samples: {'; '.join(map(str, found))}. Say so with "
        "split.time or split.group. Under [split], add one of these:"
    )
    for each in found:
        aim = f'samples with a new "{each.name}"'
        if each.key == "time":
            aim = "the latest samples" + ", and leave out those with none" * each.has_gaps
            aim += ", once they can be read" * (each.codes is None)
        yield f'  {each.key} = "{each.name}"  # hold out {aim}'
    yield "or, if the samples have nothing to do with each other:"
    yield from (f"  {key} = false" for key in sorted({each.key for each in found}))
