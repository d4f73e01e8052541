"""Refuses a sweep whose sizes multiply past a limit, before any of its trials is checked."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pipetrain.api.reading import Rule
from pipetrain.pipeline.load import Draft
from pipetrain.pipeline.mistakes import Mistakes
from pipetrain.pipeline.sweep.settings import MAX_RUNS, MAX_TRIALS, Halving
from pipetrain.pipeline.sweep.values import MAX_CHECKS, SweptKey
from pipetrain.pipeline.tree import count_values

MAX_VALUES_CHECKED = 5_000_000


def check_size(
    draft: Draft,
    values: Sequence[SweptKey],
    settings: Mapping[str, Any],
    halving: Halving | None,
    mistakes: Mistakes,
) -> None:
    """An invalid setting arrives here as None."""
    table = draft.tree.table["sweep"]
    lists = [swept for swept in values if not swept.is_range]
    trials = math.prod(len(swept.probes) for swept in lists)
    if "trials" in table.table:
        stated = settings["trials"] or 1
        trials = min(trials, stated) if len(lists) == len(values) else stated
    elif trials > MAX_TRIALS:
        mistakes.stop(
            table.nearest("values").origin,
            f"the lists make {trials:,} combinations, and a sweep may have {MAX_TRIALS:,} "
            "trials; shorten them, or search among them with trials = 50 in [sweep]",
        )
    if not Rule.SIZE_LIMITS.applies():
        return

    seeds, folds = settings.get("seeds") or 1, draft.parts["split"].value.get("folds") or 1
    runs = trials * seeds * folds
    if halving and seeds > 1:
        runs = (trials + _count_finalists(draft, trials, halving) * seeds) * folds
    if runs > MAX_RUNS:
        mistakes.stop(
            table.origin,
            f"{trials:,} trial(s), {seeds:,} seed(s) and {folds:,} fold(s) make {runs:,} runs, and "
            f"a sweep may have {MAX_RUNS:,}; lower sweep.trials, sweep.seeds or split.folds, or "
            "shorten the lists",
        )
    if problem := _too_long_to_check(draft, values):
        mistakes.stop(table.nearest("values").origin, problem)


def _count_finalists(draft: Draft, trials: int, halving: Halving) -> int:
    """Only the finalists are trained on further seeds."""
    length, reached = draft.parts["run"].value.get("length"), halving.first.count
    while length and reached < length.count and trials > 2:
        trials, reached = max(trials // halving.factor, 2), reached * halving.factor
    return trials


def _too_long_to_check(draft: Draft, values: Sequence[SweptKey]) -> str | None:
    groups = [swept.with_choosers(values) for swept in values]
    counts = [math.prod(len(swept.probes) for swept in group) for group in groups]
    if sum(counts) > MAX_CHECKS:
        keys = " and ".join(f'"{swept.key}"' for swept in groups[counts.index(max(counts))])
        return (
            f"an option's choices count once for each component that may get it, which makes "
            f"{sum(counts):,} choices, and a sweep may have {MAX_CHECKS:,}; shorten {keys}"
        )
    fixed = [node for name, node in draft.tree.table.items() if name != "sweep"]
    size = count_values([*fixed, *(swept.probes[0] for swept in values)])
    if size * sum(counts) > MAX_VALUES_CHECKED:
        return (
            f"{sum(counts):,} choices times the pipeline's {size:,} values is over "
            f"{MAX_VALUES_CHECKED:,}; shorten the lists, or write a range"
        )
    return None
