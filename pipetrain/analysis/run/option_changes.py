"""Finds the options that a score was trained under, since a resume or a fork may change them."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from pipetrain.analysis.run.options import (
    differing_values,
    flat_options,
    flatten,
    option_text,
    with_singulars,
)
from pipetrain.records.record import Record
from pipetrain.records.segments import training_segments

# These say how long and where a run trains, and what observes it, so they do not explain a score.
# A change under [data] can only be a new path to the same data.
_IGNORED_KEYS = (
    *("run.length", "run.device", "run.threads", "loader.workers"),
    *("data.", "reporters.", "savers.", "drop"),
)


class OptionChange(NamedTuple):
    """`new` holds for the steps after `step`. None stands for a key that is not set."""

    step: int
    key: str
    old: Any
    new: Any


def option_changes(record: Record) -> list[OptionChange]:
    if not record.events_of("change"):
        return []
    stages = [
        (segment.after, flatten(with_singulars(segment.pipeline)))
        for segment in training_segments(record)
    ]
    return [
        OptionChange(step, key, old, new)
        for (_, before), (step, after) in pairwise(stages)
        for key, (old, new) in differing_values([before, after]).items()
        if not key.startswith(_IGNORED_KEYS)
    ]


def options_at(record: Record, step: float) -> dict[str, Any]:
    """The options that this step was trained under."""
    later = [change for change in option_changes(record) if change.step >= step]
    options = flat_options(record) | {change.key: change.old for change in reversed(later)}
    return {key: value for key, value in options.items() if value is not None}


def option_history(record: Record, step: float = math.inf) -> dict[str, Any]:
    """The options to show beside this step's scores. A changed one reads "0.1 then 0.01"."""
    values: dict[str, list[Any]] = {}
    for change in option_changes(record):
        if change.step < step:
            values.setdefault(change.key, [change.old]).append(change.new)
    mixed = {key: " then ".join(map(option_text, series)) for key, series in values.items()}
    return options_at(record, step) | mixed


def option_change_notes(record: Record, step: int) -> Iterator[str]:
    """A sentence for each change of options, which says how it bears on this step's scores."""
    by_step: dict[int, list[str]] = {}
    for change in option_changes(record):
        old, new = (
            "unset" if value is None else option_text(value) for value in (change.old, change.new)
        )
        by_step.setdefault(change.step, []).append(f"{change.key} from {old} to {new}")
    for change_step, changes in by_step.items():
        relation = "are from before that" if step <= change_step else "depend on both settings"
        yield (
            f"Changed after step {change_step}: {', '.join(changes)}. "
            f"The scores of step {step} {relation}."
        )
