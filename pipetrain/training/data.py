"""From what a data factory returned to feeds, and to the DataInfo that other components see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipetrain.api.data import Data, DataInfo, Task
from pipetrain.api.errors import InputError, suggest
from pipetrain.pipeline.settings import LoaderSettings, SplitSettings
from pipetrain.training import workers
from pipetrain.training.feed import Feed, Finisher, is_whole_batch
from pipetrain.training.fingerprint import fingerprint
from pipetrain.training.samples import Picker, Samples, spread
from pipetrain.training.split import carve

SPLITS = ("train", "valid", "test")
_MOST_CLASSES = 10_000_000


class OnDemand(Sequence[Any]):
    """A sequence that may cost a pass over the data, and so waits until a component reads it."""

    def __init__(self, compute: Callable[[], list[Any]]) -> None:
        self._compute = compute

    @cached_property
    def _items(self) -> list[Any]:
        return self._compute()

    @property
    def known(self) -> bool:
        return "_items" in vars(self)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._items == list(other)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True)
class Prepared:
    splits: Mapping[str, Samples]
    finish: Finisher
    info: DataInfo
    fingerprint: str
    notes: Sequence[str]

    def sampled(self, most: int) -> "Prepared":
        """For a trial: a few samples from all over each split."""
        few = {name: each.select(spread(len(each), most)) for name, each in self.splits.items()}
        return replace(self, splits=few)

    def feeds(self, loader: LoaderSettings, augment: Sequence[Any], seed: int) -> dict[str, Feed]:
        feeds = {
            name: Feed(name, samples, self.finish, loader.batch_size, seed)
            for name, samples in self.splits.items()
        }
        feeds["train"] = replace(
            feeds["train"],
            repeat=True,
            shuffle=loader.shuffle,
            drop_last=loader.drop_last,
            augment=augment,
        )
        if not feeds["train"].epoch_batches:
            raise InputError(
                f"it leaves no batch: there are {len(self.splits['train'])} training samples, "
                f"and batch_size is {loader.batch_size}",
                option="loader.drop_last",
            )
        return {
            name: replace(feed, workers=_worker_count(feed, loader.workers))
            for name, feed in feeds.items()
        }


def as_data(built: Any) -> Data:
    if isinstance(built, Data):
        return built
    if not isinstance(built, Mapping):
        return Data(built)
    for name in built:
        if name not in SPLITS:
            hint = 'did you mean "valid"?' if str(name).startswith("val") else suggest(name, SPLITS)
            raise InputError(f'it returned a split named "{name}"; {hint}')
    if "train" not in built:
        raise InputError('it returned no "train" split')
    return Data(**built)


def prepare(data: Data, picker: Picker, settings: SplitSettings, device: torch.device) -> Prepared:
    given = {
        name: _samples(name, getattr(data, name), picker, data.sample_names.get(name))
        for name in SPLITS
        if getattr(data, name) is not None
    }
    stored = given["train"].peek(given["train"].rows[:1])
    task = "regression" if picker.target_is_input else _task(stored.target, data.task)
    labelled = task == "classification" and _is_integer(stored.target)
    notes = list(data.notes)
    splits = carve(given, settings, labelled and stored.target.numel() == 1, notes.append)
    train = splits["train"]

    if data.preprocess is not None and hasattr(data.preprocess, "fit"):
        data.preprocess.fit(train.scan())
    finish = Finisher(device, data.preprocess, picker.target_is_input, labelled)
    example = finish(stored)

    classes: Sequence[str] = ()
    counts: Sequence[int] = ()
    if task == "classification":
        stated = (
            getattr(given["train"].dataset, "classes", None)
            if data.classes is None
            else data.classes
        )
        if stated is not None:
            classes = [str(name) for name in stated]
        elif labelled:
            classes = OnDemand(lambda: _numbered_classes(given))
        else:
            classes = [str(number) for number in range(max(2, example.target.numel()))]
    if labelled:
        counts = OnDemand(lambda: _class_counts(train.labels, len(classes)))
    info = DataInfo(
        input_shape=_shape(example.input),
        input_dtype=_dtype(example.input),
        target_shape=_shape(example.target),
        task=task,
        classes=classes,
        class_counts=counts,
        sizes={name: len(samples) for name, samples in splits.items()},
        preprocess=data.preprocess,
    )
    return Prepared(splits, finish, info, fingerprint(splits), notes)


def describe(info: DataInfo) -> dict[str, Any]:
    """As plain values, from which `DataInfo(**values)` is rebuilt without the data."""
    return {
        name: list(value) if isinstance(value, OnDemand) else value
        for name, value in vars(info).items()
        if name != "preprocess" and not (isinstance(value, OnDemand) and not value.known)
    }


def _samples(name: str, dataset: Any, picker: Picker, names: Sequence[str] | None) -> Samples:
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "get_batch")
    if not (indexable and hasattr(dataset, "__len__")):
        raise InputError(
            f"its {name} split is a {type(dataset).__name__}; it must be a dataset, with "
            "__len__ and __getitem__, and the host does the batching"
        )
    if not len(dataset):
        raise InputError(f"its {name} split has no samples")
    return Samples.of(dataset, picker, names)


def _task(target: Any, stated: Task | None) -> Task | None:
    if target is None:
        return None
    return stated or ("classification" if _is_integer(target) else "regression")


def _is_integer(target: Any) -> bool:
    return isinstance(target, Tensor) and not target.is_floating_point()


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape[1:]) if isinstance(value, Tensor) else None


def _dtype(value: Any) -> str | None:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else None


def _numbered_classes(splits: Mapping[str, Samples]) -> list[str]:
    largest = max(int(samples.labels.max()) for samples in splits.values())
    if largest >= _MOST_CLASSES:
        raise InputError(
            f"integer targets are taken as classes numbered from 0, but one is {largest:,}; "
            "for a regression, make them floats"
        )
    return [str(number) for number in range(largest + 1)]


def _class_counts(labels: Tensor, classes: int) -> list[int]:
    return torch.bincount(labels[(labels >= 0) & (labels < classes)], minlength=classes).tolist()


def _worker_count(feed: Feed, asked: int | str) -> int:
    dataset = feed.samples.dataset
    if hasattr(dataset, "state_dict"):
        # A worker would change its own copy of the state, out of a checkpoint's reach.
        return 0
    if isinstance(asked, int):
        return asked
    ready = feed.samples.tensors is not None or isinstance(dataset, list | tuple | Tensor)
    quick = (ready or hasattr(dataset, "get_batch")) and all(map(is_whole_batch, feed.augment))
    return 0 if quick else min(workers.default_count(), feed.epoch_batches - 1)
