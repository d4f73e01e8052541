"""Captures a run's whole state for a checkpoint, and restores it from one."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any, Literal

from pipetrain.build.weights import complete_weights, load_weights
from pipetrain.checkpoints import frozen
from pipetrain.checkpoints.encoding import FORMAT_VERSION, decode, encode, map_state_dict
from pipetrain.checkpoints.other_device import load_state, place_optimizer_state
from pipetrain.data.prepare import info_as_dict
from pipetrain.distributed.strategy import StateDicts
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import flags_changed, set_flags
from pipetrain.training.state import RunState

Scope = Literal["models", "weights", "checkpoint"]
"""What to capture: the models; the models and their averaged weights; or all that is trained."""


def rng_and_modes(state: RunState) -> dict[str, Any]:
    """The state that `observing` replaces, so it must be read before a saver is called."""
    return {
        "random": rng.get_state(state.device),
        # A schedule may have switched these once, and would not do it again.
        "modes": {
            name: flags_changed(model, state.parts.initial_flags[name])
            for name, model in state.models.items()
        },
    }


def local_state_dicts(state: RunState, scope: Scope) -> StateDicts:
    """This rank's share of the state that a strategy may have sharded."""
    local: StateDicts = {
        "models": {name: model.state_dict() for name, model in state.models.items()}
    }
    if scope == "checkpoint":
        optimizers = state.parts.optimizers
        local["optimizers"] = {name: optimizers[name].state_dict() for name in optimizers}
        local["components"] = {
            key: component.state_dict()
            for key, component in state.stateful().items()
            if key.partition(".")[0] in ("losses", "step", "schedules")
        }
    if scope != "models":
        local["evaluation_models"] = state.schedules.evaluation_weights()
    return local


def capture(
    state: RunState, rng_and_modes: Mapping[str, Any], gathered: StateDicts | None = None
) -> dict[str, Any]:
    """A checkpoint's contents. The tensors are not copied, and stay on their devices.

    `gathered` comes from `Strategy.gather_state`. Without it, this rank's own state is taken.
    """
    whole = gathered or local_state_dicts(state, "checkpoint")
    states = whole["components"]
    saved: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "reading_version": state.data.reading_version,
        "step": state.progress.step,
        "models": _encode_models(state, whole["models"]),
        "optimizers": {
            name: encode(state_dict, f"optimizers.{name}", tag_devices=False)
            for name, state_dict in whole["optimizers"].items()
        },
        "components": {
            key: encode(states[key] if key in states else component.state_dict(), key)
            for key, component in state.stateful().items()
        },
        "progress": asdict(state.progress),
        "random": encode(rng_and_modes["random"], "run"),
        "modes": rng_and_modes["modes"],
        "data": info_as_dict(state.view.data),
    }
    if state.task.settled:
        saved["task"] = encode(state.task.stored(), "task")
    if whole["evaluation_models"]:
        saved["evaluation_models"] = _encode_models(state, whole["evaluation_models"])
    if state.parts.frozen_digests:
        saved["frozen_digests"] = dict(state.parts.frozen_digests)
    return saved


def restore(state: RunState, saved: Mapping[str, Any], skip: Collection[str], modes: bool) -> None:
    """Skips the components in `skip`, which were replaced. `modes` restores the layers' flags."""
    device = state.device
    for name, value in saved["progress"].items():
        if name != "tokens":
            setattr(state.progress, name, value)
    # The token count follows from the position, for a checkpoint that did not store it.
    if (counts := state.parts.token_counts.get("train")) is not None:
        stored = saved["progress"].get("tokens")
        state.progress.tokens = stored or counts.before(
            state.progress.whole_epochs, state.progress.batch
        )
    state.task.restore(saved.get("task"))
    weights = complete_weights(state.parts, saved, saved["models"], "the checkpoint")
    load_weights(state.parts, weights, "the checkpoint")
    for name, optimizer in state.parts.optimizers.items():
        optimizer.load_state_dict(decode(saved["optimizers"][name], device))
        place_optimizer_state(optimizer)
    for key, component in state.stateful().items():
        if key in saved["components"] and key not in skip:
            load_state(component, decode(saved["components"][key], device), device)
    if modes:
        for name, model in state.models.items():
            set_flags(model, saved["modes"][name])
    rng.set_state(decode(saved["random"], device), device)


def _encode_models(state: RunState, models: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encode_weights(state, name, weights) for name, weights in models.items()}


def _encode_weights(state: RunState, model: str, weights: Mapping[str, Any]) -> Any:
    kept = frozen.without_frozen(weights, state.parts.frozen_digests.get(model, {}))
    return map_state_dict(
        kept, lambda key, item: encode(item, f"models.{model}.{key}", tag_devices=False)
    )
