"""Checks that the runs which a sweep compares get the same samples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli

from pipetrain.api.errors import InputError
from pipetrain.data.prepare import PreparedData
from pipetrain.data.splits.history import History
from pipetrain.pipeline.merge import DEFAULT_TASK
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records.origin import read_attributes
from pipetrain.records.reader import Unreadable, has_record


class DataChanged(InputError):
    """A run would get different samples from the runs that it is compared with."""


def _target_users(pipeline: Mapping[str, Any]) -> list[str]:
    """The `use` of the task, the step and the losses, which decide how targets are read."""
    tables = [pipeline.get("task", {}), pipeline["step"], *pipeline.get("losses", {}).values()]
    return [table.get("use", DEFAULT_TASK) for table in tables]


def check_same_data(plan: Plan, prepared: PreparedData, peers: Sequence[Path]) -> None:
    """Compare the samples, whatever their splits, with the first peer that read them alike."""
    paths = [str(option) for option in plan.data.options.values() if isinstance(option, Path)]
    # Generated data, or data from the user's code, may depend on the seed. A plugin's files do not.
    may_depend_on_seed = not paths or any(
        isinstance(part, Component) and (":" in part.use or "<" in part.use or part.injected)
        for part in plan.data_parts
    )
    for peer in filter(has_record, peers):
        try:
            attributes = read_attributes(peer)
        except Unreadable:
            continue
        peer_pipeline = tomli.loads(attributes["pipeline"])
        if may_depend_on_seed and peer_pipeline["run"]["seed"] != plan.run.seed:
            continue
        if _target_users(peer_pipeline) != _target_users(plan.resolved):
            continue
        if attributes["data_fingerprint"] == prepared.fingerprint:
            return
        match = History.read(peer, attributes).match_samples(prepared.assignment.sample_hashes)
        if changes := match.changes:
            where = ", ".join(paths) or "the data"
            raise DataChanged(
                f"The data has changed since {peer.name} began. In {where}: "
                f"{'; '.join(changes)}. Put it back to go on, or start a new sweep in another "
                "folder."
            )
        return
