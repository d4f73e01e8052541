"""Digests that tell whether two runs are scored on the same samples."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pipetrain.data.prepare import PreparedData
from pipetrain.pipeline.plan import Plan
from pipetrain.records.record import SPLITS


def split_digests(plan: Plan, data: PreparedData) -> dict[str, dict[str, str]]:
    """By split, a digest of the samples' `content` and of their `origin`, where these are known.

    The origin is the data's paths, and the samples' indices and targets. It stays the same if other
    columns are chosen as inputs, or images are resized.
    """
    samples, by_split = data.assignment.sample_hashes.samples, {}
    paths = [str(option) for option in plan.data.options.values() if isinstance(option, Path)]
    for code, split in enumerate(SPLITS):
        rows, digests = data.assignment.split == code, {}
        if samples.input is not None:
            digests["content"] = _digest(
                column[rows] for column in (samples.input, samples.target) if column is not None
            )
        if paths and samples.target is not None:
            columns = (samples.source, samples.index, samples.target)
            digests["origin"] = _digest((column[rows] for column in columns), repr(paths))
        if rows.any() and digests:
            by_split[split] = digests
    return by_split


def _digest(columns: Iterable[NDArray[Any]], text: str = "") -> str:
    digest = hashlib.sha256(text.encode(errors="replace"))
    for column in columns:
        digest.update(column.tobytes())
    return digest.hexdigest()[:16]
