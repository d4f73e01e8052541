"""A cell's stored form, which depends on that cell alone and so means the same for every file.

It is a number, or the digest of a category, held as two float32 parts whose sum has 48 bits. So a
timestamp keeps its seconds until the training mean is subtracted, on any device.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipetrain import InputError

_LARGEST = 1e37


def store_numbers(values: "pd.Series[float]", path: Path) -> Tensor:
    for _, problem in too_large(values):
        raise InputError(f"{path}: {problem}")
    return split_float64(torch.tensor(values.to_numpy(np.float64)))


def too_large(values: "pd.Series[float]") -> Iterator[tuple[Any, str]]:
    """The number of each row whose value a float32 cannot hold, with an error message."""
    is_beyond = np.abs(values.to_numpy()) > _LARGEST
    if is_beyond.any():
        for row, value in values[is_beyond].items():
            yield row, f'row {row}, column "{values.name}": {value:g} is beyond ±{_LARGEST:g}'


def digest(label: str) -> int:
    return int.from_bytes(hashlib.blake2b(label.encode(), digest_size=6).digest())


def split_float64(values: Tensor) -> Tensor:
    """Adds a last axis with each value as a float32, and the remainder."""
    high = values.float()
    return torch.stack([high, (values - high.double()).float()], dim=-1)


def join_float64(parts: Tensor) -> Tensor:
    return parts.double().sum(-1)
