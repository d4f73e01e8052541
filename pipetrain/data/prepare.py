"""From what a data factory returned to loaders, and to the DataInfo that other components see."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipetrain.api.data import Batch, Data, DataInfo, PreprocessMethods, TaskKind
from pipetrain.api.domain import Domain
from pipetrain.api.errors import InputError, suggest
from pipetrain.api.members import has_state, members_of
from pipetrain.api.reading import Rule, reading_version
from pipetrain.data.kept.batches import KeptLoader
from pipetrain.data.kept.loaders import KeptLoaders
from pipetrain.data.loading import workers
from pipetrain.data.loading.loader import BatchLoader, ToDevice, is_whole_batch, publishing
from pipetrain.data.loading.loader import Loader as Loader
from pipetrain.data.loading.stream_resume import digest_of_item
from pipetrain.data.loading.streams import StreamLoader
from pipetrain.data.samples import Collator, IndexedSplit, Split, StreamSplit, is_stream
from pipetrain.data.splits.assignment import Assignment, assign
from pipetrain.data.splits.fingerprint import fingerprint
from pipetrain.data.splits.inherited import InheritedData
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.split_choice import choose_fields
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.settings import LoaderSettings, SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.own_generators import about_own_generators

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

    def __deepcopy__(self, memo: Any) -> "OnDemand":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker gets only what has been read already."""
        return list, (self._items if self.known else [],)


@dataclass(frozen=True)
class PreparedData:
    """The carved splits, with their fitted preprocessing and what is known about them."""

    splits: Mapping[str, Split]
    to_device: ToDevice
    info: DataInfo
    fingerprint: str
    notes: Sequence[str]
    assignment: Assignment
    inherited_notes: Sequence[str]
    """What was taken over from weights that exist already."""
    example: Batch
    """The first training sample, as the model gets it."""
    reading_version: int = field(default_factory=reading_version, kw_only=True)
    loader_settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """What [loader] takes over from a DataLoader."""
    kept: KeptLoaders | None = field(default=None, kw_only=True)
    """The data's own loaders, if they make the batches."""
    most: int | None = field(default=None, kw_only=True)
    """The samples after which a pass of theirs ends, in a short run."""

    def sampled(self, most: int) -> "PreparedData":
        """For a short run: a few samples from all over each split."""
        if self.kept is not None:
            return replace(self, most=most)
        return replace(
            self, splits={name: each.sampled(most) for name, each in self.splits.items()}
        )

    def looking(self) -> AbstractContextManager[None]:
        """For reading samples outside a pass, which must not advance the data's own loaders."""
        return self.kept.looking() if self.kept else nullcontext()

    def training_samples(self, count: int, plan: Plan) -> Batch:
        loader = self.sampled(count).loader("train", plan, Strategy())
        with rng.fork_rng(self.to_device.device), publishing():
            return loader.replace(batch_size=count).first_batch()

    def loader(
        self, split: str, plan: Plan, strategy: Strategy, augment: Sequence[Any] | None = None
    ) -> Loader:
        """For training if `augment` is given, even empty, and otherwise one plain pass."""
        loader, training = plan.loader, augment is not None
        if self.kept is not None:
            # Train's samples stand in for a test split that is still to be loaded.
            samples, device = self.splits.get(split, self.splits["train"]), self.to_device.device
            size, seed = loader.batch_size, plan.run.seed
            return KeptLoader(split, samples, self.kept, size, seed, device, training, self.most)
        samples = self.splits[split]
        if (
            training
            and loader.balance
            and (isinstance(samples, StreamSplit) or not self._has_labels)
        ):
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
            "to_device": self.to_device,
            "batch_size": loader.batch_size,
            "seed": plan.run.seed,
            "repeat": training,
            "drop_last": training and loader.drop_last,
            "augment": augment or (),
            "workers": _worker_count(samples, loader, augment or ()),
            "seeds_own_generators": Rule.SEED_DATASET_GENERATORS.applies(self.reading_version),
            "sharding": strategy.sharding(loader.batch_size, training),
        }
        if isinstance(samples, StreamSplit):
            checks = training and Rule.EXACT_STREAM_RESUME.applies(self.reading_version)
            first_item = digest_of_item(samples.head(1)) if checks else None
            return StreamLoader(split, samples, first_item=first_item, **shared)
        shuffle, balance = training and loader.shuffle, training and loader.balance
        shared |= {"shuffle": shuffle, "balance": balance, "keep_on_gpu": loader.keep_on_gpu}
        shared["sees_changes"] = Rule.LOADER_SEES_CHANGES.applies(self.reading_version)
        # Where no workers would do it, the thread that feeds the GPU must not.
        on_gpu = (
            Rule.AUGMENT_ON_GPU.applies(self.reading_version)
            and self.to_device.device.type == "cuda"
            and bool(augment)
            and all(map(is_whole_batch, augment or ()))
            and not _worker_count(samples, replace(loader, workers="auto"), augment or ())
        )
        return BatchLoader(split, samples, augments_on_gpu=on_gpu, **shared)

    @property
    def _has_labels(self) -> bool:
        return self.to_device.class_targets and self.info.target_shape in ((), (1,))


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
    collator: Collator,
    settings: SplitSettings,
    device: torch.device,
    known_classes: Sequence[str] | None = None,
    inherited: InheritedData | None = None,
    domains: Sequence[Domain] = (),
) -> PreparedData:
    """`known_classes`, from an earlier attempt, saves reading the data through to count them."""
    given = {
        name: as_split(name, getattr(data, name), collator, data.sample_names.get(name))
        for name in SPLITS
        if getattr(data, name) is not None
    }
    stored = given["train"].first()
    task = "regression" if collator.target_is_input else _task(stored.target, data.task)
    labelled = task == "classification" and _is_integer(stored.target)
    names = given["train"].methods.classes if data.classes is None else data.classes
    # Beside float targets, the task may find that they name labels.
    may_be_labels = data.classes is not None and task is not None and not collator.target_is_input
    has_names = task == "classification" or may_be_labels
    stated: Sequence[str] | None = None
    if names is not None and has_names:
        stated = [str(name) for name in names]

    inherited = inherited or InheritedData()
    sample_hashes = SampleHashes(
        given, labelled and stored.target.numel() == 1, stated, domains=domains
    )
    sample_hashes.split_by = choose_fields(sample_hashes, settings, inherited.own, inherited.parent)
    assignment = assign(sample_hashes, settings, inherited)
    splits = sample_hashes.apply(assignment.split)
    digest, said = fingerprint(splits), [*assignment.about_parent]
    if stated is not None and (
        order := inherited.class_order(stated, stored.target, labelled, data.class_key)
    ):
        stated, splits = order.classes, order.applied_to(splits)
        stored = stored._replace(target=order(stored.target))
        said.append(order.describe())
    train = splits["train"]
    notes = [*data.notes, *assignment.notes]
    notes += about_own_generators(train.dataset, isinstance(train, StreamSplit))

    if data.after_split is not None and isinstance(train, IndexedSplit):
        notes += data.after_split(train.rows) or ()
    if (fit := members_of(data.preprocess, PreprocessMethods).fit) is not None:
        # Shuffled, so that a fit that stops early has not seen only the first classes.
        fit((train.shuffled() if isinstance(train, IndexedSplit) else train).scan())
    said += inherited.after_fit(data.preprocess)
    to_device = ToDevice(device, data.preprocess, collator.target_is_input, labelled)
    example = to_device(stored)

    classes: Sequence[str] = ()
    counts: Sequence[int] = ()
    if task == "classification":
        stated = known_classes if stated is None else stated
        if stated is not None:
            classes = [str(name) for name in stated]
        elif labelled:
            classes = OnDemand(lambda: _numbered_classes(given, inherited.numbered_classes))
        else:
            classes = [str(number) for number in range(max(2, example.target.numel()))]
    elif stated is not None:
        classes = stated
    if labelled:
        counts = OnDemand(lambda: _class_counts(train, len(classes)))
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
    return PreparedData(splits, to_device, info, digest, notes, assignment, said, example)


def describe(info: DataInfo) -> dict[str, Any]:
    """As plain values, from which `DataInfo(**values)` is rebuilt without the data."""
    return {
        name: list(value) if isinstance(value, OnDemand) else value
        for name, value in vars(info).items()
        if name != "preprocess" and not (isinstance(value, OnDemand) and not value.known)
    }


def as_split(name: str, dataset: Any, collator: Collator, names: Sequence[str] | None) -> Split:
    usable = is_stream(dataset) or hasattr(dataset, "__len__")
    if not usable or isinstance(dataset, str | set):
        raise InputError(
            f"its {name} split is a {type(dataset).__name__}; give a dataset, a DataLoader or an "
            "iterable of samples"
        )
    split = (
        StreamSplit(dataset, collator)
        if is_stream(dataset)
        else IndexedSplit.of(dataset, collator, names)
    )
    if (
        names is not None
        and split.size not in (None, len(names))
        and Rule.SAMPLE_NAMES_CHECK.applies()
    ):
        raise InputError(
            f"its {name} split has {split.size:,} samples, but {len(names):,} sample_names; give "
            'one for each sample, as {"train": [...], "valid": [...]}'
        )
    if not (split.head(1) if isinstance(split, StreamSplit) else split.size):
        raise InputError(f"its {name} split has no samples")
    if isinstance(split, StreamSplit) and split.is_one_shot and name == "valid":
        raise InputError("its valid split is a generator, which can be read only once")
    return split


def _task(target: Any, stated: TaskKind | None) -> TaskKind | None:
    if target is None:
        return None
    return stated or ("classification" if _is_integer(target) else "regression")


def _known_non_negative(split: Split) -> bool:
    return split.stated_targets is not None and not (split.stated_targets < 0).any()


def _is_integer(target: Any) -> bool:
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape[1:]) if isinstance(value, Tensor) else None


def _dtype(value: Any) -> str | None:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else None


def _numbered_classes(splits: Mapping[str, Split], at_least: int) -> list[str]:
    largest = max(int(samples.labels.max()) for samples in splits.values())
    if largest >= _MOST_CLASSES:
        raise InputError(
            f"integer targets are taken as classes numbered from 0, but one is {largest:,}; "
            "for a regression, make them floats"
        )
    return [str(number) for number in range(max(largest + 1, at_least))]


def _class_counts(split: Split, classes: int) -> list[int]:
    # All of a set's masks may not fit in memory.
    is_large = isinstance(split, IndexedSplit) and split.first().target.ndim > 2
    counts = torch.zeros(classes, dtype=torch.int64)
    for labels in (each.target.flatten() for each in split.scan()) if is_large else [split.labels]:
        counts += labels[(labels >= 0) & (labels < classes)].long().bincount(minlength=classes)
    return counts.tolist()


def _worker_count(samples: Split, loader: LoaderSettings, augment: Sequence[Any]) -> int:
    dataset = samples.dataset
    if any(has_state(each) for each in (dataset, *augment, samples.collator.collate)):
        # A worker would change its own copy of the state, out of a checkpoint's reach.
        return 0
    asked = workers.default_count() if loader.workers == "auto" else loader.workers
    if isinstance(samples, StreamSplit):
        if samples.methods.shards_by_worker:
            return asked
        return 0 if samples.is_one_shot or loader.workers == "auto" else min(asked, 1)
    if loader.workers != "auto":
        return asked
    in_memory = samples.is_whole_batch or isinstance(dataset, list | tuple | Tensor)
    if in_memory and all(map(is_whole_batch, augment)) and not samples.methods.prefers_workers:
        return 0
    return min(asked, (len(samples) - 1) // loader.batch_size)
