"""Which release's rules a run follows: how its data is read and split, and its defaults.

When a release changes one of them, a run that began before it must resume as it would have. So a
run records the version that it began with, and is always built and trained under that one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from pipetrain.api.data import TaskKind

# Raise it in a release that changes any such rule, and list the change in CHANGELOG.md.
LATEST = 3

_version = ContextVar("reading_version", default=LATEST)
_data: ContextVar[Mapping[str, Any] | None] = ContextVar("trained_data", default=None)
_runs_before: ContextVar[datetime | None] = ContextVar("reads_runs_before", default=None)


def reading_version() -> int:
    """In a component or a preprocessor's `read`, the version of the rules to follow.

    It is the latest for a new run, and otherwise the one that the run began with.
    """
    return _version.get()


def trained_task() -> TaskKind | None:
    """In a data factory, the `DataInfo.task` of the run that is resumed or evaluated, if one is.

    A source that guesses it from the values must not guess anew from a small file.
    """
    return (_data.get() or {}).get("task")


def trained_classes() -> Sequence[str]:
    """Likewise, its classes."""
    return (_data.get() or {}).get("classes") or ()


def reads_runs_before() -> datetime | None:
    """When a stored run began, if the folders of the runs before it were part of its data."""
    return _runs_before.get()


@contextmanager
def reading_as(attributes: Mapping[str, Any] | None) -> Iterator[None]:
    """Read as the run with these recorded attributes did. None changes nothing."""
    if attributes is None:
        yield
        return
    version = _version.set(int(attributes.get("reading_version", 1)))
    data = _data.set(attributes.get("data"))
    started = attributes.get("started") if reading_version() < 3 else None
    runs_before = _runs_before.set(datetime.fromisoformat(started) if started else None)
    try:
        yield
    finally:
        _version.reset(version)
        _data.reset(data)
        _runs_before.reset(runs_before)
