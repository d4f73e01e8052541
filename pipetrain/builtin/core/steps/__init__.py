"""The default step: run the model, apply the losses, update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

import pipetrain
from pipetrain import (
    Batch,
    InputError,
    LossName,
    ModelMethods,
    ModelName,
    OptimizerName,
    Outcome,
    RunView,
    StepMethods,
    members_of,
)
from pipetrain.toolkit import Finite, caller, ensemble_outcome

_NOT_EMPTY = Field(min_length=1)


@pipetrain.hookimpl
def pipetrain_steps() -> pipetrain.Factories[pipetrain.Step]:
    return {"supervised": Supervised}


@with_config(ConfigDict(extra="forbid"))
class UpdateTable(TypedDict, total=False):
    """One update of a batch. By default it takes every loss and steps every optimizer."""

    losses: Annotated[list[LossName], _NOT_EMPTY]
    optimizers: list[OptimizerName]
    weights: dict[LossName, Finite]


class Supervised(StepMethods):
    """Passes the input through the models in turn, and minimises the sum of the losses.

    Args:
        models: The models to pass the input through, in order. The default is all, as they are
            written.
        weights: A factor for each named loss in the sum.
        updates: Several updates for each batch, in order, each with its own forward pass. Each is a
            table of `losses`, `optimizers` and `weights`.
    """

    applies_losses = True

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
        for name in models or run.models:
            if any(base.__name__ == "LightningModule" for base in type(run.models[name]).__mro__):
                run.log(
                    f"models.{name} is a LightningModule, of which this step calls only forward. "
                    "To run its training_step and configure_optimizers, use pipetrain-lightning."
                )
        chain = [(run.models[name], caller(run.models[name])) for name in models or run.models]
        self._updates = []
        for table in updates or [UpdateTable()]:
            losses = {name: run.losses[name] for name in table.get("losses", run.losses)}
            if unused := [name for name in table.get("weights", {}) if name not in losses]:
                raise InputError(
                    f'"{unused[0]}" has a weight in an update whose losses leave it out',
                    option="updates",
                )
            shared = {name: weight for name, weight in (weights or {}).items() if name in losses}
            factors = shared | table.get("weights", {}) or None
            self._updates.append((_objective(chain, losses), table.get("optimizers"), factors))
        self.returns_update = len(self._updates)

    def __call__(self, batch: Batch, update: pipetrain.Update) -> Any:
        for objective, optimizers, weights in self._updates:
            output = update(objective, optimizers=optimizers, weights=weights)
        return output


def _objective(
    chain: Sequence[tuple[Any, Callable[[Any], Any]]], losses: Mapping[str, Any]
) -> Callable[[Batch], Outcome]:
    last = chain[-1][0]
    ensemble: Any = last if members_of(last, ModelMethods).is_ensemble else None

    def objective(batch: Batch) -> Outcome:
        output = batch.input
        for model, call_unpacked in chain:
            if model is ensemble and model.training:
                output, members = model(output, with_members=True)
                return ensemble_outcome(output, members, batch.target, losses)
            # A lone tensor, the usual input, has nothing to unpack.
            output = model(output) if hasattr(output, "shape") else call_unpacked(output)
        return Outcome({name: loss(output, batch.target) for name, loss in losses.items()}, output)

    return objective
