"""A short digest of the data, by which a resume notices that it has changed."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain.data.samples import IndexedSplit, StreamSplit, evenly_spaced
from pipetrain.torch_utils import nested

_PROBED_SAMPLES = 32


def fingerprint(splits: Mapping[str, IndexedSplit | StreamSplit]) -> str:
    """Covers tensors in memory in full, and other data by size, labels, names and a few samples."""
    digest = hashlib.sha256()
    hashed: set[int] = set()
    for name, samples in splits.items():
        declared = samples.methods.fingerprint
        if isinstance(samples, StreamSplit):
            digest.update(f"{name} {declared}".encode())
            continue
        tensors = [samples.rows]
        if declared is not None:
            digest.update(str(declared).encode())
        elif samples.tensors is None:
            probes = samples.rows[evenly_spaced(len(samples), _PROBED_SAMPLES)]
            once, again = (_digest(samples.peek(probes)) for _ in range(2))
            # A dataset with a generator of its own never gives the same samples twice.
            digest.update(once if once == again else b"")
            tensors += nested.tensors_in(samples.listed_targets)
            digest.update(repr(samples.names and list(samples.names)).encode())
        elif id(samples.dataset) not in hashed:
            hashed.add(id(samples.dataset))
            tensors += samples.tensors
        digest.update(name.encode() + _digest(tensors))
    return digest.hexdigest()[:16]


def _digest(value: Any) -> bytes:
    if nested.is_sparse(value):
        entries = value.detach().to_sparse_coo().coalesce()
        return _digest([*value.shape, entries.indices(), entries.values()])
    if isinstance(value, Tensor):
        digest = hashlib.sha256(f"{value.dtype} {list(value.shape)}".encode())
        digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.digest()
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return hashlib.sha256(b"".join(map(_digest, items))).digest()
    return repr(value).encode() if isinstance(value, str | bytes | int | float) else b""
