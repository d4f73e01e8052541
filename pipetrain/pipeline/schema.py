"""A JSON Schema of pipelines, for editors.

An editor sees one file, which may inherit any key, so missing keys are left to `pipetrain check`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import TypeAdapter, WithJsonSchema

from pipetrain.api.span import Span
from pipetrain.hookspecs import PLURALS, STAGES
from pipetrain.host import Factory, Plugin
from pipetrain.pipeline.components import host_keys
from pipetrain.pipeline.docstrings import meanings_of, summary_of
from pipetrain.pipeline.load import SETTINGS
from pipetrain.pipeline.merge import DEFAULT_TABLES
from pipetrain.pipeline.plan import SECTIONS
from pipetrain.pipeline.signature import Option, read_signature, stages_in
from pipetrain.pipeline.sweep.settings import Halving, SweepSettings
from pipetrain.pipeline.tree import as_toml_value
from pipetrain.pipeline.validation import Slot, checkable

Schema = dict[str, Any]

# `{}` means the same, but tombi would warn of each key in a table.
_ANYTHING: Schema = {"additionalProperties": True}
_STRING: Schema = {"type": "string"}
_SPAN: Schema = {
    "type": "string",
    "pattern": r"^\s*([0-9.][0-9_.eE+-]*\s*[A-Za-z]+|[Nn][Ee][Vv][Ee][Rr])\s*$",
    "examples": ["200 steps", "5 epochs", "1e6 samples", "10 minutes", "never"],
}
_CODE: Schema = {
    "type": "object",
    "properties": {
        "use": _STRING | {"pattern": r":|^core\.", "description": 'Code, as in "./net.py:Net".'}
    },
    "required": ["use"],
    "additionalProperties": True,
}
# A ref, or options for a component that a parent names.
_WITHOUT_USE: Schema = {
    "type": "object",
    "properties": {"use": False},
    "additionalProperties": True,
}
# pydantic fails on a "$ref" that it did not make, so this mark is swapped for one afterwards.
_SLOT_MARK: Schema = {"x-component": True}
_STAND_INS = {
    Slot: Annotated[Any, WithJsonSchema(_SLOT_MARK)],
    Span: Annotated[str, WithJsonSchema(_SPAN)],
}


def pipeline_schema(plugins: Sequence[Plugin]) -> Schema:
    writer = _Writer()
    for stage in STAGES:
        offered = [each for plugin in plugins for each in plugin.factories.get(stage, {}).items()]
        writer.define_stage(stage, dict(offered))
    properties = {
        "extends": _STRING | {"description": "The pipeline that this one is laid over."},
        "drop": _one_or_more(_STRING) | {"description": "Inherited keys to remove."},
        **{table: writer.settings(table) for table in SETTINGS},
        "sweep": writer.sweep(),
        "data": _defined("data"),
        "task": _defined("tasks"),
        "step": _defined("steps"),
        **{singular: _defined(plural) for singular, plural in PLURALS.items()},
        **{section: _section(section) for section in SECTIONS},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pipetrain pipeline",
        **_table(properties),
        "definitions": writer.definitions,
    }


def _section(section: str) -> Schema:
    """A section's default table has a `use` even where the file does not write one."""
    default = DEFAULT_TABLES.get(section)
    known = {default: _defined(f"default-{section}")} if default else {}
    return _table(known, others=_defined(section))


class _Writer:
    """Collects the schema's definitions: one for each stage, component and option's class."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}

    def define_stage(self, stage: str, factories: Mapping[str, Factory]) -> None:
        """Editors complete from `anyOf`, but not from `if` and `then`."""
        for use, factory in factories.items():
            self.definitions[f"{stage}.{use}"] = self._component(stage, use, factory)
        named = [*(_defined(f"{stage}.{use}") for use in factories), _CODE]
        self.definitions[stage] = {"anyOf": [*named, _WITHOUT_USE]}
        if default := DEFAULT_TABLES.get(stage):
            implied: Schema = self.definitions[f"{stage}.{default}"] | {"required": []}
            self.definitions[f"default-{stage}"] = {"anyOf": [*named, implied]}

    def settings(self, table: str) -> Schema:
        stages = ["transforms"] if table == "loader" else []
        return _table(self._options(SETTINGS[table], table, stages=stages))

    def sweep(self) -> Schema:
        settings, halving = (self._options(each, "sweep") for each in (SweepSettings, Halving))
        number = {"type": "number"}
        a_range = _table(
            {"low": number, "high": number, "log": {"type": "boolean"}, "step": number}
        )
        choices = {"type": "array", "minItems": 1, "uniqueItems": True}
        values = _table({}, others={"anyOf": [choices, a_range]})
        return _table({**settings, "halving": _table(halving), "values": values})

    def _component(self, stage: str, use: str, factory: Factory) -> Schema:
        signature = read_signature(factory, stage)
        options = self._options(factory, f"{stage}.{use}", stage)
        group = _table({"match": _one_or_more(_STRING), **options}, others=signature.open_ended)
        for_host = {
            "params": _one_or_more({"anyOf": [_STRING, _ref()]}),
            "groups": _one_or_more(group),
            "optimizer": {"anyOf": [_STRING, _ref()]},
            "every": _SPAN,
        }
        options |= {key: for_host[key] for key in host_keys(stage, signature)}
        name = _STRING | {"const": use, "description": summary_of(factory)}
        return _table({"use": name, **options}, signature.open_ended) | {"required": ["use"]}

    def _options(
        self, factory: Factory, owner: str, stage: str | None = None, stages: Sequence[str] = ()
    ) -> dict[str, Schema]:
        described = {name: {"description": it} for name, it in meanings_of(factory).items()}
        return {
            name: self._value(option.annotation, f"{owner}.{name}", stages)
            | _default(option)
            | described.get(name, {})
            for name, option in read_signature(factory, stage).options.items()
        }

    def _value(self, annotation: Any, key: str, stages: Sequence[str]) -> Schema:
        try:
            schema: Schema = TypeAdapter(checkable(annotation, _STAND_INS)).json_schema(
                ref_template=f"#/definitions/{key}.{{model}}"
            )
        except Exception:
            # pydantic cannot describe every type, and one plugin's must not stop `init`.
            return _ANYTHING
        fitting = stages or stages_in(annotation)
        component = [*map(_defined, fitting)] or [_table({"use": _STRING}, others=True)]
        slot = component[0] if len(component) == 1 else {"anyOf": component}
        schema = _tidied(schema, slot)
        for name, definition in schema.pop("$defs", {}).items():
            self.definitions[f"{key}.{name}"] = definition
        return schema or _ANYTHING


def _tidied(schema: Any, slot: Schema) -> Any:
    """pydantic's schema in draft 7, which editors know best, and without null, which TOML lacks."""
    if isinstance(schema, list):
        return [_tidied(each, slot) for each in schema if each != {"type": "null"}]
    if not isinstance(schema, dict):
        return schema
    if _SLOT_MARK.items() <= schema.items():
        return dict(slot)
    tidy = {
        "items" if key == "prefixItems" else key: _tidied(value, slot)
        for key, value in schema.items()
        if key != "default" or _can_be_shown(value)
    }
    return tidy.pop("anyOf")[0] | tidy if len(tidy.get("anyOf", ())) == 1 else tidy


def _default(option: Option) -> Schema:
    value = as_toml_value(option.default)
    return {"default": value} if _can_be_shown(value) else {}


def _can_be_shown(default: Any) -> bool:
    """JSON has no dates and no infinity, and TOML has no null."""
    try:
        return json.dumps(default, allow_nan=False) != "null"
    except (TypeError, ValueError):
        return False


def _table(properties: Mapping[str, Schema], others: Schema | bool = False) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": others}


def _one_or_more(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _defined(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _ref() -> Schema:
    return _table({"ref": _STRING})
