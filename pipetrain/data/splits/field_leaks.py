"""What the data was split by, and the ids and dates that its splits do not respect.

Those are left only in the data's own valid and test splits, and where `[split]` has chosen so.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError, first_few
from pipetrain.data.splits.assignment import Assignment
from pipetrain.data.splits.fields import field_times, has_field, stated_fields, whole_field
from pipetrain.data.splits.split_choice import dates_of, ids_of, unique_ids_of
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TRAIN
from pipetrain.toolkit.split_columns import integer_codes

_EXAMPLES = 3


def field_leaks(assignment: Assignment, settings: SplitSettings) -> dict[str, Any]:
    """The audit's `split_by`, `shared_ids`, `shuffled_dates` and `earlier_dates`."""
    sample_hashes, split = assignment.sample_hashes, assignment.split
    if "train" not in sample_hashes.indexed or not (split > TRAIN).any():
        return {}
    group, time = sample_hashes.split_by.group, sample_hashes.split_by.time
    is_carved = bool((split[sample_hashes.source == TRAIN] > TRAIN).any())
    has_own = bool((split[sample_hashes.source > TRAIN] > TRAIN).any())
    ids: list[str | int] = [each.name for each in ids_of(sample_hashes)]
    if has_own:
        ids += [each.name for each in unique_ids_of(sample_hashes) if each.name not in ids]
        ids += [group] if group is not None and group not in ids else []
    # With groups, the question is about new groups, and not about the future.
    dates = [] if time is None else [time]
    if group is None and time is None:
        dates = [each.name for each in dates_of(sample_hashes.indexed["train"])]
    shared, earlier = {}, {}
    # The data's own valid or test split may lack a column that the run does not use.
    for field in ids:
        if found := _shared(assignment, field):
            shared[str(field)] = found
    for name in dates if has_own and settings.time is not False else ():
        if counts := dict(_earlier(assignment, name)):
            earlier[name] = counts
    return {
        "split_by": {"group": group, "time": time} if is_carved else None,
        "shared_ids": shared,
        "shuffled_dates": dates if is_carved and settings.shuffle and time is None else [],
        "earlier_dates": earlier,
    }


def describe(found: Mapping[str, Any]) -> Iterator[str]:
    for name, splits in found.get("shared_ids", {}).items():
        for split, leak in splits.items():
            cause = "[split] allows that" if leak["carved"] else "The data's own splits share them"
            yield (
                f'{leak["count"]:,} of the {split} samples have a "{name}" that is also in train, '
                f"such as {', '.join(leak['examples'])}. {cause}, so the scores do not show how "
                "the model does on a new one."
            )
    if dates := found.get("shuffled_dates"):
        yield (
            f"The rows have a date ({first_few(dates, _EXAMPLES)}) and are split at random, so the "
            "scores do not show how the model does on later rows."
        )
    for name, splits in found.get("earlier_dates", {}).items():
        for split, count in splits.items():
            yield (
                f'{count:,} of the data\'s own {split} samples are no later by "{name}" than the '
                "last of train, so the scores do not show how the model does on later rows."
            )


def _shared(assignment: Assignment, name: str | int) -> dict[str, Any]:
    sample_hashes, split = assignment.sample_hashes, assignment.split
    texts: list[str] = []
    parts = []
    for each in sample_hashes.indexed.values():
        parts.append(np.full(len(each), -1))
        if name == sample_hashes.group_by or has_field(each, name):
            with suppress(InputError):
                numbers, different = integer_codes(whole_field(each, name))
                parts[-1] = np.where(numbers < 0, -1, numbers + len(texts))[each.rows.numpy()]
                texts += different
    # Each of the data's splits has numbered its values by itself.
    same, values = integer_codes(texts)
    ids = np.append(same, -1)[np.concatenate(parts)]
    in_train = np.isin(ids, ids[split == TRAIN]) & (ids >= 0)
    found = {}
    for code, held_out in enumerate(SPLITS[1:], 1):
        if (leaked := in_train & (split == code)).any():
            found[held_out] = {
                "count": int(leaked.sum()),
                "examples": [values[each][:60] for each in np.unique(ids[leaked])[:_EXAMPLES]],
                "carved": bool((sample_hashes.source[leaked] == TRAIN).all()),
            }
    return found


def _earlier(assignment: Assignment, name: str) -> Iterator[tuple[str, int]]:
    """For each of the data's own held-out splits, its samples that are not after all of train."""
    sample_hashes, last = assignment.sample_hashes, None
    for split, samples in sample_hashes.indexed.items():
        code = SPLITS.index(split)
        if name not in stated_fields(samples.dataset):
            continue
        # A TypeError is for dates in one file and numbers in another.
        with suppress(InputError, TypeError):
            ranks, moments = field_times(samples, name)
            ranks = ranks[(assignment.split[sample_hashes.source == code] == code) & (ranks >= 0)]
            if code == TRAIN:
                last = moments[ranks].max()
            elif count := int((moments[ranks] <= last).sum()):
                yield split, count
