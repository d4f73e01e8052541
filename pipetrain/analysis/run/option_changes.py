"""Which options earned a score, since a resume or a fork may change them part-way."""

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
from pipetrain.records.stretches import stretches

# These say how long and where a run trains, and what watches it. Its data can only have moved.
_NO_CREDIT = (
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
    if not any(event["kind"] == "change" for event in record.events):
        return []
    stages = [(it.after, flatten(with_singulars(it.pipeline))) for it in stretches(record)]
    return [
        OptionChange(step, key, old, new)
        for (_, before), (step, after) in pairwise(stages)
        for key, (old, new) in differing_values([before, after]).items()
        if not key.startswith(_NO_CREDIT)
    ]


def options_at(record: Record, step: float) -> dict[str, Any]:
    """Those under which that step was trained."""
    later = [change for change in option_changes(record) if change.step >= step]
    options = flat_options(record) | {change.key: change.old for change in reversed(later)}
    return {key: value for key, value in options.items() if value is not None}


def option_history(record: Record, step: float = math.inf) -> dict[str, Any]:
    """To show beside that step's scores. One that had several values reads "0.1 then 0.01"."""
    values: dict[str, list[Any]] = {}
    for change in option_changes(record):
        if change.step < step:
            values.setdefault(change.key, [change.old]).append(change.new)
    mixed = {key: " then ".join(map(option_text, each)) for key, each in values.items()}
    return options_at(record, step) | mixed


def option_change_notes(record: Record, step: int) -> Iterator[str]:
    """A sentence for each step at which options changed, about the scores of the given step."""
    by_step: dict[int, list[str]] = {}
    for change in option_changes(record):
        old, new = ("unset" if it is None else option_text(it) for it in (change.old, change.new))
        by_step.setdefault(change.step, []).append(f"{change.key} from {old} to {new}")
    for at, changes in by_step.items():
        credit = "were earned before that" if step <= at else "owe something to both"
        yield f"Changed after step {at}: {', '.join(changes)}. The scores of step {step} {credit}."
