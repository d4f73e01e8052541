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
# pydantic fails on a "$ref" that it did not make, so this marker is swapped for one afterwards.
_SLOT_MARKER: Schema = {"x-component": True}
_SUBSTITUTES = {
    Slot: Annotated[Any, WithJsonSchema(_SLOT_MARKER)],
    Span: Annotated[str, WithJsonSchema(_SPAN)],
}


def pipeline_schema(plugins: Sequence[Plugin]) -> Schema:
    writer = _Writer()
    for stage in STAGES:
        offered = [
            named_factory
            for plugin in plugins
            for named_factory in plugin.factories.get(stage, {}).items()
        ]
        writer.define_stage(stage, dict(offered))
    properties = {
        "extends": _STRING | {"description": "The pipeline that this one inherits from."},
        "drop": _one_or_more(_STRING) | {"description": "Inherited keys to remove."},
        **{table: writer.settings(table) for table in SETTINGS},
        "sweep": writer.sweep(),
        "data": _link("data"),
        "task": _link("tasks"),
        "step": _link("steps"),
        **{singular: _link(plural) for singular, plural in PLURALS.items()},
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
    known = {default: _link(f"default-{section}")} if default else {}
    return _table(known, others=_link(section))


class _Writer:
    """Collects the schema's definitions: one for each stage, component and option's class."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}

    def define_stage(self, stage: str, factories: Mapping[str, Factory]) -> None:
        """Editors complete from `anyOf`, but not from `if` and `then`."""
        for use, factory in factories.items():
            self.definitions[f"{stage}.{use}"] = self._component(stage, use, factory)
        named = [*(_link(f"{stage}.{use}") for use in factories), _CODE]
        self.definitions[stage] = {"anyOf": [*named, _WITHOUT_USE]}
        if default := DEFAULT_TABLES.get(stage):
            implied: Schema = self.definitions[f"{stage}.{default}"] | {"required": []}
            self.definitions[f"default-{stage}"] = {"anyOf": [*named, implied]}

    def settings(self, table: str) -> Schema:
        stages = ["transforms"] if table == "loader" else []
        return _table(self._options(SETTINGS[table], table, stages=stages))

    def sweep(self) -> Schema:
        settings, halving = (self._options(table, "sweep") for table in (SweepSettings, Halving))
        number = {"type": "number"}
        value_range = _table(
            {"low": number, "high": number, "log": {"type": "boolean"}, "step": number}
        )
        choices = {"type": "array", "minItems": 1, "uniqueItems": True}
        values = _table({}, others={"anyOf": [choices, value_range]})
        return _table({**settings, "halving": _table(halving), "values": values})

    def _component(self, stage: str, use: str, factory: Factory) -> Schema:
        signature = read_signature(factory, stage)
        options = self._options(factory, f"{stage}.{use}", stage)
        group = _table({"match": _one_or_more(_STRING), **options}, others=signature.open_ended)
        name_or_ref = {"anyOf": [_STRING, _table({"ref": _STRING})]}
        for_host = {
            "params": _one_or_more(name_or_ref),
            "groups": _one_or_more(group),
            "optimizer": name_or_ref,
            "every": _SPAN,
        }
        options |= {key: for_host[key] for key in host_keys(stage, signature)}
        name = _STRING | {"const": use, "description": summary_of(factory)}
        return _table({"use": name, **options}, signature.open_ended) | {"required": ["use"]}

    def _options(
        self, factory: Factory, owner: str, stage: str | None = None, stages: Sequence[str] = ()
    ) -> dict[str, Schema]:
        described = {
            name: {"description": meaning} for name, meaning in meanings_of(factory).items()
        }
        return {
            name: self._value(option.annotation, f"{owner}.{name}", stages)
            | _default(option)
            | described.get(name, {})
            for name, option in read_signature(factory, stage).options.items()
        }

    def _value(self, annotation: Any, key: str, stages: Sequence[str]) -> Schema:
        try:
            schema: Schema = TypeAdapter(checkable(annotation, _SUBSTITUTES)).json_schema(
                ref_template=f"#/definitions/{key}.{{model}}"
            )
        except Exception:
            # pydantic cannot describe every type, and one plugin's must not stop `init`.
            return _ANYTHING
        fitting = stages or stages_in(annotation)
        component = [*map(_link, fitting)] or [_table({"use": _STRING}, others=True)]
        slot = component[0] if len(component) == 1 else {"anyOf": component}
        schema = _to_draft_7(schema, slot)
        for name, definition in schema.pop("$defs", {}).items():
            self.definitions[f"{key}.{name}"] = definition
        return schema or _ANYTHING


def _to_draft_7(schema: Any, slot: Schema) -> Any:
    """pydantic's schema in draft 7, which editors know best, and without null, which TOML lacks."""
    if isinstance(schema, list):
        return [_to_draft_7(item, slot) for item in schema if item != {"type": "null"}]
    if not isinstance(schema, dict):
        return schema
    if _SLOT_MARKER.items() <= schema.items():
        return dict(slot)
    converted = {
        "items" if key == "prefixItems" else key: _to_draft_7(value, slot)
        for key, value in schema.items()
        if key != "default" or _is_json_value(value)
    }
    return (
        converted.pop("anyOf")[0] | converted if len(converted.get("anyOf", ())) == 1 else converted
    )


def _default(option: Option) -> Schema:
    value = as_toml_value(option.default)
    return {"default": value} if _is_json_value(value) else {}


def _is_json_value(default: Any) -> bool:
    """JSON has no dates and no infinity, and TOML has no null."""
    try:
        return json.dumps(default, allow_nan=False) != "null"
    except (TypeError, ValueError):
        return False


def _table(properties: Mapping[str, Schema], others: Schema | bool = False) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": others}


def _one_or_more(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _link(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
