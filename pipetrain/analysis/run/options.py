"""What sets runs apart: their labels, and their options under dotted keys."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import tomli

from pipetrain.hookspecs import PLURALS
from pipetrain.records.record import Record
from pipetrain.records.run import Run, path_of

_SINGULAR = {plural: singular for singular, plural in PLURALS.items()}
_MOST_REMEMBERED = 4096


def run_labels(runs: Sequence[Run]) -> list[str]:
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


def flat_options(record: Record) -> dict[str, Any]:
    return dict(_flat(record.attributes.get("pipeline", "")))


@lru_cache(maxsize=_MOST_REMEMBERED)
def _flat(pipeline: str) -> Mapping[str, Any]:
    return flatten(_parsed(pipeline))


def pipeline_tables(record: Record) -> Mapping[str, Any]:
    """The pipeline's top-level tables, with a lone component under its section's singular."""
    return _parsed(record.attributes.get("pipeline", ""))


@lru_cache(maxsize=_MOST_REMEMBERED)
def _parsed(pipeline: str) -> Mapping[str, Any]:
    return with_singulars(tomli.loads(pipeline))


def with_singulars(pipeline: Mapping[str, Any]) -> Mapping[str, Any]:
    sections = {}
    for name, section in pipeline.items():
        if name in _SINGULAR and list(section) == ["main"]:
            name, section = _SINGULAR[name], section["main"]
        sections[name] = section
    return sections


def setting(record: Record, key: str) -> Any:
    """The value of a key of [run], [split] or [loader], or None."""
    table, _, name = key.partition(".")
    return pipeline_tables(record).get(table, {}).get(name)


def components(record: Record, section: str) -> dict[str, dict[str, Any]]:
    """The tables of a section such as "schedules", under the keys that `--set` knows them by."""
    pipeline = pipeline_tables(record)
    if (lone := _SINGULAR.get(section, "")) in pipeline:
        return {lone: pipeline[lone]}
    return {f"{section}.{name}": table for name, table in pipeline.get(section, {}).items()}


def components_using(record: Record, section: str, *names: str) -> dict[str, dict[str, Any]]:
    """Those `components` whose `use` is one of `names`."""
    found = components(record, section)
    return {key: table for key, table in found.items() if table.get("use") in names}


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differing_values(tables: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each table's value, or None, for the keys on which they do not all agree."""
    keys = dict.fromkeys(key for table in tables for key in table)
    values = {key: [table.get(key) for table in tables] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row[1:])}


def informative_differences(runs_options: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The differing options, less those that merely come with a different component."""
    different = differing_values(runs_options)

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


def short_option_texts(values: Sequence[Any]) -> list[str]:
    """Components in an array go by their names, if those tell the runs apart."""
    whole = list(map(option_text, values))
    names = [_names(value) or text for value, text in zip(values, whole, strict=True)]
    return names if len(set(names)) == len(set(whole)) else whole


def _names(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
        return "+".join(str(each.get("use", each)) for each in value)
    return None
