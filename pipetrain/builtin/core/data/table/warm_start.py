"""Keeps a parent run's inputs in their places and on their scales, and appends any new inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pipetrain.builtin.core.data.table.encoders import Encoder, Input, from_state, model_inputs
from pipetrain.toolkit import first_few, loose_name

UNUSED: Input = ("", "")
"""An input that is always 0, and only keeps the later inputs in their places."""
_MAX_NAMED = 8


class Inherited(NamedTuple):
    """A table's encoding that begins with the inputs of the parent's."""

    encoders: list[Encoder]
    absent: list[Encoder]
    """For the parent's fields that this table lacks. A later table may have them again."""
    inputs: list[Input]
    notes: list[str]


def positions(inputs: Sequence[Input], encoders: Sequence[Encoder]) -> list[int]:
    """The index of each of `inputs` among those that the encoders give, or -1."""
    indices = {model_input: index for index, model_input in enumerate(model_inputs(encoders))}
    return [indices.get(model_input, -1) for model_input in inputs]


def inherit(fitted: Sequence[Encoder], state: Mapping[str, Any]) -> Inherited | None:
    """Merges newly fitted encoders into a parent's `state`. None if they share no field."""
    names = {encoder.name for encoder in fitted}
    spelling = {loose_name(name): name for name in names}

    def respelt(name: str) -> str:
        return name if name in names else spelling.get(loose_name(name), name)

    stored = [from_state(field) for field in (*state["fields"], *state.get("absent", ()))]
    parents: dict[tuple[str, str], Any] = {
        (respelt(parent.name), parent.kind): parent for parent in stored
    }
    if parents.keys().isdisjoint((encoder.name, encoder.kind) for encoder in fitted):
        return None
    inputs = [(respelt(name), part) for name, part in state.get("inputs", model_inputs(stored))]
    encoders = []
    for encoder in fitted:
        merged, untrained = encoder.inherit(parents.pop((encoder.name, encoder.kind), encoder))
        encoders.append(merged)
        if untrained:
            inputs = [UNUSED if old in untrained else old for old in inputs]

    taken = set(inputs)
    new = [model_input for model_input in model_inputs(encoders) if model_input not in taken]
    notes = ["The columns keep the scaling and the categories that the weights were trained with."]
    if new:
        notes.append(f"New inputs: {first_few(list(map(_describe, new)), _MAX_NAMED)}.")
    if parents:
        lacking = first_few([name for name, _ in parents], _MAX_NAMED)
        notes.append(
            "These columns are gone or are now of another kind, so the model gets 0 for them: "
            f"{lacking}."
        )
    absent = [replace(parent, name=name) for (name, _), parent in parents.items()]
    return Inherited(encoders, absent, inputs + new, notes)


def _describe(model_input: Input) -> str:
    name, part = model_input
    if part in ("missing", "="):
        return f"{name} is missing"
    return name if part == "value" else f"{name} = {part[1:61]}"
