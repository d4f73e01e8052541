"""Lays a batch's chats end to end in a few rows, so that little work is spent on padding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Packed(NamedTuple):
    """`position_ids` start again at each chat. `starts` are the chats' offsets in the flat rows."""

    input_ids: Tensor
    position_ids: Tensor
    starts: Tensor


def pack(input_ids: Tensor, lengths: Sequence[int], width: int) -> Packed:
    """`width` is the model's hidden size, which says what a longer row costs in attention."""

    def cost(rows: list[list[int]]) -> float:
        longest = max(sum(lengths[chat] for chat in row) for row in rows)
        return len(rows) * longest * (1 + longest / (3 * width))

    min_rows = -(-sum(lengths) // max(lengths))
    counts = {
        min(max(count, 1), len(lengths))
        for count in (1, min_rows // 2, min_rows - 1, min_rows, min_rows + 1)
    }
    rows = min((_fill_rows(lengths, count) for count in sorted(counts)), key=cost)
    longest = max(sum(lengths[chat] for chat in row) for row in rows)
    sources: list[int] = []
    positions: list[int] = []
    starts = [0] * len(lengths)
    for row in rows:
        end = len(sources) + longest
        for chat in row:
            starts[chat] = len(sources)
            sources += range(chat * input_ids.shape[1], chat * input_ids.shape[1] + lengths[chat])
            positions += range(lengths[chat])
        # Padding is packed as one more chat, with no targets.
        positions += range(end - len(sources))
        sources += [0] * (end - len(sources))
    taken, position_ids = (
        to_device(numbers, input_ids.device).view(-1, longest) for numbers in (sources, positions)
    )
    return Packed(input_ids.flatten()[taken], position_ids, to_device(starts, input_ids.device))


@contextmanager
def known_packing(is_packed: bool) -> Iterator[None]:
    """Tells transformers whether rows are packed. Its own check would sync with the GPU."""
    from transformers import masking_utils

    def find(position_ids: Tensor) -> Tensor | None:
        return (position_ids == 0).cumsum(-1) - 1 if is_packed else None

    names, name = vars(masking_utils), "find_packed_sequence_indices"
    if (original := names.get(name)) is None or torch.compiler.is_compiling():
        yield
        return
    names[name] = find
    try:
        yield
    finally:
        names[name] = original


def to_device(numbers: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    """`torch.tensor(..., device=device)` would wait for the GPU."""
    return torch.as_tensor(numbers).to(device, non_blocking=device.type == "cuda")


def _fill_rows(lengths: Sequence[int], count: int) -> list[list[int]]:
    """The longest chats go first, each to the row that is emptiest."""
    rows: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for chat in sorted(range(len(lengths)), key=lambda chat: -lengths[chat]):
        emptiest = totals.index(min(totals))
        rows[emptiest].append(chat)
        totals[emptiest] += lengths[chat]
    return rows
