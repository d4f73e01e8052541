"""Leaks that the data's fields give away: an id in several splits, and dated rows in a shuffle."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError, first_few
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.stats.record import SPLITS
from pipetrain.stats.splits import TRAIN
from pipetrain.toolkit import is_id_name
from pipetrain.training.data.assignment import Assignment
from pipetrain.training.data.fields import numbered, stated_fields, whole_field

_EXAMPLES = 3


def field_leaks(assignment: Assignment, settings: SplitSettings) -> dict[str, Any]:
    """`shared_ids`: by field and split, the samples whose id is in train too. `shuffled_dates`."""
    identity, split = assignment.identity, assignment.split
    if "train" not in identity.indexed or not (split > TRAIN).any():
        return {}
    first, *others = (stated_fields(each.dataset) for each in identity.indexed.values())
    names = [name for name in first if all(name in each for each in others)]
    ids: list[str | int] = [name for name in names if is_id_name(name)]
    # What was carved keeps its groups whole, but the data's own splits may not.
    if settings.group is not None and others and settings.group not in ids:
        ids.append(settings.group)
    shared, dates = {}, []
    # A column that the run does not use may not be readable, which is no reason to stop.
    for field in ids:
        with suppress(InputError):
            if found := _shared(assignment, field):
                shared[str(field)] = found
    was_shuffled = settings.shuffle and (split[identity.source == TRAIN] > TRAIN).any()
    # With groups, the question is about new groups, and not about the future.
    for name in first if was_shuffled and settings.group is None else ():
        with suppress(InputError):
            if _holds_dates(first[name]):
                dates.append(name)
    return {"shared_ids": shared, "shuffled_dates": dates}


def in_words(found: Mapping[str, Any]) -> Iterator[str]:
    for name, splits in found.get("shared_ids", {}).items():
        for split, leak in splits.items():
            advice = (
                f'To keep each in one split, set split.group = "{name}".'
                if leak["carved"]
                else "The data's own splits share them."
            )
            yield (
                f'{leak["count"]:,} of the {split} samples have a "{name}" that is also in train, '
                f"which may flatter its scores. For example: {', '.join(leak['examples'])}. "
                + advice
            )
    if dates := found.get("shuffled_dates"):
        yield (
            f"The rows have a date ({first_few(dates, _EXAMPLES)}) and are split at random, so the "
            "model trains on later rows than it is scored on. If it is to predict the future, sort "
            "them by date and set split.shuffle = false."
        )


def _shared(assignment: Assignment, name: str | int) -> dict[str, Any]:
    identity, split = assignment.identity, assignment.split
    texts: list[str] = []
    parts = []
    for each in identity.indexed.values():
        numbers, different = numbered(whole_field(each, name))
        parts.append(np.where(numbers < 0, -1, numbers + len(texts))[each.rows.numpy()])
        texts += different
    # Each of the data's splits has numbered its values by itself.
    same, values = numbered(texts)
    ids = np.append(same, -1)[np.concatenate(parts)]
    in_train = np.isin(ids, ids[split == TRAIN]) & (ids >= 0)
    found = {}
    for code, held_out in enumerate(SPLITS[1:], 1):
        if (leaked := in_train & (split == code)).any():
            found[held_out] = {
                "count": int(leaked.sum()),
                "examples": [values[each][:60] for each in np.unique(ids[leaked])[:_EXAMPLES]],
                "carved": bool((identity.source[leaked] == TRAIN).all()),
            }
    return found


def _holds_dates(values: Any) -> bool:
    return getattr(getattr(values, "dtype", None), "kind", None) == "M"
