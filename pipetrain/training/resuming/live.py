"""Objects that the caller of `train` supplied. They outlive an attempt, and may be edited."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipetrain.training.building.assembly import Assembly
from pipetrain.training.resuming.changes import Change

latest: dict[Path, Mapping[str, Any]] = {}
"""The latest run's, so that a notebook can go on without passing them again."""


def have_state(run: Assembly) -> bool:
    """Training changes such objects, and they cannot be built again as they were."""
    return any(
        hasattr(each, "state_dict") and not isinstance(each, type) and each.state_dict()
        for each in run.plan.live.values()
    )


def optimizer_options(run: Assembly) -> dict[str, dict[str, str]]:
    """Each live optimizer's options as text, since the pipeline cannot show them."""
    return {
        name: {
            option: ", ".join(str(group.get(option)) for group in optimizer.param_groups)
            for option in optimizer.defaults
        }
        for name, optimizer in run.facts.optimizers.items()
        if f"optimizers.{name}" in run.plan.live
    }


def edits(run: Assembly, attributes: Mapping[str, Any]) -> Iterator[Change]:
    """What the caller has changed since the last attempt, which no pipeline text shows."""
    known = attributes.get("live_optimizers", {})
    for name, options in optimizer_options(run).items():
        for option, value in options.items():
            # Built anew it is as it was at the start, and kept it is as training left it.
            before = [each[name].get(option) for each in known.values() if name in each]
            if before and value not in before:
                yield Change(f"optimizers.{name}.{option}", before[-1], value)
    for key, earlier in latest.get(run.facts.folder, {}).items():
        replaced = run.plan.live.get(key, earlier) is not earlier
        if replaced and key.startswith("losses.") and not key.endswith(".use"):
            yield Change(key, repr(earlier), repr(run.plan.live[key]))
