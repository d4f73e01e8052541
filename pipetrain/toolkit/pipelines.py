"""Looks into a resolved pipeline, such as `RunView.pipeline`."""

from collections.abc import Iterator, Mapping
from typing import Any


def component_tables(value: Any) -> Iterator[Mapping[str, Any]]:
    """Each table with a `use`, at any depth. A table comes before those in its options."""
    if isinstance(value, Mapping):
        if "use" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from component_tables(item)
