"""`sample_keys` for torchvision's own datasets, from the arrays and files behind their transforms.

That is many times quicker than reading the samples, and sees through any random augmentation.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

_MAX_FILES = 200_000
_MAX_BYTES = 2**31
# Where torchvision's datasets list their images, as paths or as (path, label).
_FILE_LISTS = ("samples", "_samples", "_image_files", "_images")


def torchvision_keys(dataset: Any) -> Mapping[str, Any]:
    """Empty for any other dataset, and for a subclass that overrides `__getitem__`."""
    owner = next((base for base in type(dataset).__mro__ if "__getitem__" in vars(base)), object)
    if not owner.__module__.startswith("torchvision.datasets."):
        return {}
    attributes = vars(dataset)
    data = attributes.get("data")
    if isinstance(data, np.ndarray | Tensor) and len(data) == len(dataset):
        return {f"images {list(data.shape[1:])}": data}
    for listed in (attributes.get(name, ()) for name in _FILE_LISTS):
        if len(listed) == len(dataset) <= _MAX_FILES:
            with suppress(OSError, TypeError):  # A bad file fails in its step.
                files = [row[0] if isinstance(row, tuple | list) else row for row in listed]
                return _file_digests(files)
    return {}


def _file_digests(files: list[Any]) -> Mapping[str, Any]:
    sample = files[:: len(files) // 100 + 1]
    if np.mean(list(map(os.path.getsize, sample))) * len(files) > _MAX_BYTES:
        return {}
    digests = [hashlib.sha256(Path(file).read_bytes()).digest()[:8] for file in files]
    return {"file digest": np.frombuffer(b"".join(digests), "<u8")}
