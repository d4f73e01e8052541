"""Nested values as flat tables of checksums, to say exactly where two of them differ."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

Digests = dict[str, str]


def digests(values: Mapping[str, Any]) -> Digests:
    return {path: digest for name, value in values.items() for path, digest in _leaves(value, name)}


def differences(before: Digests, after: Digests) -> list[str]:
    return [path for path in before | after if before.get(path) != after.get(path)]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _leaves(item, f"{path}[{position}]")
    elif isinstance(value, set):
        yield path, repr(sorted(map(repr, value)))
    elif isinstance(value, Tensor) and not is_lazy(value):
        flat = value.detach().to_dense().cpu().reshape(-1).contiguous()
        yield path, f"{value.shape} {value.dtype} {zlib.crc32(flat.view(torch.uint8).numpy().data)}"
    else:
        yield path, repr(value)
