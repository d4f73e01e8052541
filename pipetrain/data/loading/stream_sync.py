"""Keeps the ranks of a job synchronised on a stream, whose length no rank knows beforehand.

Before each batch the ranks exchange what they have read. Otherwise a rank whose stream had ended,
or whose loader hung, would leave the others waiting for its gradients.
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
    """Every rank raises this before the same batch."""


class StreamBatch(NamedTuple):
    """What one process has read of a stream for one batch."""

    batch: Batch
    published: Published
    state: Any = None
    """The stream's state after these samples."""
    digest: int = 0
    is_last: bool = False


def digest_of(batch: Batch, thorough: bool = True) -> int:
    """Unless `thorough`, it covers a few hundred values, which is cheap at any size."""
    digest = 0
    for tensor in nested.tensors_in(batch):
        if tensor.layout == torch.strided and tensor.numel():
            step = 1 if thorough else tensor.numel() // _PROBED_VALUES | 1
            values = tensor.detach().flatten()[::step].cpu().contiguous()
            digest = zlib.crc32(values.view(torch.uint8).numpy().data, digest)
    return digest


class _Report(NamedTuple):
    """What a rank tells the others about its next batch. The size is 0 if its stream has ended."""

    size: int
    is_last: bool
    digest: int
    state: Any


def replicated(split: str, fetches: Iterator[StreamBatch]) -> Iterator[StreamBatch]:
    """For a stream that every rank reads in full. Checks that all ranks get the same batches."""
    while True:
        fetched, reports = _next_on_all_ranks(fetches, None, with_state=False)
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
        if fetched is None:
            return
        yield fetched


def sharded(
    sharding: RankSharding,
    split: str,
    fetches: Iterator[StreamBatch],
    state: Any,
    to_device: Callable[[Batch], Batch],
) -> Iterator[StreamBatch]:
    """For a stream of which each rank reads a shard. A rank that runs out pads until all have.

    The batches are ready for the model. Their `state` lists each rank's `(state, has ended)`.
    """
    for number in itertools.count():
        fetched, reports = _next_on_all_ranks(fetches, state, with_state=True)
        sizes = [report.size for report in reports]
        if not any(sizes):
            return
        are_alike = (
            not number and reports[0].digest and len({report.digest for report in reports}) == 1
        )
        if are_alike and Rule.SAME_DATA_CHECK.applies():
            raise StreamsDiffer(
                f"data: the {split} stream gives every process the same samples, which would count "
                "once for each. Let its set_shard divide them, or remove that method."
            )
        state, is_padding = reports[sharding.rank].state, fetched is None
        if not all(sizes):
            lender = next(rank for rank, size in enumerate(sizes) if size)
            fetched = _lend(sharding, lender, fetched)
            # Only rank 0's BatchNorm statistics are saved, so it takes the lender's batch and the
            # lender pads.
            if lender and sharding.rank in (0, lender):
                is_padding = not is_padding
        assert fetched is not None
        with columns.collecting(None) if is_padding else nullcontext():
            forward(fetched.published)
            part = to_device(fetched.batch)
        yield fetched._replace(
            batch=sharding.uneven_part(part, sizes, is_padding),
            state=[(report.state, report.is_last) for report in reports],
            is_last=all(report.is_last for report in reports),
        )


def _next_on_all_ranks(
    fetches: Iterator[StreamBatch], state: Any, with_state: bool
) -> tuple[StreamBatch | None, list[_Report]]:
    """`state` is this rank's latest. If any rank has given up on its loader, all ranks do."""
    fetched, local = None, None
    try:
        fetched = next(fetches, None)
    except LoaderStalled:
        pass
    else:
        local = _Report(0, True, 0, state)
        if fetched is not None:
            state = fetched.state if with_state else None
            local = _Report(fetched.batch.size, fetched.is_last, fetched.digest, state)
    reports = process_group.all_gather(local)
    if not all(reports):
        raise LoaderStalled
    return fetched, [report for report in reports if report]


def _lend(sharding: RankSharding, lender: int, local: StreamBatch | None) -> StreamBatch:
    """Gives the lender's samples to ranks that have none: all if rank 0 trains on them, or two."""
    lent = None
    if local is not None and sharding.rank == lender:
        batch = local.batch if lender else sharding.stored_layout.cut(local.batch, 0, 2)
        lent = StreamBatch(nested.map_tensors(Tensor.clone, batch), local.published)
    received: StreamBatch = process_group.broadcast(lent, lender)
    return local or received


def _describe(report: _Report) -> str:
    if not report.size:
        return "no samples"
    return f"a batch of {report.size} " + ("as its last" if report.is_last else "with more to come")
