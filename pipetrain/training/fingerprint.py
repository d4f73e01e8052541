"""A short digest of the data, by which a resume notices that it has changed."""

import hashlib
from collections.abc import Mapping

import torch

from pipetrain.training import nested
from pipetrain.training.samples import Samples, spread
from pipetrain.training.streams import Stream

_PROBED_SAMPLES = 32


def fingerprint(splits: Mapping[str, Samples | Stream]) -> str:
    """Covers all of tensors in memory. Of other data: its size, labels, names and a few samples."""
    digest = hashlib.sha256()
    hashed: set[int] = set()
    for name, samples in splits.items():
        stated = getattr(samples.dataset, "fingerprint", None)
        if isinstance(samples, Stream):
            digest.update(f"{name} {stated}".encode())
            continue
        tensors = [samples.rows]
        if stated is not None:
            digest.update(str(stated).encode())
        elif samples.tensors is None:
            probes = samples.rows[spread(len(samples), _PROBED_SAMPLES)]
            tensors += nested.tensors_in([samples.peek(probes), samples.stated_targets])
            digest.update(repr(samples.names and list(samples.names)).encode())
        elif id(samples.dataset) not in hashed:
            hashed.add(id(samples.dataset))
            tensors += samples.tensors
        for tensor in tensors:
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(
                tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()[:16]
