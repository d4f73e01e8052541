"""What each of the model's inputs stands for, and how that carries over to a warm start."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipetrain.builtin.shared import first_few
from pipetrain.toolkit import loose_name

Fitted = dict[str, Any]
"""A field's `name`. Of a number: `mean`, `std` and `flag_missing`. Of a category: `labels`."""
Input = tuple[str, str]
"""A field's name, and "value", "missing", or "=" and a label."""

UNUSED: Input = ("", "")
"""It is always 0, and only keeps the others in their places."""
LEAST_STD = 1e-37
_MOST_NAMED = 8


class Inherited(NamedTuple):
    """A table's encoding that begins with the inputs of a parent's."""

    fields: list[Fitted]
    absent: list[Fitted]
    """The parent's fields that this table lacks. A later table may have them again."""
    inputs: list[Input]
    notes: list[str]


def inputs_of(fields: Sequence[Fitted]) -> list[Input]:
    """In the order of a run with no parent: numbers, flags of missing ones, and categories."""
    numbers = [field for field in fields if "mean" in field]
    return [
        *((field["name"], "value") for field in numbers),
        *((field["name"], "missing") for field in numbers if field["flag_missing"]),
        *((field["name"], f"={label}") for field in fields for label in field.get("labels", ())),
    ]


def positions(inputs: Sequence[Input], fields: Sequence[Fitted]) -> list[int]:
    """Where each of the inputs is in `inputs_of(fields)`, or -1."""
    place = {each: at for at, each in enumerate(inputs_of(fields))}
    return [place.get(each, -1) for each in inputs]


def inherit(own: Sequence[Fitted], state: Mapping[str, Any]) -> Inherited | None:
    """Adds what only `own` has to a parent's stored encoding. None if they share no field."""
    names = {field["name"] for field in own}
    spelling = {loose_name(name): name for name in names}

    def respelt(name: str) -> str:
        return name if name in names else spelling.get(loose_name(name), name)

    stored = [*state["fields"], *state.get("absent", ())]
    known = {_key(field | {"name": respelt(field["name"])}): field for field in stored}
    if known.keys().isdisjoint(map(_key, own)):
        return None
    inputs = [(respelt(name), part) for name, part in state.get("inputs", inputs_of(stored))]
    fields = []
    for field in own:
        name, old = field["name"], known.pop(_key(field), field)
        if "labels" in field:
            fields.append(field | {"labels": sorted({*old["labels"], *field["labels"]})})
            continue
        if old["std"] <= LEAST_STD < field["std"]:
            # The parent saw one value only, so its weights for this input are untrained.
            inputs = [UNUSED if each == (name, "value") else each for each in inputs]
            old = field | {"flag_missing": old["flag_missing"]}
        flagged = old["flag_missing"] or field["flag_missing"]
        fields.append(old | {"name": name, "flag_missing": flagged})

    taken = set(inputs)
    new = [each for each in inputs_of(fields) if each not in taken]
    notes = ["The columns keep the scaling and the categories that the weights were trained with."]
    if new:
        notes.append(f"New inputs: {first_few(list(map(_in_words, new)), _MOST_NAMED)}.")
    if known:
        lacking = first_few([name for name, _ in known], _MOST_NAMED)
        notes.append(
            "These columns are gone or are now of another kind, so the model gets 0 for them: "
            f"{lacking}."
        )
    absent = [field | {"name": name} for (name, _), field in known.items()]
    return Inherited(fields, absent, inputs + new, notes)


def _key(field: Fitted) -> tuple[str, bool]:
    return field["name"], "labels" in field


def _in_words(of: Input) -> str:
    name, part = of
    return {"value": name, "missing": f"{name} is missing", "=": f"{name} is missing"}.get(
        part, f"{name} = {part[1:61]}"
    )
