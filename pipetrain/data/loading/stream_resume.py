"""Returns a train stream to its position inside an epoch, even if its `state_dict` is lossy.

A stream may have no state, or a state that loses samples: with a shuffle buffer it has the position
in the source, but not the buffered samples. So a resume reads the last batch again from the state
before it. If other samples come, the resume replays the epoch from its start.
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
    """How the latest batch was read."""

    number: int
    size: int
    seed: int
    digest: int
    """The digest of the batch's last item."""


class StreamPosition(TypedDict):
    """What a checkpoint inside an epoch holds in place of the stream's own state."""

    state: Any
    state_before: Any
    state_at_start: Any
    epoch: int
    last_batch: LastBatch
    first_item: int
    """A digest of the first item that the stream gave when the run began."""


def is_position(saved: Any) -> TypeGuard[StreamPosition]:
    return isinstance(saved, dict) and saved.keys() == StreamPosition.__required_keys__


def stream_state(saved: Any) -> Any:
    return saved["state"] if is_position(saved) else saved


def digest_of_item(item: Any, digest: int = 0) -> int:
    """Quick enough for every batch. It skips objects of unknown types."""
    if isinstance(item, Tensor):
        item = as_array(nested.stored_values(item))
    if isinstance(item, Mapping):
        item = list(item.values())
    is_list = isinstance(item, tuple | list)
    is_numbers = is_list and all(type(part) in (int, float) for part in item)
    if is_numbers or isinstance(item, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(item).encode(), digest)
    if hasattr(item, "__array_interface__") and (array := np.asarray(item)).dtype != object:
        return zlib.crc32(array.tobytes(), digest)
    if is_list:
        for part in item:
            digest = digest_of_item(part, digest)
    return digest


@dataclass(frozen=True)
class RestartPoint:
    """A point in an epoch from which a stream gives the same batches again."""

    stream: Any
    load: Callable[[Any], None]
    epoch: int
    number: int
    """The number of the next batch."""
    state: Any
    has_ended: bool = False
    """Whether the state is from the end of the previous epoch, and so gives one empty pass."""

    def rewind(self) -> None:
        if self.state is not None:
            self.load(self.state)
        if (set_epoch := members_of(self.stream, StreamMethods).set_epoch) is not None:
            set_epoch(self.epoch)
            if self.number:  # `set_epoch` may have rewound the stream.
                self.load(self.state)
        if self.has_ended:
            list(itertools.islice(self.stream, 1))

    def digest(self, count: int, seed: int = 0) -> int | None:
        """The digest of the last of the next `count` items, or None if there are none."""
        with rng.fork_rng(seed=seed), columns.collecting(None):
            self.rewind()
            items = list(itertools.islice(self.stream, count))
        return digest_of_item(items[-1]) if items else None


def find_restart(
    stream: Any, load: Callable[[Any], None], position: StreamPosition, first_item: int | None
) -> RestartPoint | None:
    """None for a stream that never repeats itself, such as a live feed, which simply continues."""
    last, has_same_start = position["last_batch"], position["first_item"] == first_item
    start = RestartPoint(stream, load, position["epoch"], 0, position["state_at_start"])
    if position["state"] is None:
        return start if has_same_start else None
    if start.digest(1) is None:
        start = replace(start, has_ended=True)
    before_last = start
    if last["number"]:
        before_last = RestartPoint(
            stream, load, start.epoch, last["number"], position["state_before"]
        )
    if before_last.digest(last["size"], last["seed"]) == last["digest"]:
        return before_last
    if start.digest(last["size"]) != start.digest(last["size"]):
        return None
    if not has_same_start:
        raise InputError(
            "data: the train stream has other samples or another order than before, so it cannot "
            "go on inside an epoch. If it shuffles, give that a seed. To keep the weights, start a "
            "new run with run.weights set to this one"
        )
    return start
