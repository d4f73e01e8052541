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
    """Whether any has state. Training changes it in place, so only a checkpoint keeps step 0."""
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
    """Those options as they first were and as they are now, for the record."""
    now = optimizer_options(state)
    return {"first": attributes.get("live_optimizers", {}).get("first", now), "latest": now}


def edits(state: RunState, attributes: Mapping[str, Any]) -> Iterator[Change]:
    """What the caller has changed since the last attempt, which no pipeline text shows."""
    known = attributes.get("live_optimizers", {})
    for name, options in optimizer_options(state).items():
        for option, value in options.items():
            # Built anew it is as it was at the start, and kept it is as training left it.
            before = [each[name].get(option) for each in known.values() if name in each]
            if before and value not in before:
                yield Change(f"optimizers.{name}.{option}", before[-1], value)
    for key, earlier in latest_live_objects.get(state.folder, {}).items():
        replaced = state.plan.live.get(key, earlier) is not earlier
        if replaced and key.startswith("losses.") and not key.endswith(".use"):
            yield Change(key, _described(earlier), _described(state.plan.live[key]))


def _described(live: Any) -> str:
    """A module's repr leaves out its options, and a plain object's has only its address."""
    if isinstance(live, Tensor | partial) or not hasattr(live, "__dict__") or isfunction(live):
        return repr(live)
    buffers = dict(live.named_buffers()) if isinstance(live, nn.Module) else {}
    options: dict[str, Any] = {
        name: each
        for name, each in vars(live).items()
        if isinstance(each, int | float | str) and name != "training" and name[0] != "_"
    }
    # Other buffers may be a state that training has changed.
    options |= {name: each.tolist() for name, each in buffers.items() if name.endswith("weight")}
    return f"{type(live).__name__}({', '.join(f'{k}={it!r}' for k, it in options.items())})"
