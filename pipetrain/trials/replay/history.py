"""What a run's events say about its past: which options held when, and which checkpoints count."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli

from pipetrain.stats.record import Record


@dataclass
class Stretch:
    """The steps after `after`, up to the next stretch, and what they were trained under."""

    after: int
    pipeline: dict[str, Any]
    attributes: dict[str, Any]


@dataclass
class _Attempt:
    after: int
    changes: list[Mapping[str, Any]] = field(default_factory=list)
    checkpoint_steps: set[int] = field(default_factory=set)


def stretches(record: Record) -> list[Stretch]:
    """In order. The record has the latest pipeline, so the others come from undoing its changes."""
    pipeline, attributes = tomli.loads(record.attributes["pipeline"]), record.attributes
    found: list[Stretch] = []
    wanted = None
    for attempt in reversed(_attempts(record)):
        # Changes to options are stated against the checkpoint that a resume went back to.
        if wanted is None or attempt.after < wanted or wanted in attempt.checkpoint_steps:
            if wanted is None or attempt.after < wanted:
                found.append(Stretch(attempt.after, pipeline, attributes))
            wanted = attempt.after if wanted is None else min(wanted, attempt.after)
            pipeline = _without(attempt, pipeline, attributes)
        attributes = _attributes_before(attempt, attributes)
    return found[::-1]


def checkpoints_before(record: Record, step: int) -> list[tuple[int, str]]:
    """The step and path of each, latest first, without those that a resume went back from."""
    written: dict[str, int] = {}
    for event in record.events:
        if event["kind"] == "checkpoint":
            written[event["detail"]["path"]] = event["step"]
        elif event["kind"] == "resume":
            written = {path: at for path, at in written.items() if at <= event["step"]}
    return sorted(((at, path) for path, at in written.items() if at < step), reverse=True)


def _attempts(record: Record) -> list[_Attempt]:
    attempts = [_Attempt(0)]
    for event in record.events:
        if event["kind"] == "resume":
            attempts.append(_Attempt(event["step"]))
        elif event["kind"] == "change":
            attempts[-1].changes.append(event["detail"])
        elif event["kind"] == "checkpoint":
            attempts[-1].checkpoint_steps.add(event["step"])
    return attempts


def _attributes_before(attempt: _Attempt, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Changes to the machine, the versions and the code are stated against the last attempt."""
    old = {change["key"]: change["old"] for change in attempt.changes}
    code = {name: old.get(name, digest) for name, digest in attributes.get("code", {}).items()}
    return {key: old.get(key, value) for key, value in attributes.items()} | {"code": code}


def _without(
    attempt: _Attempt, pipeline: dict[str, Any], attributes: Mapping[str, Any]
) -> dict[str, Any]:
    earlier = copy.deepcopy(pipeline)
    for change in attempt.changes:
        if change["key"] not in attributes and change["key"] not in attributes.get("code", {}):
            _put(earlier, change["key"].split("."), change["old"])
    return dict(_pruned(earlier))


def _put(table: Any, path: list[str], value: Any) -> None:
    key: Any = path[0]
    if isinstance(table, list):
        key = int(key)
        table.extend([None] * (key + 1 - len(table)))
    else:
        table.setdefault(key, {})
    if len(path) == 1:
        table[key] = value
    else:
        _put(table[key], path[1:], value)


def _pruned(value: Any) -> Any:
    """None stands for a key or an item that was not there."""
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_pruned(item) for item in value if item is not None]
    return value
