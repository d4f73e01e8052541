"""The default step: run the model, apply the losses, update."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from pipetrain import (
    Batch,
    InputError,
    LossName,
    ModelName,
    OptimizerName,
    Outcome,
    RunView,
    Update,
)
from pipetrain.builtin.options import Finite

if TYPE_CHECKING:
    from torch import nn

_NOT_EMPTY = Field(min_length=1)


@with_config(ConfigDict(extra="forbid"))
class UpdateTable(TypedDict, total=False):
    """One update of a batch. By default it takes every loss and steps every optimizer."""

    losses: Annotated[list[LossName], _NOT_EMPTY]
    optimizers: list[OptimizerName]
    weights: dict[LossName, Finite]


class Supervised:
    """Passes the input through the models in turn, and minimises the sum of the losses.

    `updates` makes several updates in each batch, in order, each with its own forward pass.
    """

    def __init__(
        self,
        run: RunView,
        *,
        models: Annotated[list[ModelName], _NOT_EMPTY] | None = None,
        weights: dict[LossName, Finite] | None = None,
        updates: Annotated[list[UpdateTable], _NOT_EMPTY] | None = None,
    ) -> None:
        if not run.losses:
            raise InputError("there is nothing to minimise; add a [loss] table")
        chain = [caller(run.models[name]) for name in models or run.models]
        self._updates = []
        for table in updates or [UpdateTable()]:
            losses = {name: run.losses[name] for name in table.get("losses", run.losses)}
            if unused := [name for name in table.get("weights", {}) if name not in losses]:
                raise InputError(
                    f'"{unused[0]}" has a weight in an update whose losses leave it out',
                    option="updates",
                )
            shared = {name: each for name, each in (weights or {}).items() if name in losses}
            own_weights = shared | table.get("weights", {}) or None
            self._updates.append((_objective(chain, losses), table.get("optimizers"), own_weights))

    def __call__(self, batch: Batch, update: Update) -> Any:
        for objective, optimizers, weights in self._updates:
            output = update(objective, optimizers=optimizers, weights=weights)
        return output


def _objective(
    chain: Sequence[Callable[[Any], Any]], losses: Mapping[str, Any]
) -> Callable[[Batch], Outcome]:
    def objective(batch: Batch) -> Outcome:
        output = batch.input
        for call in chain:
            output = call(output)
        return Outcome({name: loss(output, batch.target) for name, loss in losses.items()}, output)

    return objective


def caller(model: nn.Module) -> Callable[[Any], Any]:
    """Calls the model, unpacking a tuple, list or dict unless `forward` takes it whole."""
    parameters = inspect.signature(model.forward).parameters
    required = [
        each
        for each in parameters.values()
        if each.default is each.empty
        and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    takes_one = len(required) == 1
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def names_parameters(keys: Mapping[str, Any]) -> bool:
        return required[0].name in keys and (takes_any_keyword or keys.keys() <= parameters.keys())

    def call(inputs: Any) -> Any:
        if isinstance(inputs, (tuple, list)) and not takes_one:
            return model(*inputs)
        if isinstance(inputs, Mapping) and (not takes_one or names_parameters(inputs)):
            return model(**inputs)
        return model(inputs)

    return call
