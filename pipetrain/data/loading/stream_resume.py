"""Gets a train stream back to where it was inside an epoch, whatever its `state_dict` is worth.

A stream may have no state, or one that loses samples: with a shuffle buffer it has the place in the
source, but not the samples that were waiting. So a resume reads the last batch again from the state
before it. If other samples come, it reads on from the epoch's start.
"""

import itertools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict, TypeGuard

import numpy as np
from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import StreamMethods
from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.data.input_hashes import as_array
from pipetrain.torch_utils import nested, rng


class LastBatch(TypedDict):
    """How a batch was read."""

    number: int
    size: int
    seed: int
    digest: int
    """Of its last item."""


class Position(TypedDict):
    """What a checkpoint has in place of the stream's own state, inside an epoch."""

    state: Any
    state_before: Any
    state_at_start: Any
    epoch: int
    last_batch: LastBatch
    first_item: int
    """A digest of the first item that the stream gave when the run began."""


def is_position(saved: Any) -> TypeGuard[Position]:
    return isinstance(saved, dict) and saved.keys() == Position.__required_keys__


def own_state(saved: Any) -> Any:
    return saved["state"] if is_position(saved) else saved


def digest_of_item(item: Any, digest: int = 0) -> int:
    """Quick enough for every batch. It passes over objects that it does not know."""
    if isinstance(item, Tensor):
        item = as_array(nested.stored_values(item))
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(item).encode(), digest)
    is_list = isinstance(item, tuple | list)
    if is_list and all(type(each) in (int, float) for each in item):
        return zlib.crc32(repr(item).encode(), digest)
    if hasattr(item, "__array_interface__") and (array := np.asarray(item)).dtype != object:
        return zlib.crc32(array.tobytes(), digest)
    for each in item if is_list else ():
        digest = digest_of_item(each, digest)
    return digest


@dataclass(frozen=True)
class Restart:
    """A place in an epoch from which a stream gives the batches that it gave before."""

    stream: Any
    load: Callable[[Any], None]
    epoch: int
    number: int
    """Of the batch that comes next."""
    state: Any
    has_ended: bool = False
    """Whether the state is of the end of the epoch before, and so gives one empty pass."""

    def rewind(self) -> None:
        if self.state is not None:
            self.load(self.state)
        if (set_epoch := members_of(self.stream, StreamMethods).set_epoch) is not None:
            set_epoch(self.epoch)
            if self.number:  # That may have rewound it.
                self.load(self.state)
        if self.has_ended:
            list(itertools.islice(self.stream, 1))

    def digest(self, count: int, seed: int = 0) -> int | None:
        """Of the item that comes after `count - 1` others, if one does."""
        with rng.fork_rng(seed=seed), columns.collecting(None):
            self.rewind()
            items = list(itertools.islice(self.stream, count))
        return digest_of_item(items[-1]) if items else None


def find_restart(
    stream: Any, load: Callable[[Any], None], position: Position, first_item: int | None
) -> Restart | None:
    """None for a stream that never repeats itself, such as a live feed. It simply goes on."""
    last, begins_alike = position["last_batch"], position["first_item"] == first_item
    start = Restart(stream, load, position["epoch"], 0, position["state_at_start"])
    if position["state"] is None:
        return start if begins_alike else None
    if start.digest(1) is None:
        start = replace(start, has_ended=True)
    near = start
    if last["number"]:
        near = Restart(stream, load, start.epoch, last["number"], position["state_before"])
    if near.digest(last["size"], last["seed"]) == last["digest"]:
        return near
    if start.digest(last["size"]) != start.digest(last["size"]):
        return None
    if not begins_alike:
        raise InputError(
            "data: the train stream has other samples or another order than before, so it cannot "
            "go on inside an epoch. If it shuffles, give that a seed. To keep the weights, start a "
            "new run with run.weights set to this one"
        )
    return start
