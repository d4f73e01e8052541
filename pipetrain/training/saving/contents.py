"""Captures a run's whole state for a checkpoint, and restores it from one."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from pipetrain.build.weights import load_weights, whole_weights
from pipetrain.checkpoints import frozen
from pipetrain.checkpoints.encoding import FORMAT_VERSION, decode, encode, map_state_dict
from pipetrain.checkpoints.other_device import load_state, place_optimizer_state
from pipetrain.data.prepare import describe
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import flags_changed, set_flags
from pipetrain.training.state import RunState


def rng_and_modes(state: RunState) -> dict[str, Any]:
    """The state that is set aside while observers run, so it is read before they are called."""
    return {
        "random": rng.get_state(state.device),
        # A schedule may have switched these once, and would not do it again.
        "modes": {
            name: flags_changed(model, state.parts.initial_flags[name])
            for name, model in state.models.items()
        },
    }


def capture(state: RunState, before: Mapping[str, Any]) -> dict[str, Any]:
    """`before` is what `rng_and_modes` gave. The tensors are the run's own, on their devices."""
    saved: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "reading_version": state.data.reading_version,
        "step": state.progress.step,
        "models": {
            name: _weights(state, name, model.state_dict()) for name, model in state.models.items()
        },
        "optimizers": {
            name: encode(optimizer.state_dict(), f"optimizers.{name}", tag_devices=False)
            for name, optimizer in state.parts.optimizers.items()
        },
        "components": {
            key: encode(each.state_dict(), key) for key, each in state.stateful().items()
        },
        "progress": asdict(state.progress),
        "random": encode(before["random"], "run"),
        "modes": before["modes"],
        "data": describe(state.view.data),
    }
    if state.task.settled:
        saved["task"] = encode(state.task.stored(), "task")
    if weights := state.schedules.evaluation_weights():
        saved["evaluation_models"] = {
            name: _weights(state, name, each) for name, each in weights.items()
        }
    if state.parts.frozen_digests:
        saved["frozen_digests"] = dict(state.parts.frozen_digests)
    return saved


def restore(state: RunState, saved: Mapping[str, Any], skip: Collection[str], modes: bool) -> None:
    """The components whose keys are in `skip` were replaced, and start anew."""
    device = state.device
    for name, value in saved["progress"].items():
        if name != "tokens":
            setattr(state.progress, name, value)
    # They follow from the position, and a resume may be the first to need them.
    if (counts := state.parts.token_counts.get("train")) is not None:
        stored = saved["progress"].get("tokens")
        state.progress.tokens = stored or counts.before(
            state.progress.whole_epochs, state.progress.batch
        )
    state.task.restore(saved.get("task"))
    weights = whole_weights(state.parts, saved, saved["models"], "the checkpoint")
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


def _weights(state: RunState, model: str, weights: Mapping[str, Any]) -> Any:
    kept = frozen.left_out(weights, state.parts.frozen_digests.get(model, {}))
    return map_state_dict(
        kept, lambda key, item: encode(item, f"models.{model}.{key}", tag_devices=False)
    )
