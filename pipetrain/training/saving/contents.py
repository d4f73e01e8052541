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
from torch.nn.parameter import UninitializedParameter, is_lazy

from pipetrain.api.errors import InputError
from pipetrain.build.builder import Builder
from pipetrain.checkpoints import frozen
from pipetrain.checkpoints.other_device import load_state, place_optimizer_state
from pipetrain.data.prepare import describe
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import fit_buffers, flags_changed, set_flags
from pipetrain.training.state import RunState

FORMAT_VERSION = 1
_TAG = "__pipetrain__"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def rng_and_modes(state: RunState) -> dict[str, Any]:
    """The state that is set aside while observers run, so it is read before they are called."""
    return {
        "random": rng.get_state(state.device),
        # A schedule may have switched these once, and would not do it again.
        "modes": {
            name: flags_changed(model, state.initial_flags[name])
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
            for name, optimizer in state.optimizers.items()
        },
        "components": {
            key: encode(each.state_dict(), key) for key, each in state.stateful().items()
        },
        "progress": asdict(state.progress),
        "random": encode(before["random"], "run"),
        "modes": before["modes"],
        "data": describe(state.data_info),
    }
    if state.task.settled:
        saved["task"] = encode(state.task.stored(), "task")
    if weights := state.schedules.evaluation_weights():
        saved["evaluation_models"] = {
            name: _weights(state, name, each) for name, each in weights.items()
        }
    if state.frozen_digests:
        saved["frozen_digests"] = dict(state.frozen_digests)
    return saved


def restore(state: RunState, saved: Mapping[str, Any], skip: Collection[str], modes: bool) -> None:
    """The components whose keys are in `skip` were replaced, and start anew."""
    device = state.device
    for name, value in saved["progress"].items():
        if name != "tokens":
            setattr(state.progress, name, value)
    # They follow from the position, and a resume may be the first to need them.
    if (counts := state.token_counts.get("train")) is not None:
        stored = saved["progress"].get("tokens")
        state.progress.tokens = stored or counts.before(
            state.progress.whole_epochs, state.progress.batch
        )
    state.task.restore(saved.get("task"))
    weights = _whole(state, saved, saved["models"], "the checkpoint")
    load_weights(state, weights, "the checkpoint")
    for name, optimizer in state.optimizers.items():
        optimizer.load_state_dict(decode(saved["optimizers"][name], device))
        place_optimizer_state(optimizer)
    for key, component in state.stateful().items():
        if key in saved["components"] and key not in skip:
            load_state(component, decode(saved["components"][key], device), device)
    if modes:
        for name, model in state.models.items():
            set_flags(model, saved["modes"][name])
    rng.set_state(decode(saved["random"], device), device)


def evaluation_weights(
    state: RunState | Builder, saved: Mapping[str, Any], source: str
) -> dict[str, Any]:
    """A whole state dict for each model that is both in the run and in the checkpoint."""
    return _whole(state, saved, {**saved["models"], **saved.get("evaluation_models", {})}, source)


def whole_models(saved: Mapping[str, Any]) -> set[str]:
    """Those that need no first weights, as the checkpoint has all of theirs."""
    return {name for name in saved["models"] if name not in saved.get("frozen_digests", ())}


def _whole(
    state: RunState | Builder, saved: Mapping[str, Any], weights: Mapping[str, Any], source: str
) -> dict[str, Any]:
    digests, locate = saved.get("frozen_digests", {}), state.plan.locate
    return {
        name: frozen.put_back(
            weights[name], digests.get(name, {}), model, f"{locate(f'models.{name}')}: {source}"
        )
        for name, model in state.models.items()
        if name in weights
    }


def load_weights(
    state: RunState | Builder, weights: Mapping[str, Any], source: str, is_own: bool = True
) -> None:
    """Only the run's own weights may change the size of a buffer."""
    for name, model in state.models.items():
        if name in weights:
            try:
                decoded = _each(weights[name], lambda _, item: decode(item, state.device))
                if is_own:
                    fit_buffers(model, decoded, state.device)
                model.load_state_dict(decoded)
            except RuntimeError as error:
                place = state.plan.locate(f"models.{name}")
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
    if is_lazy(value):  # A lazy layer that has not been called yet.
        return {_TAG: "lazy", "value": None}
    if isinstance(value, Tensor):
        stored = value.detach()
        return {_TAG: "device", "value": stored} if tag_devices and not value.is_cpu else stored
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
        array = np.asarray(value)
        items = array.tolist() if array.dtype.kind == "U" else torch.from_numpy(array.copy())
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: tag, "value": items}
    if isinstance(value, PurePath):
        return {_TAG: "path", "value": value.as_posix()}  # Every system reads these slashes.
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
                is_unfit = device.type == "mps" and inner.dtype == torch.float64
                return inner if is_unfit else inner.to(device)
            case "lazy":
                return UninitializedParameter(requires_grad=False, device=device)  # type: ignore[call-arg]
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


def _weights(state: RunState, model: str, weights: Mapping[str, Any]) -> Any:
    kept = frozen.left_out(weights, state.frozen_digests.get(model, {}))
    return _each(kept, lambda key, item: encode(item, f"models.{model}.{key}", tag_devices=False))


def _each(weights: Any, change: Callable[[str, Any], Any]) -> Any:
    # A copy keeps the layer versions that a module's state dict carries.
    changed = copy.copy(weights)
    changed.update({key: change(key, item) for key, item in weights.items()})
    return changed
