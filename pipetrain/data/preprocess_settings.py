"""Records a preprocessor's attributes, so that `predict` can rebuild it without the data.

Calling its class gives the default arguments, and the data factory may have passed others.
"""

import ast
import hashlib
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch

from pipetrain.api.members import StateMethods, members_of

_MAX_DEPTH = 5
_MAX_LITERAL_LENGTH = 1000
# Longer text may be a key or a password, which does not belong in a run's record.
_MAX_TEXT_LENGTH = 16


def settings_of(preprocess: object) -> dict[str, str]:
    """Each attribute as a Python literal if it is small, or else as "#" and a digest."""
    return {name: _setting(value) for name, value in _attributes(preprocess).items()}


def apply_settings(preprocess: object, settings: Mapping[str, str]) -> None:
    """Sets each attribute whose value was recorded as a literal."""
    for name in _attributes(preprocess).keys() & settings.keys():
        with suppress(ValueError, SyntaxError):  # A digest, or a number such as inf.
            object.__setattr__(preprocess, name, ast.literal_eval(settings[name]))


def has_settings(preprocess: object, settings: Mapping[str, str]) -> bool:
    if members_of(preprocess, StateMethods).load_state_dict is not None:
        # An attribute that is missing after the state is loaded is a cache, or is only for `fit`.
        return settings_of(preprocess).items() <= settings.items()
    return settings_of(preprocess) == settings


def _setting(value: Any) -> str:
    if _is_literal(value) and len(repr(value)) <= _MAX_LITERAL_LENGTH:
        return repr(value)
    try:
        return f"#{_digest(value, _MAX_DEPTH)[:16]}"
    except Exception:
        # An odd attribute must not stop a run. A random digest matches no other.
        return f"#{uuid.uuid4().hex}"


def _attributes(value: object) -> dict[str, Any]:
    state = object.__getstate__(value)  # With __slots__, it is a pair of dicts.
    parts = state if isinstance(state, tuple) else (state,)
    return {
        name: attribute
        for part in parts
        if isinstance(part, dict)
        for name, attribute in part.items()
    }


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MAX_LITERAL_LENGTH and all(map(_is_literal, value))
    if type(value) is str:
        return len(value) <= _MAX_TEXT_LENGTH
    return value is None or type(value) in (bool, int, float)


def _digest(value: Any, depth: int) -> str:
    content: Any
    if isinstance(value, str | int | float):
        content = value
    elif isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().flatten().contiguous()
        content = (
            value.dtype,
            value.shape,
            hashlib.sha256(dense.view(torch.uint8).numpy().data).digest(),
        )
    elif isinstance(value, np.ndarray):
        content = value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    elif not depth:
        content = type(value).__qualname__
    elif isinstance(value, Mapping):
        content = [_digest(item, depth - 1) for item in value.items()]
    elif isinstance(value, list | tuple):
        content = [_digest(item, depth - 1) for item in value]
    elif isinstance(value, set | frozenset):
        content = sorted(_digest(item, depth - 1) for item in value)
    elif isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        content = value.__qualname__, _digest(closure, depth - 1)
    elif repr(value) == object.__repr__(value) or isinstance(value, torch.nn.Module):
        content = type(value).__qualname__, _digest(getattr(value, "__dict__", None), depth - 1)
    else:
        content = re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
    return hashlib.sha256(repr(content).encode()).hexdigest()
