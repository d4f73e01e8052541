"""Converts a checkpoint's values to what `torch.load(weights_only=True)` accepts, and back."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter, is_lazy

from pipetrain.api.errors import InputError

FORMAT_VERSION = 1
PREPROCESS_KEY = "data:preprocess"
_TAG = "__pipetrain__"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def encode(value: Any, where: str, tag_devices: bool = True) -> Any:
    """Common types that a safe load rejects become tagged dicts. Any other is refused by name."""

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


def map_state_dict(weights: Any, change: Callable[[str, Any], Any]) -> Any:
    # A copy keeps the layer versions that a module's state dict carries.
    changed = copy.copy(weights)
    changed.update({key: change(key, item) for key, item in weights.items()})
    return changed


def whole_models(saved: Mapping[str, Any]) -> set[str]:
    """The models whose weights are all in the checkpoint, with no frozen ones left out."""
    return {name for name in saved["models"] if name not in saved.get("frozen_digests", ())}
