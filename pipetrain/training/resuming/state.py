"""A run's whole state as values that `torch.load(weights_only=True)` accepts, and back."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pipetrain.api.errors import InputError
from pipetrain.training import randomness
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.data.prepare import describe
from pipetrain.training.modes import flags_changed, set_flags

FORMAT_VERSION = 1
_TAG = "__pipetrain__"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def ambient(run: Assembly) -> dict[str, Any]:
    """The state that is set aside while observers run, so it is read before they are called."""
    return {
        "random": randomness.get_state(run.facts.device),
        # A schedule may have switched these once, and would not do it again.
        "modes": {
            name: flags_changed(model, run.flags_as_built[name])
            for name, model in run.facts.models.items()
        },
    }


def capture(run: Assembly, ambient: Mapping[str, Any]) -> dict[str, Any]:
    facts = run.facts
    state: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "step": facts.progress.step,
        "models": {
            name: _weights(name, model.state_dict()) for name, model in facts.models.items()
        },
        "optimizers": {
            name: encode(optimizer.state_dict(), f"optimizers.{name}", tag_devices=False)
            for name, optimizer in facts.optimizers.items()
        },
        "components": {key: encode(each.state_dict(), key) for key, each in run.stateful().items()},
        "progress": asdict(facts.progress),
        "random": encode(ambient["random"], "run"),
        "modes": ambient["modes"],
        "data": describe(run.view.data),
    }
    if weights := run.schedules.evaluation_weights():
        state["evaluation_models"] = {name: _weights(name, each) for name, each in weights.items()}
    return state


def restore(run: Assembly, state: Mapping[str, Any], skip: Collection[str], modes: bool) -> None:
    """The components whose keys are in `skip` were replaced, and start anew."""
    facts, device = run.facts, run.facts.device
    for name, value in state["progress"].items():
        setattr(facts.progress, name, value)
    load_weights(run, state["models"], "the checkpoint")
    for name, optimizer in facts.optimizers.items():
        optimizer.load_state_dict(decode(state["optimizers"][name], device))
    for key, component in run.stateful().items():
        if key in state["components"] and key not in skip:
            component.load_state_dict(decode(state["components"][key], device))
    if modes:
        for name, model in facts.models.items():
            set_flags(model, state["modes"][name])
    randomness.set_state(decode(state["random"], device), device)


def evaluation_weights(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state["models"], **state.get("evaluation_models", {})}


def load_weights(run: Assembly, weights: Mapping[str, Any], source: str) -> None:
    for name, model in run.facts.models.items():
        if name in weights:
            try:
                model.load_state_dict(
                    _each(weights[name], lambda _, item: decode(item, run.facts.device))
                )
            except RuntimeError as error:
                place = run.plan.locate(f"models.{name}")
                raise InputError(
                    f"{place}: it does not fit the weights in {source}. {error}"
                ) from None


def encode(value: Any, where: str, tag_devices: bool = True) -> Any:
    """Common types that a safe load rejects are spelt out; any other is refused by name."""

    def inner(item: Any, key: Any) -> Any:
        return encode(item, f"{where}[{key!r}]", tag_devices)

    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        # On the CPU, so that the file also loads on a machine without the device.
        stored = value if is_lazy(value) else value.detach().cpu()
        return {_TAG: "device", "value": stored} if tag_devices and not value.is_cpu else stored
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
        array = np.asarray(value)
        items = array.tolist() if array.dtype.kind == "U" else torch.from_numpy(array.copy())
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: tag, "value": items}
    if isinstance(value, PurePath):
        return {_TAG: "path", "value": str(value)}
    if isinstance(value, deque):
        return {_TAG: "deque", "value": inner(list(value), 0), "maxlen": value.maxlen}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, dict):
        items = {_key(key, where): inner(item, key) for key, item in value.items()}
        return kind(items) if kind in (OrderedDict, Counter) else items
    if kind in (list, tuple, set):
        return kind(inner(item, position) for position, item in enumerate(value))
    raise InputError(
        f"{where}: a checkpoint cannot hold a value of type {kind.__name__}, since loading one "
        "must never run code; let state_dict() give tensors, arrays and plain Python values"
    )


def _key(key: Any, where: str) -> Any:
    return key.item() if isinstance(key, np.generic) else encode(key, f"a key of {where}")


def decode(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict) and _TAG in value:
        inner = decode(value["value"], device)
        match value[_TAG]:
            case "device":
                return inner.to(device)
            case "path":
                return Path(inner)
            case "deque":
                return deque(inner, value["maxlen"])
            case tag:
                array = inner.numpy() if isinstance(inner, Tensor) else np.array(inner)
                return array if tag == "array" else array[()]
    if isinstance(value, dict):
        return type(value)({key: decode(item, device) for key, item in value.items()})
    if type(value) in (list, tuple, set):
        return type(value)(decode(item, device) for item in value)
    return value


def _weights(model: str, weights: Mapping[str, Any]) -> Any:
    return _each(
        weights, lambda key, item: encode(item, f"models.{model}.{key}", tag_devices=False)
    )


def _each(weights: Any, change: Callable[[str, Any], Any]) -> Any:
    # A copy keeps the layer versions that a module's state dict carries.
    changed = copy.copy(weights)
    changed.update({key: change(key, item) for key, item in weights.items()})
    return changed
