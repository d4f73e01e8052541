"""Checks one value against one annotation with pydantic, and says what is wrong in plain words."""

import collections.abc
import functools
import json
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import PlainValidator, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError, SchemaError

from pipetrain.api.errors import suggest
from pipetrain.pipeline.signature import STAGE_OF_CLASS, Placeholder, stage_of_class
from pipetrain.pipeline.tree import Live, Node, plain
from pipetrain.pipeline.written_forms import written_form

_CONTAINERS: dict[Any, Any] = {
    **{kind: kind for kind in (list, tuple, set, frozenset, dict)},
    collections.abc.Sequence: list,
    collections.abc.MutableSequence: list,
    collections.abc.Collection: list,
    collections.abc.Iterable: list,
    collections.abc.Mapping: dict,
    collections.abc.MutableMapping: dict,
}
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "path_type": "a path in quotes",
    **dict.fromkeys(("list_type", "tuple_type", "set_type", "frozen_set_type"), "an array"),
    **dict.fromkeys(("dict_type", "model_type", "dataclass_type"), "a table"),
    "literal_error": "{expected}",
    "enum": "{expected}",
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "multiple_of": "a multiple of {multiple_of}",
    "finite_number": "finite",
    "too_short": "at least {min_length} items long",
    "too_long": "at most {max_length} items long",
    "string_too_short": "at least {min_length} characters long",
    "string_too_long": "at most {max_length} characters long",
    "component": 'a component, {{ use = "..." }}',
}


def _component(value: Any) -> Any:
    if isinstance(value, dict) and ("use" in value or "ref" in value):
        return value
    raise PydanticCustomError("component", "a component")


Slot = Annotated[Any, PlainValidator(_component)]
"""Stands in an annotation wherever a nested component or a ref may be written."""


class Validator:
    """Validates nodes against annotations, keeping one pydantic adapter for each annotation."""

    def __init__(self, context: Mapping[str, list[str]]) -> None:
        self._context = context
        # Keyed by id, as annotations may be unhashable, and `int | float` equals `float | int`.
        self._adapters: dict[tuple[int, bool], tuple[Any, TypeAdapter[Any]]] = {}

    def validate(self, node: Node, annotation: Any) -> Any:
        """The typed value, with nested components still to be put in. Raises ValidationError."""
        # Over JSON, strict mode takes an array for a tuple and text for a path, but not true for 1.
        text = json.dumps(_as_json(node), default=lambda moment: moment.isoformat())
        try:
            # First without written forms, so that 1 is a number for `float | Tensor`.
            return self._validate(text, annotation, written_forms=False)
        except ValidationError:
            return self._validate(text, annotation, written_forms=True)

    def _validate(self, text: str, annotation: Any, written_forms: bool) -> Any:
        key = id(annotation), written_forms
        if key not in self._adapters:
            checked = checkable(annotation, written_forms=written_forms)
            self._adapters[key] = annotation, TypeAdapter(checked)
        return self._adapters[key][1].validate_json(text, strict=True, context=self._context)


def _as_json(node: Node) -> Any:
    if node.is_component or node.is_ref:
        return {"use": {}}
    if isinstance(node.value, dict):
        return {name: _as_json(child) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [_as_json(child) for child in node.value]
    return node.value


def checkable(
    annotation: Any, substitutes: Mapping[Any, Any] | None = None, written_forms: bool = True
) -> Any:
    """The annotation, with `Slot` wherever it wants what TOML cannot hold but a component can.

    `substitutes` replace `Slot` or other classes. With `written_forms`, plain values are also
    accepted for a tensor, an array or a dtype.
    """
    substitutes = substitutes or {}
    inner = functools.partial(checkable, substitutes=substitutes, written_forms=written_forms)
    origin, parts = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, Placeholder):
        return Any
    if annotation is ... or origin is Literal:
        return annotation
    if origin is Annotated:
        return Annotated[inner(parts[0]), *parts[1:]]
    if origin in (Union, UnionType):
        return functools.reduce(operator.or_, map(inner, parts))
    if container := _CONTAINERS.get(origin or annotation):
        return container[*map(inner, parts)] if parts else container
    if written_forms and (form := written_form(origin or annotation)):
        return form | substitutes.get(Slot, Slot)
    if _takes_a_component(annotation):
        return substitutes.get(Slot, Slot)
    if not isinstance(annotation, type):
        return annotation
    if annotation.__name__ in STAGE_OF_CLASS and not issubclass(annotation, Enum):
        # A user's dataclass called `Data` takes a table, but stored runs may give it a component.
        return annotation | substitutes.get(Slot, Slot)
    return substitutes.get(annotation, annotation)


def _takes_a_component(annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind in (collections.abc.Callable, type) or stage_of_class(annotation):
        return True
    try:
        TypeAdapter(annotation).rebuild()
    except (PydanticUserError, SchemaError, NameError):
        return True
    return False


def explain(error: ValidationError, node: Node) -> Iterator[tuple[Node, str]]:
    """One problem for each invalid value."""
    by_node: dict[Node, list[ErrorDetails]] = defaultdict(list)
    ancestors: set[Node] = set()
    for detail in error.errors():
        current = node
        # The location also holds the names of a union's members, which match no child.
        for step in map(str, detail["loc"]):
            if step in current.children and not current.is_component:
                ancestors.add(current)
                current = current.children[step]
        by_node[current].append(detail)
    for current, details in by_node.items():
        # If a union's member fails on a part of the value, report that and not the other members.
        if current not in ancestors or any(detail["type"] == "missing" for detail in details):
            yield current, _problem(details, current)


def describe_value(node: Node) -> str:
    """A short form of the value, for a message."""
    if isinstance(node.value, Live):
        return f"a {type(node.value.object).__name__} object"
    if isinstance(node.value, dict):
        return "a component" if node.is_component or node.is_ref else "a table"
    if node.value is None:
        return "None"
    text = json.dumps(plain(node), default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _problem(details: list[ErrorDetails], node: Node) -> str:
    for detail in details:
        if detail["type"] in ("value_error", "assertion_error"):
            return str(detail["ctx"]["error"])
        if detail["type"] == "missing":
            place = detail["loc"][-1]
            return "has too few items" if isinstance(place, int) else f'needs the key "{place}"'
        if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            return "there is no such key; remove it"
    expected = " or ".join(dict.fromkeys(map(_expected, details)))
    return f"must be {expected}, not {describe_value(node)}{_fix_hint(details, node.value)}"


def _expected(detail: ErrorDetails) -> str:
    context = detail.get("ctx", {})
    if detail["type"] == "string_pattern_mismatch":
        return _describe_pattern(context["pattern"])
    if detail["type"] in _EXPECTED:
        return (
            _EXPECTED[detail["type"]].format(**context).replace("'", '"').replace("False", "false")
        )
    return detail["msg"].removeprefix("Input should be ")


def _describe_pattern(pattern: str) -> str:
    """`^(cpu|cuda(:\\d+)?)$` as `"cpu" or "cuda" or "cuda:N"`, where it is that simple."""
    spelt = re.sub(r"(\w+)\(:\\d\+\)\?", r"\1|\1:N", pattern)
    if match := re.fullmatch(r"\^\(([\w:|]+)\)\$", spelt):
        *others, last = (f'"{word}"' for word in match[1].split("|"))
        return f"{', '.join(others)} or {last}" if others else last
    return f"text that matches {pattern}"


def _fix_hint(details: list[ErrorDetails], value: Any) -> str:
    kinds = {detail["type"] for detail in details}
    if "int_type" in kinds and isinstance(value, float) and value.is_integer():
        return f"; write {value:.0f}"
    if kinds == {"list_type"} and not isinstance(value, str):
        return "; put it in square brackets"
    if not isinstance(value, str):
        return ""
    if kinds & {"int_type", "float_type"} and re.fullmatch(r"[+-]?\d+,\d+", value):
        return "; write a decimal with a point, and thousands with no comma"
    is_number = re.fullmatch(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?", value)
    if (kinds & {"int_type", "float_type"} and is_number) or (
        "bool_type" in kinds and value in ("true", "false")
    ):
        return "; remove the quotes"
    if kinds == {"component"}:
        return f"; write {{ use = {json.dumps(value)} }}"
    words = re.findall(r'"([^"]+)"', " ".join(map(_expected, details)))
    hint = suggest(value, words)
    return f"; {hint}" if hint.endswith("?") else ""
