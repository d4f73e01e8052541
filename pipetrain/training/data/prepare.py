"""From what a data factory returned to feeds, and to the DataInfo that other components see."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pipetrain.api.data import Data, DataInfo, Task
from pipetrain.api.errors import InputError, suggest
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.settings import LoaderSettings, SplitSettings
from pipetrain.training.data import workers
from pipetrain.training.data.feed import Feed, Finisher, is_whole_batch
from pipetrain.training.data.fingerprint import fingerprint
from pipetrain.training.data.samples import Picker, Samples
from pipetrain.training.data.split import carve
from pipetrain.training.data.streams import Stream, StreamFeed, is_stream
from pipetrain.training.processes.world import World

Split = Samples | Stream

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
    splits: Mapping[str, Split]
    finish: Finisher
    info: DataInfo
    fingerprint: str
    notes: Sequence[str]

    def sampled(self, most: int) -> "Prepared":
        """For a trial: a few samples from all over each split."""
        return replace(
            self, splits={name: each.sampled(most) for name, each in self.splits.items()}
        )

    def feed(
        self, split: str, plan: Plan, world: World, augment: Sequence[Any] | None = None
    ) -> Feed | StreamFeed:
        """For training if `augment` is given, even empty, and otherwise one plain pass."""
        samples, loader = self.splits[split], plan.loader
        training = augment is not None
        if training and loader.balance and (isinstance(samples, Stream) or not self._has_labels):
            raise InputError(
                "it needs a dataset of known length with one class for each sample",
                option="loader.balance",
            )
        if training and loader.drop_last and (samples.size or math.inf) < loader.batch_size:
            raise InputError(
                f"it leaves no batch: there are {samples.size} training samples, and batch_size is "
                f"{loader.batch_size}",
                option="loader.drop_last",
            )
        shared: dict[str, Any] = {
            "finish": self.finish,
            "batch_size": loader.batch_size,
            "seed": plan.run.seed,
            "repeat": training,
            "drop_last": training and loader.drop_last,
            "augment": augment or (),
            "workers": _worker_count(samples, loader, augment or ()),
            "world": world.for_training(loader.batch_size) if training else world,
        }
        if isinstance(samples, Stream):
            return StreamFeed(split, samples, **shared)
        shuffle, balance = training and loader.shuffle, training and loader.balance
        return Feed(split, samples, shuffle=shuffle, balance=balance, **shared)

    @property
    def _has_labels(self) -> bool:
        return self.finish.class_targets and self.info.target_shape in ((), (1,))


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


def prepare(
    data: Data,
    picker: Picker,
    settings: SplitSettings,
    device: torch.device,
    known_classes: Sequence[str] | None = None,
) -> Prepared:
    """`known_classes`, from an earlier attempt, saves reading the data through to count them."""
    given = {
        name: _split(name, getattr(data, name), picker, data.sample_names.get(name))
        for name in SPLITS
        if getattr(data, name) is not None
    }
    stored = given["train"].first()
    task = "regression" if picker.target_is_input else _task(stored.target, data.task)
    labelled = task == "classification" and _is_integer(stored.target)
    notes = list(data.notes)
    splits = _carved(given, settings, labelled and stored.target.numel() == 1, notes)
    train = splits["train"]

    if data.preprocess is not None and hasattr(data.preprocess, "fit"):
        # Shuffled, so that a fit that stops early has not seen only the first classes.
        data.preprocess.fit((train.shuffled() if isinstance(train, Samples) else train).scan())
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
        stated = known_classes if stated is None else stated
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
        may_ignore_targets=labelled and not all(map(_known_non_negative, splits.values())),
        sizes={name: samples.size for name, samples in splits.items()},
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


def _split(name: str, dataset: Any, picker: Picker, names: Sequence[str] | None) -> Split:
    usable = is_stream(dataset) or hasattr(dataset, "__len__")
    if not usable or isinstance(dataset, DataLoader | str | set):
        raise InputError(
            f"its {name} split is a {type(dataset).__name__}; give a dataset or an iterable of "
            "samples, for the host does the batching"
        )
    split = Stream(dataset, picker) if is_stream(dataset) else Samples.of(dataset, picker, names)
    if not (split.head(1) if isinstance(split, Stream) else split.size):
        raise InputError(f"its {name} split has no samples")
    if isinstance(split, Stream) and split.is_one_shot and name == "valid":
        raise InputError("its valid split is a generator, which can be read only once")
    return split


def _carved(
    given: dict[str, Split], settings: SplitSettings, labelled: bool, notes: list[str]
) -> dict[str, Split]:
    indexed = {name: each for name, each in given.items() if isinstance(each, Samples)}
    if len(indexed) == len(given):
        return dict(carve(indexed, settings, labelled, notes.append))
    if any((settings.train, settings.valid, settings.test, settings.subset)):
        raise InputError("a stream cannot be divided; let the data give each split", option="split")
    return given


def _task(target: Any, stated: Task | None) -> Task | None:
    if target is None:
        return None
    return stated or ("classification" if _is_integer(target) else "regression")


def _known_non_negative(split: Split) -> bool:
    return split.stated_targets is not None and not (split.stated_targets < 0).any()


def _is_integer(target: Any) -> bool:
    return isinstance(target, Tensor) and not target.is_floating_point()


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape[1:]) if isinstance(value, Tensor) else None


def _dtype(value: Any) -> str | None:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else None


def _numbered_classes(splits: Mapping[str, Split]) -> list[str]:
    largest = max(int(samples.labels.max()) for samples in splits.values())
    if largest >= _MOST_CLASSES:
        raise InputError(
            f"integer targets are taken as classes numbered from 0, but one is {largest:,}; "
            "for a regression, make them floats"
        )
    return [str(number) for number in range(largest + 1)]


def _class_counts(labels: Tensor, classes: int) -> list[int]:
    return torch.bincount(labels[(labels >= 0) & (labels < classes)], minlength=classes).tolist()


def _has_state(component: Any) -> bool:
    return hasattr(component, "state_dict") and bool(component.state_dict())


def _worker_count(samples: Split, loader: LoaderSettings, augment: Sequence[Any]) -> int:
    dataset = samples.dataset
    if any(_has_state(each) for each in (dataset, *augment, samples.picker.collate)):
        # A worker would change its own copy of the state, out of a checkpoint's reach.
        return 0
    asked = workers.default_count() if loader.workers == "auto" else loader.workers
    if isinstance(samples, Stream):
        if getattr(dataset, "shards_by_worker", False):
            return asked
        return 0 if samples.is_one_shot or loader.workers == "auto" else min(asked, 1)
    if loader.workers != "auto":
        return asked
    in_memory = samples.is_whole_batch or isinstance(dataset, list | tuple | Tensor)
    if (
        in_memory
        and all(map(is_whole_batch, augment))
        and not getattr(dataset, "prefers_workers", False)
    ):
        return 0
    return min(asked, (len(samples) - 1) // loader.batch_size)
