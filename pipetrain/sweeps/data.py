"""Checks that the runs which a sweep compares get the same samples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli

from pipetrain.api.errors import InputError
from pipetrain.data.prepare import PreparedData
from pipetrain.data.splits.history import History
from pipetrain.pipeline.plan import Component, Plan, nested_parts
from pipetrain.records.origin import read_attributes
from pipetrain.records.reader import Unreadable, has_record


class DataChanged(InputError):
    """A run would get other samples than the runs that it is compared with."""


def _target_readers(pipeline: Mapping[str, Any]) -> list[str]:
    """Under other ones, the same file may give other targets."""
    tables = [pipeline.get("task", {}), pipeline["step"], *pipeline.get("losses", {}).values()]
    return [table.get("use", "auto") for table in tables]


def refuse_other_data(plan: Plan, prepared: PreparedData, peers: Sequence[Path]) -> None:
    """Compares the samples, however they are split, with those of the first peer that can tell."""
    paths = [str(each) for each in plan.data.options.values() if isinstance(each, Path)]
    # What a user's own code or a generator gives may follow the seed. What a plugin reads does not.
    follows_seed = not paths or any(
        isinstance(part, Component) and (":" in part.use or "<" in part.use or part.injected)
        for part in nested_parts([plan.data, plan.loader.collate, plan.loader.adapter])
    )
    for peer in filter(has_record, peers):
        try:
            attributes = read_attributes(peer)
        except Unreadable:
            continue
        theirs = tomli.loads(attributes["pipeline"])
        if follows_seed and theirs["run"]["seed"] != plan.run.seed:
            continue
        if _target_readers(theirs) != _target_readers(plan.resolved):
            continue
        if attributes["data_fingerprint"] == prepared.fingerprint:
            return
        if (
            changes := History.read(peer, attributes)
            .recognise(prepared.assignment.sample_hashes)
            .changes
        ):
            raise DataChanged(
                f"The data has changed since {peer.name} began. In {', '.join(paths) or 'it'}: "
                f"{'; '.join(changes)}. Put it back to go on, or start a new sweep in another "
                "folder."
            )
        return
