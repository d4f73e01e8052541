"""Divides a run into segments of steps with the same options, which a resume or fork changes."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tomli

from pipetrain.records.record import Record


@dataclass
class Segment:
    """The steps after `after`, up to the next segment, and what they were trained under."""

    after: int
    pipeline: dict[str, Any]
    attributes: dict[str, Any]


@dataclass
class _Attempt:
    """The events from one start or resume to the next."""

    after: int
    changes: list[Mapping[str, Any]] = field(default_factory=list)
    checkpoint_steps: set[int] = field(default_factory=set)


def training_segments(record: Record) -> list[Segment]:
    """In order. The record has the latest pipeline, and undoing its changes gives the others."""
    pipeline, attributes = tomli.loads(record.attributes.get("pipeline", "")), record.attributes
    latest_first: list[Segment] = []
    resumed_at = math.inf  # The earliest step that a later attempt went back to.
    for attempt in reversed(_attempts(record)):
        has_rows = attempt.after < resumed_at
        if has_rows:
            latest_first.append(Segment(attempt.after, pipeline, attributes))
        # Changes to options are stated against the checkpoint that a resume went back to.
        if has_rows or resumed_at in attempt.checkpoint_steps:
            pipeline = _pipeline_before(attempt, pipeline, attributes)
        resumed_at = min(resumed_at, attempt.after)
        attributes = _attributes_before(attempt, attributes)
    return latest_first[::-1]


def segment_of(history: Sequence[Segment], step: int) -> Segment:
    """The segment that trained this step, or would train it next."""
    return next((segment for segment in reversed(history) if segment.after < step), history[0])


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


def _pipeline_before(
    attempt: _Attempt, pipeline: dict[str, Any], attributes: Mapping[str, Any]
) -> dict[str, Any]:
    earlier = copy.deepcopy(pipeline)
    for change in attempt.changes:
        if change["key"] not in attributes and change["key"] not in attributes.get("code", {}):
            _set_nested(earlier, change["key"].split("."), change["old"])
    return dict(_without_none(earlier))


def _set_nested(table: Any, path: list[str], value: Any) -> None:
    key: Any = path[0]
    if isinstance(table, list):
        key = int(key)
        table.extend([None] * (key + 1 - len(table)))
    else:
        table.setdefault(key, {})
    if len(path) == 1:
        table[key] = value
    else:
        _set_nested(table[key], path[1:], value)


def _without_none(value: Any) -> Any:
    """Drops each None, which marks a key or an item that was absent."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_none(item) for item in value if item is not None]
    return value
