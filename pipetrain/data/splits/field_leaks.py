"""Finds the ids that held-out splits share with train, and the dates that precede train's.

Those remain only in the data's own valid and test splits, and where `[split]` allows them.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError, first_few
from pipetrain.data.splits.assignment import Assignment
from pipetrain.data.splits.fields import dataset_field, field_times, has_field, listed_fields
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
    holds_out_from_train = bool((split[sample_hashes.source == TRAIN] > TRAIN).any())
    has_source_splits = bool((split[sample_hashes.source > TRAIN] > TRAIN).any())
    ids: list[str | int] = [candidate.name for candidate in ids_of(sample_hashes)]
    if has_source_splits:
        ids += [
            candidate.name
            for candidate in unique_ids_of(sample_hashes)
            if candidate.name not in ids
        ]
        ids += [group] if group is not None and group not in ids else []
    # A split by groups tests new groups, and not the future.
    dates = [] if time is None else [time]
    if group is None and time is None:
        dates = [candidate.name for candidate in dates_of(sample_hashes.indexed["train"])]
    shared, earlier = {}, {}
    # The data's own valid or test split may lack a column that the run does not use.
    for field in ids:
        if leaks := _shared_ids(assignment, field):
            shared[str(field)] = leaks
    if has_source_splits and settings.time is not False:
        earlier = {
            name: counts for name in dates if (counts := dict(_earlier_dates(assignment, name)))
        }
    return {
        "split_by": {"group": group, "time": time} if holds_out_from_train else None,
        "shared_ids": shared,
        "shuffled_dates": dates
        if holds_out_from_train and settings.shuffle and time is None
        else [],
        "earlier_dates": earlier,
    }


def describe(report: Mapping[str, Any]) -> Iterator[str]:
    for name, splits in report.get("shared_ids", {}).items():
        for split, leak in splits.items():
            cause = "[split] allows that" if leak["carved"] else "The data's own splits share them"
            yield (
                f'{leak["count"]:,} of the {split} samples have a "{name}" that is also in train, '
                f"such as {', '.join(leak['examples'])}. {cause}, so the scores do not show how "
                "the model does on a new one."
            )
    if dates := report.get("shuffled_dates"):
        yield (
            f"The rows have a date ({first_few(dates, _EXAMPLES)}) and are split at random, so the "
            "scores do not show how the model does on later rows."
        )
    for name, splits in report.get("earlier_dates", {}).items():
        for split, count in splits.items():
            yield (
                f'{count:,} of the data\'s own {split} samples are no later by "{name}" than the '
                "last of train, so the scores do not show how the model does on later rows."
            )


def _shared_ids(assignment: Assignment, name: str | int) -> dict[str, Any]:
    sample_hashes, split = assignment.sample_hashes, assignment.split
    texts: list[str] = []
    parts = []
    for samples in sample_hashes.indexed.values():
        parts.append(np.full(len(samples), -1))
        if name == sample_hashes.group_by or has_field(samples, name):
            with suppress(InputError):
                numbers, unique = integer_codes(dataset_field(samples, name))
                parts[-1] = np.where(numbers < 0, -1, numbers + len(texts))[samples.rows.numpy()]
                texts += unique
    # Each of the data's splits has numbered its values separately.
    same, values = integer_codes(texts)
    ids = np.append(same, -1)[np.concatenate(parts)]
    in_train = np.isin(ids, ids[split == TRAIN]) & (ids >= 0)
    leaks = {}
    for code, held_out in enumerate(SPLITS[1:], 1):
        if (leaked := in_train & (split == code)).any():
            leaks[held_out] = {
                "count": int(leaked.sum()),
                "examples": [values[number][:60] for number in np.unique(ids[leaked])[:_EXAMPLES]],
                "carved": bool((sample_hashes.source[leaked] == TRAIN).all()),
            }
    return leaks


def _earlier_dates(assignment: Assignment, name: str) -> Iterator[tuple[str, int]]:
    """For each of the data's own held-out splits, its samples that are not after all of train."""
    sample_hashes, last = assignment.sample_hashes, None
    for split, samples in sample_hashes.indexed.items():
        code = SPLITS.index(split)
        if name not in listed_fields(samples.dataset):
            continue
        # A TypeError is for dates in one file and numbers in another.
        with suppress(InputError, TypeError):
            ranks, moments = field_times(samples, name)
            ranks = ranks[(assignment.split[sample_hashes.source == code] == code) & (ranks >= 0)]
            if code == TRAIN:
                last = moments[ranks].max()
            elif count := int((moments[ranks] <= last).sum()):
                yield split, count
