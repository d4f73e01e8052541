"""What sets runs apart: their labels, and their options under dotted keys."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pipetrain.stats.run import Run, path_of

_SINGULAR = {
    "models": "model",
    "losses": "loss",
    "optimizers": "optimizer",
    "schedules": "schedule",
}


def labels(runs: Sequence[Run]) -> list[str]:
    """The shortest kind of name that tells these runs apart."""
    paths = [path_of(run) for run in runs]
    for names in (
        [run.name for run in runs],
        [path.name for path in paths],
        [f"{path.parent.name}/{path.name}" for path in paths],
        [str(path) for path in paths],
    ):
        if len(set(names)) == len(runs):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, 1)]


def options(run: Run) -> dict[str, Any]:
    """The pipeline, keyed as `--set` is: a lone optimizer's rate is "optimizer.lr"."""
    sections = {}
    for name, section in run.pipeline.items():
        if name in _SINGULAR and list(section) == ["main"]:
            name, section = _SINGULAR[name], section["main"]
        sections[name] = section
    return flattened(sections)


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differing(tables: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each table's value, or None, for the keys on which they do not all agree."""
    keys = dict.fromkeys(key for table in tables for key in table)
    values = {key: [table.get(key) for table in tables] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row[1:])}


def telling(runs_options: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The differing options, less those that merely come with a different component."""
    different = differing(runs_options)

    def is_implied(key: str) -> bool:
        use = f"{key.rpartition('.')[0]}.use"
        if key == use or use not in different or None not in different[key]:
            return False
        first_of_each: dict[str, Any] = {}
        pairs = zip(different[use], different[key], strict=True)
        return all(first_of_each.setdefault(name, value) == value for name, value in pairs)

    return {key: values for key, values in different.items() if not is_implied(key)}


def option_text(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
