"""Keeps the ranks of a job in step on a stream, whose length none of them knows beforehand.

Before each batch they tell one another what they have. Otherwise a rank whose stream had ended, or
whose loader hung, would leave the rest waiting for its gradients.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.data.loading.loader import Published, forward
from pipetrain.data.loading.stalls import LoaderStalled
from pipetrain.distributed import process_group
from pipetrain.distributed.sharding import RankSharding
from pipetrain.torch_utils import nested

_PROBED_VALUES = 251
_ADVICE = (
    "Every process must get the same samples in the same order, and takes its own part of each "
    "batch. For each to read only its part, give the stream a method set_shard(rank, world_size)."
)


class StreamsDiffer(InputError):
    """Every rank sees this before the same batch."""


class Piece(NamedTuple):
    """What one process has read of a stream for one batch."""

    batch: Batch
    published: Published
    state: Any = None
    """The stream's own, after these samples."""
    digest: int = 0
    is_last: bool = False


def digest_of(batch: Batch, thorough: bool = True) -> int:
    """Unless `thorough`, of a few hundred values, which costs next to nothing at any size."""
    digest = 0
    for tensor in nested.tensors_in(batch):
        if tensor.layout == torch.strided and tensor.numel():
            step = 1 if thorough else tensor.numel() // _PROBED_VALUES | 1
            values = tensor.detach().flatten()[::step].cpu().contiguous()
            digest = zlib.crc32(values.view(torch.uint8).numpy().data, digest)
    return digest


class _Report(NamedTuple):
    """What a rank tells the others of its next piece. The size is 0 if its stream has ended."""

    size: int
    is_last: bool
    digest: int
    state: Any


def shared(sharding: RankSharding, split: str, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Every rank reads the whole stream, so all must have the same."""
    while True:
        piece, reports = _next_everywhere(pieces, None, with_state=False)
        first = reports[0]
        for rank, other in enumerate(reports):
            if (other.size, other.is_last) != (first.size, first.is_last):
                raise StreamsDiffer(
                    f"data: the {split} stream differs between the processes. Process 0 has "
                    f"{_describe(first)}, and process {rank} has {_describe(other)}. {_ADVICE}"
                )
            if other.digest != first.digest and Rule.SAME_DATA_CHECK.applies():
                raise StreamsDiffer(
                    f"data: the {split} stream gives processes 0 and {rank} different samples, so "
                    f"some would be left out. {_ADVICE}"
                )
        if piece is None:
            return
        yield piece


def divided(
    sharding: RankSharding,
    split: str,
    pieces: Iterator[Piece],
    state: Any,
    to_device: Callable[[Batch], Batch],
) -> Iterator[Piece]:
    """Every rank reads its own shard, and one that has run out pads until all have.

    Gives pieces that are ready for the model, with each rank's `(state, has ended)` as their state.
    """
    for number in itertools.count():
        piece, reports = _next_everywhere(pieces, state, with_state=True)
        sizes = [each.size for each in reports]
        if not any(sizes):
            return
        are_alike = not number and reports[0].digest and len({it.digest for it in reports}) == 1
        if are_alike and Rule.SAME_DATA_CHECK.applies():
            raise StreamsDiffer(
                f"data: the {split} stream gives every process the same samples, which would count "
                "once for each. Let its set_shard divide them, or remove that method."
            )
        state, is_padding = reports[sharding.rank].state, piece is None
        if not all(sizes):
            lender = next(rank for rank, size in enumerate(sizes) if size)
            piece = _lend(sharding, lender, piece)
            # Rank 0's BatchNorm statistics are the ones kept, so it takes over the lender's turn.
            if lender and sharding.rank in (0, lender):
                is_padding = not is_padding
        assert piece is not None
        with columns.collecting(None) if is_padding else nullcontext():
            forward(piece.published)
            part = to_device(piece.batch)
        yield piece._replace(
            batch=sharding.uneven_part(part, sizes, is_padding),
            state=[(each.state, each.is_last) for each in reports],
            is_last=all(each.is_last for each in reports),
        )


def _next_everywhere(
    pieces: Iterator[Piece], state: Any, with_state: bool
) -> tuple[Piece | None, list[_Report]]:
    """`state` is this rank's so far. If any rank has given up on its loader, all do."""
    piece, own = None, None
    try:
        piece = next(pieces, None)
    except LoaderStalled:
        pass
    else:
        own = _Report(0, True, 0, state)
        if piece is not None:
            state = piece.state if with_state else None
            own = _Report(piece.batch.size, piece.is_last, piece.digest, state)
    reports = process_group.all_gather(own)
    if not all(reports):
        raise LoaderStalled
    return piece, [each for each in reports if each]


def _lend(sharding: RankSharding, lender: int, own: Piece | None) -> Piece:
    """Ranks with no samples get the lender's: all if rank 0 is to count them, or else two."""
    lent = None
    if own is not None and sharding.rank == lender:
        batch = own.batch if lender else sharding.stored_layout.cut(own.batch, 0, 2)
        lent = Piece(nested.map_tensors(Tensor.clone, batch), own.published)
    received: Piece = process_group.broadcast(lent, lender)
    return own or received


def _describe(report: _Report) -> str:
    if not report.size:
        return "no samples"
    return f"a batch of {report.size} " + ("as its last" if report.is_last else "with more to come")
