"""Decides which id or date the data is split by, and stops where the user has to say."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.api.reading import reading_version
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.stats.splits import TRAIN, StoredSplits
from pipetrain.toolkit.split_columns import Candidate, as_series, find_dates, find_ids
from pipetrain.training.data.fields import SplitFields, stated_fields, whole_field
from pipetrain.training.data.history import History
from pipetrain.training.data.identity import Identity
from pipetrain.training.data.samples import IndexedSplit


def choose_fields(
    identity: Identity, settings: SplitSettings, own: History | None, parent: History | None
) -> SplitFields:
    """`own` is of a run that has begun, and `parent` of the weights that a new one starts from."""
    stated = SplitFields(settings.group_by, settings.time or None, is_binding=own is None)
    parts = settings.count_parts(identity.given)
    # To name one of the two says what the held-out samples are to test.
    is_settled = stated.group is not None or stated.time is not None
    if is_settled or not parts or "train" not in identity.indexed or reading_version() < 3:
        return stated
    train, default = identity.indexed["train"], replace(stated, is_default=True)
    if isinstance(fields := stated_fields(train.dataset), dict):
        for name in fields:
            whole_field(train, name)  # Refuses one of the wrong length, which would be passed over.
    ids = [] if settings.group is False or (own and own.stored) else ids_of(identity, parts)
    dates = [] if settings.time is False else dates_of(train, parts)
    earlier = own or parent
    # In next month's file an id may not repeat, though it repeats those that were trained on.
    group = _group_of(earlier.stored, train) if earlier and settings.group is None else None
    if group is not None and (own or not (ids or dates)):
        return replace(default, group=group)
    found = [*ids, *dates] if settings.shuffle else _in_the_datas_order(ids, dates)
    if len(found) == 1 and found[0].doubt is None:
        name = found[0].name
        return replace(default, time=name) if dates else replace(default, group=name)
    if found and own is None:
        raise InputError("\n".join(_question(found)), option="split")
    return stated


def ids_of(identity: Identity, parts: int = 2) -> list[Candidate]:
    """The ids that repeat in the data's train split."""
    train = identity.indexed["train"]

    def copies() -> Any:
        return None if identity.copies is None else identity.copies[identity.source == TRAIN]

    labels = (lambda: train.labels) if identity.labelled else None
    return find_ids(_Fields(train), labels, parts, copies)


def dates_of(samples: IndexedSplit, parts: int = 2) -> list[Candidate]:
    return find_dates(_Fields(samples), parts)


class _Fields(Mapping[str, Any]):
    """The fields that a dataset lists. Each is read only if it is asked for."""

    def __init__(self, samples: IndexedSplit) -> None:
        self._samples = samples
        self._names = [name for name in stated_fields(samples.dataset) if isinstance(name, str)]

    def __getitem__(self, name: str) -> Any:
        return as_series(whole_field(self._samples, name)).iloc[self._samples.rows.numpy()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _group_of(stored: StoredSplits | None, train: IndexedSplit) -> str | int | None:
    group = None if stored is None else stored.samples.group_by
    return group if group is not None and group in stated_fields(train.dataset) else None


def _in_the_datas_order(ids: Sequence[Candidate], dates: Sequence[Candidate]) -> list[Candidate]:
    """With `shuffle = false`, a date that the rows are sorted by is the one that is meant."""
    for each in dates:
        if each.numbers is not None and not each.has_gaps and (np.diff(each.numbers) >= 0).all():
            return [replace(each, doubt=None)]
    doubt = "is an id whose rows lie apart, so to keep them together would undo shuffle = false"
    return [*(replace(it, doubt=doubt) if _lies_apart(it) else it for it in ids), *dates]


def _lies_apart(candidate: Candidate) -> bool:
    # Ids are numbered in the order in which they first occur.
    numbers = candidate.numbers
    return numbers is not None and bool((np.diff(numbers[numbers >= 0]) < 0).any())


def _question(found: Sequence[Candidate]) -> Iterator[str]:
    yield (
        f"it is not clear how to split the samples: {'; '.join(map(str, found))}. Say so with "
        "split.time or split.group. Under [split], add one of these:"
    )
    ids = [each for each in found if each.key == "group"]
    for each in found:
        line = f'{each.key} = "{each.name}"'
        if each.key == "time":
            gaps = ", and leave out those with none" * each.has_gaps
            yield f"  {line}  # hold out the latest samples{gaps}"
        elif each.has_gaps and len(ids) == 1 and each.doubt is None:
            yield f'  time = false  # hold out samples with a new "{each.name}"'
        else:
            gaps = ", once every sample has one" * each.has_gaps
            yield f'  {line}  # hold out samples with a new "{each.name}"{gaps}'
    yield "or, if the samples have nothing to do with each other:"
    yield from (f"  {key} = false" for key in sorted({each.key for each in found}))
