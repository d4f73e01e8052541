"""What a data factory returns, and what other components learn about it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from pipetrain.api.errors import InputError

TaskKind = Literal["classification", "regression"]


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
    - `inherit(state)` follows `fit` in a warm start, in place of `load_state_dict`. It puts any new
      inputs after the parent's, and may return lines for the user.
    - `read(path)` yields `(names, input)` pairs of new samples, in stored form, for `predict`.
      Its other parameters get the `[data]` options of those names that `--set` has changed.
    - `open_array(path)` gives the array of new samples in a file other than a .npy, or None.
    - `from_array(rows)` gives `(input, problems)` for some rows of such an array.
    - `recipe()` says in JSON values how raw data becomes the model's input, for `export`.
    - `restore(output)` puts a regression's output back into the target's own units.
    - `default_task(run, **options)` gives the task of a pipeline whose `[task]` has no `use`.
    """

    def __call__(self, batch: Batch, /) -> Batch: ...


@dataclass(frozen=True)
class Data:
    """The splits, with whatever else is known about them.

    A dataset with `get_batch(indices)` is asked for whole batches, and one with `targets` is not
    read through just to learn its labels. `fingerprint`, if it has one, stands for its content.
    Its `sample_keys` identify each sample, and `sample_fields` hold values such as `split.group`.
    `full_size_targets(indices)` lists the targets as they were before they were resized.
    `token_counts` has each sample's number of tokens to predict. With `takes_seeds`, `get_batch`
    also gets a seed for each sample, and must draw from those and from no global generator.
    """

    train: Any
    valid: Any = None
    test: Any = None
    _: KW_ONLY
    task: TaskKind | None = None
    """By default, integer targets are classes."""
    classes: Sequence[str] | None = None
    sample_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each split, a file name or row label for each sample. A plain list is train's."""
    collate: Callable[[list[Any]], Any] | None = None
    preprocess: Preprocess | None = None
    notes: Sequence[str] = ()
    """Lines for the log and the records, such as which files were skipped."""
    after_split: Callable[[Any], Sequence[str] | None] | None = None
    """For a dataset that fits something itself. It gets the indices of the samples of `train` that
    `[split]` has left for training, before the preprocessor is fitted, and may give notes."""
    keep_loaders: bool = False
    """Each split is a DataLoader, or another iterable of batches, and makes its batches itself.
    The step gets each as `batch.input`, just as it was made, and moves it to the device."""
    load_test: Callable[[], Any] | None = None
    """With `keep_loaders` and in place of `test`. It is called once training has ended, and gives
    the test split's loader, or None."""

    def __post_init__(self) -> None:
        if self.load_test is not None and (self.test is not None or not self.keep_loaders):
            raise InputError("load_test needs keep_loaders=True, and takes the place of test")
        given: Any = self.sample_names
        if not isinstance(given, Mapping):
            given = {} if given is None else {"train": [str(name) for name in given]}
        # An array or a column of a table is as good as a list.
        names = {
            key: each.tolist() if hasattr(each, "tolist") else each for key, each in given.items()
        }
        object.__setattr__(self, "sample_names", names)


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """The data as the model will get it. A shape is of one sample, or None if not a tensor."""

    input_shape: tuple[int, ...] | None = None
    input_dtype: str | None = "float32"
    target_shape: tuple[int, ...] | None = ()
    task: TaskKind | None = None
    """None when there is no target."""
    classes: Sequence[str] = ()
    class_counts: Sequence[int] = ()
    """Training samples of each class."""
    may_ignore_targets: bool = False
    """False if it is known that no class target is negative, the usual mark of one to leave out."""
    sizes: Mapping[str, int | None] = field(default_factory=dict)
    """Samples in each split; None for a stream."""
    preprocess: Preprocess | None = None
    output_shape: tuple[int, ...] | None = None
    """What the task wants of a model, unless that is a score a class or the target's own shape."""

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def output_size(self) -> int:
        """How many numbers a model should give for each sample."""
        if self.output_shape is not None:
            return math.prod(self.output_shape)
        if self.task == "classification":
            return self.num_classes
        if self.task is None or self.target_shape is None:
            raise InputError("the data has no tensor target to take the number of outputs from")
        return math.prod(self.target_shape)
