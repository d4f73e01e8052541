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
    """By split, one of the samples' `content` and one of their `origin`, where these are known.

    The origin is their files, places and targets. It stays the same if other columns are chosen
    as inputs, or images are resized.
    """
    samples, found = data.assignment.sample_hashes.samples, {}
    paths = [str(each) for each in plan.data.options.values() if isinstance(each, Path)]
    for code, split in enumerate(SPLITS):
        rows, digests = data.assignment.split == code, {}
        if samples.input is not None:
            digests["content"] = _digest(
                it[rows] for it in (samples.input, samples.target) if it is not None
            )
        if paths and samples.target is not None:
            columns = (samples.source, samples.index, samples.target)
            digests["origin"] = _digest((it[rows] for it in columns), repr(paths))
        if rows.any() and digests:
            found[split] = digests
    return found


def _digest(columns: Iterable[NDArray[Any]], text: str = "") -> str:
    digest = hashlib.sha256(text.encode(errors="replace"))
    for column in columns:
        digest.update(column.tobytes())
    return digest.hexdigest()[:16]
