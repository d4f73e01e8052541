# mypy: disable-error-code="empty-body"
"""What a data factory returns, and what other components learn about it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from pipetrain.api.errors import InputError
from pipetrain.api.members import StateMethods, members_of, optional_attribute, optional_method

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike
    from torch import Tensor

TaskKind = Literal["classification", "regression"]


class Batch(NamedTuple):
    """`size` samples. `input` and `target` are tensors, or tuples, lists or dicts of them."""

    input: Any
    target: Any
    size: int


class NewSamples(NamedTuple):
    """What a preprocessor's `read` yields: one batch for `predict`, in stored form."""

    names: Sequence[str]
    input: Any
    problems: Sequence[str | None] | None = None
    """For each sample, None or the reason why it cannot be answered."""
    sizes: Sequence[tuple[int, int]] | None = None
    """Each sample's height and width before it was resized, if the answers are for that size."""


class Preprocess(Protocol):
    """Turns stored samples into what the model takes, each sample by itself.

    `PreprocessMethods` lists what else it may have.
    """

    def __call__(self, batch: Batch, /) -> Batch: ...


class PreprocessMethods(StateMethods):
    """The optional members of a preprocessor."""

    @optional_method
    def fit(self, batches: Iterable[Batch], /) -> object:
        """Sees the training split once, on the CPU, after `[split]` has been applied."""

    @optional_method
    def inherit(self, parent_state: Any, /) -> Iterable[str] | None:
        """In a warm start, follows `fit` in place of `load_state_dict`.

        It puts any new inputs after the parent's, and may return lines for the user.
        """

    @optional_method
    def read(
        self, path: Path, /, *args: Any, **options: Any
    ) -> Iterable[NewSamples | tuple[Any, ...]]:
        """Yields the `NewSamples` in a file or folder, or tuples of their first fields.

        Its other parameters get the `[data]` options of those names that `--set` has changed.
        """

    @optional_method
    def open_array(self, path: Path, /, *args: Any, **options: Any) -> Any:
        """Gives the array in a file other than a .npy, or None if it holds none.

        Its other parameters get the `[data]` options of those names.
        """

    @optional_method
    def from_array(self, rows: np.ndarray, /) -> tuple[Tensor, Sequence[str | None]]:
        """Converts rows of an array that `predict` got to `(input, problems)`."""

    @optional_method
    def recipe(self) -> Mapping[str, Any]:
        """Says in JSON values how raw data becomes the model's input, for `export`."""

    @optional_method
    def restore(self, output: Tensor, /) -> Tensor:
        """Puts a regression's output back into the target's original units."""

    @optional_method
    def default_task(self, run: Any, /, *args: Any, **options: Any) -> Any:
        """Gives the `Task` of a pipeline whose `[task]` has no `use`."""

    @optional_attribute
    def ignore_index(self) -> int:
        """The label that the data gives to targets that count in no score."""

    @optional_attribute
    def number_inputs(self) -> Sequence[int]:
        """The positions of the inputs that are numbers, and not one-hot categories."""

    @optional_method
    def placement(self, file: Path, /) -> tuple[tuple[int, int], tuple[int, int, int, int]] | None:
        """Gives an image's size, and the box in the image that the model sees."""

    @optional_method
    def default_sizes(self, input: Any, /) -> Sequence[tuple[int, int]] | None:
        """Gives `NewSamples.sizes` for a batch that came without, as an array's rows do."""

    @optional_attribute
    def keeps_shape(self) -> bool:
        """Whether it neither reshapes samples nor fills in NaN, so `predict` may check both."""


class _SplitMethods(StateMethods):
    """The optional members that datasets and streams share."""

    @optional_attribute
    def classes(self) -> Iterable[object]:
        """The names of the classes, if `Data.classes` does not give them."""

    @optional_attribute
    def fingerprint(self) -> str:
        """A string that changes whenever the dataset's content does."""

    @optional_attribute
    def follows_split(self) -> bool:
        """Whether the factory has itself made this held-out split as `[split]` asked."""


class DatasetMethods(_SplitMethods):
    """The optional members of a dataset that is read by index."""

    @optional_method
    def get_batch(self, indices: Tensor, /, *seeds: Any, **options: Any) -> Any:
        """Gives a whole collated batch, and is called in place of indexing."""

    @optional_attribute
    def takes_seeds(self) -> bool:
        """Whether `get_batch` also gets a seed for each sample.

        The dataset must then draw from no global generator.
        """

    @optional_attribute
    def prefers_workers(self) -> bool:
        """Whether `get_batch` is slow enough to be called in loader workers by default."""

    @optional_attribute
    def targets(self) -> Any:
        """Every sample's target, so that the dataset need not be read through to learn them."""

    @optional_attribute
    def sample_keys(self) -> Any:
        """An array with a row that identifies each sample, or a dict of such arrays."""

    @optional_attribute
    def sample_fields(self) -> Mapping[str, Any]:
        """By name, a value for each sample, for `split.group` and `split.time`."""

    @optional_attribute
    def token_counts(self) -> ArrayLike:
        """Each sample's number of tokens to predict."""

    @optional_method
    def in_float64(self) -> Any:
        """Gives the same dataset without rounding to float32, for a float64 model."""

    @optional_method
    def full_size_targets(self, indices: Tensor, /) -> Sequence[Tensor]:
        """Lists the targets as they were before they were resized."""


class StreamMethods(_SplitMethods):
    """The optional members of a dataset that can only be iterated."""

    @optional_method
    def set_epoch(self, epoch: int, /) -> object:
        """Is called before each pass. Epochs count from 0."""

    @optional_method
    def set_shard(self, rank: int, world_size: int, /) -> object:
        """Tells the stream to give only that process's part."""

    @optional_attribute
    def shards_by_worker(self) -> bool:
        """Whether the stream divides itself among loader workers, by `get_worker_info`."""


@dataclass(frozen=True)
class Data:
    """The splits, with whatever else is known about them.

    Each split is a dataset, which may have `DatasetMethods`, or a stream, with `StreamMethods`.
    """

    train: Any
    valid: Any = None
    test: Any = None
    _: KW_ONLY
    task: TaskKind | None = None
    """By default, integer targets are classes."""
    classes: Sequence[str] | None = None
    class_key: str = "labels"
    """Where a target that is a dict has its class numbers, which a warm start renumbers."""
    sample_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By split, a file name or row label for each sample. A plain list is for train."""
    collate: Callable[[list[Any]], Any] | None = None
    preprocess: Preprocess | None = None
    notes: Sequence[str] = ()
    """Lines for the log and the records, such as which files were skipped."""
    after_split: Callable[[Any], Sequence[str] | None] | None = None
    """For a dataset that fits something itself. It gets the indices of `train` that `[split]` has
    left for training, before the preprocessor is fitted. It may return notes."""
    keep_loaders: bool = False
    """Whether each split is a DataLoader, or another iterable of batches, that makes its own
    batches. The step gets each batch unchanged as `batch.input`, and moves it to the device."""
    load_test: Callable[[], Any] | None = None
    """Replaces `test`, with `keep_loaders`. It is called once training has ended, and gives the
    test split's loader, or None."""

    def __post_init__(self) -> None:
        if self.load_test is not None and (self.test is not None or not self.keep_loaders):
            raise InputError("load_test needs keep_loaders=True, and takes the place of test")
        given: Any = self.sample_names
        if not isinstance(given, Mapping):
            given = {} if given is None else {"train": [str(name) for name in given]}
        # An array or a column of a table is as good as a list.
        by_split = {
            split: names.tolist() if hasattr(names, "tolist") else names
            for split, names in given.items()
        }
        object.__setattr__(self, "sample_names", by_split)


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
    """False if no class target is negative, which is the usual mark of a target to leave out."""
    sizes: Mapping[str, int | None] = field(default_factory=dict)
    """Samples in each split; None for a stream."""
    preprocess: Preprocess | None = None
    output_shape: tuple[int, ...] | None = None
    """The output shape that the task wants, unless that is one score a class or the target's
    shape."""

    @property
    def preprocess_methods(self) -> PreprocessMethods:
        """The preprocessor's optional members. All are None if there is no preprocessor."""
        return members_of(self.preprocess, PreprocessMethods)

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
