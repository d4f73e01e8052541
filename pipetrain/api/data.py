"""What a data factory returns, and what other components learn about it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from pipetrain.api.errors import InputError

Task = Literal["classification", "regression"]


class Batch(NamedTuple):
    """`size` samples. `input` and `target` are tensors, or tuples, lists or dicts of them."""

    input: Any
    target: Any
    size: int


class Preprocess(Protocol):
    """Turns stored samples into what the model takes, each sample by itself.

    Optional methods:

    - `fit(batches)` sees the training split once, after `[split]` has carved it.
    - `state_dict()` and `load_state_dict(state)` keep what was fitted with the run.
    - `read(path)` yields `(names, input)` pairs of new samples, in stored form, for `predict`.
      Its other parameters get the `[data]` options of those names that `--set` has changed.
    - `restore(output)` puts a regression's output back into the target's own units.
    """

    def __call__(self, batch: Batch, /) -> Batch: ...


@dataclass(frozen=True)
class Data:
    """The splits, with whatever else is known about them.

    A dataset with `get_batch(indices)` is asked for whole batches, and one with `targets` is not
    read through just to learn its labels. `fingerprint`, if it has one, stands for its content.
    """

    train: Any
    valid: Any = None
    test: Any = None
    _: KW_ONLY
    task: Task | None = None
    """By default, integer targets are classes."""
    classes: Sequence[str] | None = None
    sample_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each split, a file name or row label for each sample."""
    collate: Callable[[list[Any]], Any] | None = None
    preprocess: Preprocess | None = None
    notes: Sequence[str] = ()
    """Lines for the log and the records, such as which files were skipped."""


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """The data as the model will get it. A shape is of one sample, or None if not a tensor."""

    input_shape: tuple[int, ...] | None = None
    input_dtype: str | None = "float32"
    target_shape: tuple[int, ...] | None = ()
    task: Task | None = None
    """None when there is no target."""
    classes: Sequence[str] = ()
    class_counts: Sequence[int] = ()
    """Training samples of each class."""
    may_ignore_targets: bool = False
    """False if it is known that no class target is negative, the usual mark of one to leave out."""
    sizes: Mapping[str, int | None] = field(default_factory=dict)
    """Samples in each split; None for a stream."""
    preprocess: Preprocess | None = None

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def output_size(self) -> int:
        """How many numbers a model should give for each sample."""
        if self.task == "classification":
            return self.num_classes
        if self.task is None or self.target_shape is None:
            raise InputError("the data has no tensor target to take the number of outputs from")
        return math.prod(self.target_shape)
