"""Which release's rules a run follows: how its data is read and split, and its defaults.

When a release changes one of them, a run that began before it must resume as it would have. So a
run records the version that it began with, and is always built and trained under that one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Raise it in a release that changes any such rule, and list the change in CHANGELOG.md.
LATEST = 3

_version = ContextVar("reading_version", default=LATEST)
_target: ContextVar[str | None] = ContextVar("trained_task", default=None)


def reading_version() -> int:
    """In a component or a preprocessor's `read`, the version of the rules to follow.

    It is the latest for a new run, and otherwise the one that the run began with.
    """
    return _version.get()


def trained_task() -> str | None:
    """In a data factory, the `DataInfo.task` of the run that is resumed or evaluated, if one is.

    A source that guesses it from the values must not guess anew from a small file.
    """
    return _target.get()


@contextmanager
def reading_as(attributes: Mapping[str, Any] | None) -> Iterator[None]:
    """Read as the run with these recorded attributes did. None changes nothing."""
    if attributes is None:
        yield
        return
    version = _version.set(int(attributes.get("reading_version", 1)))
    target = _target.set(attributes.get("data", {}).get("task"))
    try:
        yield
    finally:
        _version.reset(version)
        _target.reset(target)
