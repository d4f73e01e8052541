"""Objects that the caller of `train` supplied. They outlive a session, and may be edited."""

from collections.abc import Iterator, Mapping
from functools import partial
from inspect import isfunction
from typing import Any

from torch import Tensor, nn

from pipetrain.api.members import has_state
from pipetrain.build.stored_plan import latest_live_objects
from pipetrain.pipeline.changes import Change
from pipetrain.training.state import RunState


def have_state(state: RunState) -> bool:
    """Whether any live object has state, which training changes in place."""
    return any(not isinstance(live, type) and has_state(live) for live in state.plan.live.values())


def optimizer_options(state: RunState) -> dict[str, dict[str, str]]:
    """Each live optimizer's options as text, since the pipeline cannot show them."""
    return {
        name: {
            option: ", ".join(str(group.get(option)) for group in optimizer.param_groups)
            for option in optimizer.defaults
        }
        for name, optimizer in state.parts.optimizers.items()
        if f"optimizers.{name}" in state.plan.live
    }


def recorded_options(state: RunState, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The live optimizers' first and latest options, for the record."""
    current = optimizer_options(state)
    return {"first": attributes.get("live_optimizers", {}).get("first", current), "latest": current}


def edits(state: RunState, attributes: Mapping[str, Any]) -> Iterator[Change]:
    """What the caller has changed since the last attempt, which no pipeline text shows."""
    known = attributes.get("live_optimizers", {})
    for name, options in optimizer_options(state).items():
        for option, value in options.items():
            # A new optimizer has the first values, and a reused one those that training left.
            before = [version[name].get(option) for version in known.values() if name in version]
            if before and value not in before:
                yield Change(f"optimizers.{name}.{option}", before[-1], value)
    for key, earlier in latest_live_objects.get(state.folder, {}).items():
        replaced = state.plan.live.get(key, earlier) is not earlier
        if replaced and key.startswith("losses.") and not key.endswith(".use"):
            yield Change(key, _describe(earlier), _describe(state.plan.live[key]))


def _describe(live: Any) -> str:
    """A module's repr leaves out its options, and a plain object's has only its address."""
    if isinstance(live, Tensor | partial) or not hasattr(live, "__dict__") or isfunction(live):
        return repr(live)
    buffers = dict(live.named_buffers()) if isinstance(live, nn.Module) else {}
    options: dict[str, Any] = {
        name: value
        for name, value in vars(live).items()
        if isinstance(value, int | float | str) and name != "training" and name[0] != "_"
    }
    # Other buffers may be a state that training has changed.
    options |= {
        name: buffer.tolist() for name, buffer in buffers.items() if name.endswith("weight")
    }
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"{type(live).__name__}({arguments})"
