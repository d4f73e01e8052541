"""Reads a run's options from its stored pipeline, and finds those in which runs differ."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import tomli

from pipetrain.hookspecs import PLURALS
from pipetrain.records.record import Record
from pipetrain.records.run import Run, path_of

_SINGULAR = {plural: singular for singular, plural in PLURALS.items()}
_CACHE_SIZE = 4096


def run_labels(runs: Sequence[Run]) -> list[str]:
    """A label for each run: the shortest form of name or path that tells them all apart."""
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
    """The pipeline by dotted keys, as `--set` takes them: "optimizer.lr" for a lone optimizer."""
    return dict(_parse_flat(record.attributes.get("pipeline", "")))


@lru_cache(maxsize=_CACHE_SIZE)
def _parse_flat(pipeline: str) -> Mapping[str, Any]:
    return flatten(_parse(pipeline))


def pipeline_tables(record: Record) -> Mapping[str, Any]:
    """The pipeline's top-level tables, with a lone component under its section's singular."""
    return _parse(record.attributes.get("pipeline", ""))


@lru_cache(maxsize=_CACHE_SIZE)
def _parse(pipeline: str) -> Mapping[str, Any]:
    return with_singulars(tomli.loads(pipeline))


def with_singulars(pipeline: Mapping[str, Any]) -> Mapping[str, Any]:
    """Renames each section that has only a "main" table, such as optimizers to optimizer."""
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
    """The `components` of a section whose `use` is one of `names`."""
    tables = components(record, section)
    return {key: table for key, table in tables.items() if table.get("use") in names}


def first_loss(record: Record) -> dict[str, Any]:
    """The table of the loss that fills the `loss` column. It is empty if there is none."""
    return next(iter(components(record, "losses").values()), {})


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differing_values(tables: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """For each key on which the tables disagree, every table's value, or None if it lacks one."""
    keys = dict.fromkeys(key for table in tables for key in table)
    values = {key: [table.get(key) for table in tables] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row[1:])}


def informative_differences(runs_options: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The `differing_values`, without options that differ only because their component does."""
    different = differing_values(runs_options)

    def is_implied(key: str) -> bool:
        use = f"{key.rpartition('.')[0]}.use"
        if key == use or use not in different or None not in different[key]:
            return False
        value_by_component: dict[str, Any] = {}
        pairs = zip(different[use], different[key], strict=True)
        return all(value_by_component.setdefault(name, value) == value for name, value in pairs)

    return {key: values for key, values in different.items() if not is_implied(key)}


def option_text(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def short_option_texts(values: Sequence[Any]) -> list[str]:
    """Each value as text. A list of components is shortened to their names, if that is enough."""
    whole = list(map(option_text, values))
    names = [_component_names(value) or text for value, text in zip(values, whole, strict=True)]
    return names if len(set(names)) == len(set(whole)) else whole


def _component_names(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(table, Mapping) for table in value):
        return "+".join(str(table.get("use", table)) for table in value)
    return None
