"""Turns what a data factory returned into splits, loaders and the components' `DataInfo`."""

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
from pipetrain.api.members import members_of
from pipetrain.api.reading import Rule, reading_version
from pipetrain.data.kept.batches import KeptLoader
from pipetrain.data.kept.loaders import AS_READ, KeptLoaders
from pipetrain.data.loading import workers
from pipetrain.data.loading.loader import (
    BatchLoader,
    Loader,
    ToDevice,
    is_batch_transform,
    publishing,
    reads_with_state,
)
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
from pipetrain.torch_utils import nested, rng
from pipetrain.torch_utils.own_generators import generator_notes, refuse_lockstep_generators

_MAX_CLASSES = 10_000_000


class LazySequence(Sequence[Any]):
    """A sequence that may cost a pass over the data, and so is computed on first use."""

    def __init__(self, compute: Callable[[], list[Any]]) -> None:
        self._compute = compute

    @cached_property
    def _items(self) -> list[Any]:
        return self._compute()

    @property
    def is_computed(self) -> bool:
        return "_items" in vars(self)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._items == list(other)

    def __repr__(self) -> str:
        return repr(self._items)

    def __deepcopy__(self, memo: Any) -> "LazySequence":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker gets the items only if they are already computed."""
        return list, (self._items if self.is_computed else [],)


@dataclass(frozen=True)
class PreparedData:
    """The splits, with their fitted preprocessing and what is known about them."""

    splits: Mapping[str, Split]
    to_device: ToDevice
    info: DataInfo
    fingerprint: str
    notes: Sequence[str]
    assignment: Assignment
    inherited_notes: Sequence[str]
    """Lines about what a warm start took over from the parent's weights."""
    example: Batch
    """The first training sample, as the model gets it."""
    reading_version: int = field(default_factory=reading_version, kw_only=True)
    loader_settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """The values for [loader] that come from the data's DataLoader."""
    kept: KeptLoaders | None = field(default=None, kw_only=True)
    """The data's own loaders, if they make the batches."""
    max_samples: int | None = field(default=None, kw_only=True)
    """In a short run, the number of samples after which a pass of the kept loaders ends."""

    def subsampled(self, max_samples: int) -> "PreparedData":
        """For a short run: a few samples from all over each split."""
        if self.kept is not None:
            return replace(self, max_samples=max_samples)
        return replace(
            self,
            splits={name: split.subsampled(max_samples) for name, split in self.splits.items()},
        )

    def inspecting(self) -> AbstractContextManager[None]:
        """Wrap reads outside a pass in this, so that they do not advance the data's own loaders."""
        return self.kept.inspecting() if self.kept else nullcontext()

    def training_samples(self, count: int, plan: Plan) -> Batch:
        loader = self.subsampled(count).loader("train", plan, Strategy())
        with rng.fork_rng(self.to_device.device), publishing():
            return loader.replace(batch_size=count).first_batch()

    def loader(
        self, split: str, plan: Plan, strategy: Strategy, augment: Sequence[Any] | None = None
    ) -> Loader:
        """A training loader if `augment` is given, even if it is empty.

        Otherwise one plain pass.
        """
        settings, training = plan.loader, augment is not None
        if self.kept is not None:
            # Train's samples stand in for a test split that is still to be loaded.
            samples, device = self.splits.get(split, self.splits["train"]), self.to_device.device
            size, seed = settings.batch_size, plan.run.seed
            return KeptLoader(
                split, samples, self.kept, size, seed, device, training, self.max_samples
            )
        samples = self.splits[split]
        if (
            training
            and settings.balance
            and (isinstance(samples, StreamSplit) or not self._has_labels)
        ):
            raise InputError(
                "it needs a dataset of known length with one class for each sample",
                option="loader.balance",
            )
        if training and settings.drop_last and (samples.size or math.inf) < settings.batch_size:
            raise InputError(
                f"it leaves no batch: there are {samples.size} training samples, and batch_size is "
                f"{settings.batch_size}",
                option="loader.drop_last",
            )
        options: dict[str, Any] = {
            "to_device": self.to_device,
            "batch_size": settings.batch_size,
            "seed": plan.run.seed,
            "repeat": training,
            "drop_last": training and settings.drop_last,
            "augment": augment or (),
            "workers": _worker_count(samples, settings, augment or ()),
            "seeds_own_generators": Rule.SEED_DATASET_GENERATORS.applies(self.reading_version),
            "sharding": strategy.sharding(settings.batch_size, training),
        }
        if isinstance(samples, StreamSplit):
            checks_resume = training and Rule.EXACT_STREAM_RESUME.applies(self.reading_version)
            first_item = digest_of_item(samples.head(1)) if checks_resume else None
            return StreamLoader(split, samples, first_item=first_item, **options)
        shuffle, balance = training and settings.shuffle, training and settings.balance
        options |= {"shuffle": shuffle, "balance": balance, "keep_on_gpu": settings.keep_on_gpu}
        options["sees_changes"] = Rule.LOADER_SEES_CHANGES.applies(self.reading_version)
        # Without workers, the thread that feeds the GPU would spend its time augmenting.
        on_gpu = (
            Rule.AUGMENT_ON_GPU.applies(self.reading_version)
            and self.to_device.device.type == "cuda"
            and bool(augment)
            and all(map(is_batch_transform, augment or ()))
            and not _worker_count(samples, replace(settings, workers="auto"), augment or ())
        )
        return BatchLoader(split, samples, augments_on_gpu=on_gpu, **options)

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
    """`known_classes`, from before a resume, saves a pass over the data to find the classes."""
    source_splits = {
        name: as_split(name, getattr(data, name), collator, data.sample_names.get(name))
        for name in SPLITS
        if getattr(data, name) is not None
    }
    first = source_splits["train"].first()
    task = "regression" if collator.target_is_input else _task(first.target, data.task)
    labelled = task == "classification" and _is_integer(first.target)
    listed_classes = (
        source_splits["train"].methods.classes if data.classes is None else data.classes
    )
    # With float targets, the task may find that the classes name the labels.
    may_be_labels = data.classes is not None and task is not None and not collator.target_is_input
    has_names = task == "classification" or may_be_labels
    class_names: Sequence[str] | None = None
    if listed_classes is not None and has_names:
        class_names = [str(name) for name in listed_classes]
    inherited = inherited or InheritedData()
    sample_hashes = SampleHashes(
        source_splits, labelled and first.target.numel() == 1, class_names, domains=domains
    )
    sample_hashes.split_by = choose_fields(
        sample_hashes, settings, inherited.history, inherited.parent
    )
    assignment = assign(sample_hashes, settings, inherited)
    splits = sample_hashes.apply(assignment.split)
    digest, inherited_notes = fingerprint(splits), [*assignment.parent_notes]
    if class_names is not None and (
        order := inherited.class_order(class_names, first.target, labelled, data.class_key)
    ):
        class_names, splits = order.classes, order.applied_to(splits)
        first = first._replace(target=order(first.target))
        inherited_notes.append(order.describe())
    train = splits["train"]
    notes = [*data.notes, *assignment.notes]
    is_streamed = isinstance(train, StreamSplit)
    refuse_lockstep_generators(train.dataset, is_streamed, [collator.collate], train.read_afresh)
    notes += generator_notes(train.dataset, is_streamed)

    if data.after_split is not None and isinstance(train, IndexedSplit):
        notes += data.after_split(train.rows) or ()
    if (fit := members_of(data.preprocess, PreprocessMethods).fit) is not None:
        # Shuffled, so that a fit that stops early has not seen only the first classes.
        fit((train.shuffled() if isinstance(train, IndexedSplit) else train).scan())
    inherited_notes += inherited.after_fit(data.preprocess)
    to_device = ToDevice(device, data.preprocess, collator.target_is_input, labelled)
    example = to_device(first)

    classes: Sequence[str] = ()
    counts: Sequence[int] = ()
    if task == "classification":
        class_names = known_classes if class_names is None else class_names
        if class_names is not None:
            classes = [str(name) for name in class_names]
        elif labelled:
            classes = LazySequence(
                lambda: _numbered_classes(source_splits, inherited.numbered_classes)
            )
        else:
            classes = [str(number) for number in range(max(2, example.target.numel()))]
    elif class_names is not None:
        classes = class_names
    if labelled:
        counts = LazySequence(lambda: _class_counts(train, len(classes)))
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
    return PreparedData(
        splits, to_device, info, digest, notes, assignment, inherited_notes, example
    )


def load_late_test(data: PreparedData, plan: Plan) -> PreparedData:
    """Loads and audits the test split of `Data(load_test=...)`, once training has ended.

    The result has no test split if the data gave none, or if train has all of its samples.
    """
    kept = data.kept
    if kept is None or kept.load_test is None:
        return data
    load, kept.load_test = kept.load_test, None
    # A separate seed gives a resume and `evaluate` the same samples.
    with rng.fork_rng(data.to_device.device, seed=rng.derive(plan.run.seed, "load test")):
        if (loader := load()) is None:
            return data
        test = as_split("test", kept.add({"test": loader})["test"], AS_READ, None)
        sample_hashes = data.assignment.sample_hashes.with_test(test)
        inherited = InheritedData(parent=kept.parent, only_evaluates=True)
        with kept.inspecting():
            assignment = assign(sample_hashes, plan.split, inherited)
    assigned = sample_hashes.apply(assignment.split)
    splits = {**data.splits, **({"test": assigned["test"]} if "test" in assigned else {})}
    info = replace(data.info, sizes={name: samples.size for name, samples in splits.items()})
    return replace(data, splits=splits, info=info, assignment=assignment)


def info_as_dict(info: DataInfo) -> dict[str, Any]:
    """As plain values, from which `DataInfo(**values)` is rebuilt without the data."""
    return {
        name: list(value) if isinstance(value, LazySequence) else value
        for name, value in vars(info).items()
        if name != "preprocess" and not (isinstance(value, LazySequence) and not value.is_computed)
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


def _task(target: Any, declared: TaskKind | None) -> TaskKind | None:
    if target is None:
        return None
    return declared or ("classification" if _is_integer(target) else "regression")


def _known_non_negative(split: Split) -> bool:
    return split.listed_targets is not None and not (split.listed_targets < 0).any()


def _is_integer(target: Any) -> bool:
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape[1:]) if isinstance(value, Tensor) else None


def _dtype(value: Any) -> str | None:
    return nested.dtype_name(value.dtype) if isinstance(value, Tensor) else None


def _numbered_classes(splits: Mapping[str, Split], at_least: int) -> list[str]:
    largest = max(int(samples.labels.max()) for samples in splits.values())
    if largest >= _MAX_CLASSES:
        raise InputError(
            f"integer targets are taken as classes numbered from 0, but one is {largest:,}; "
            "for a regression, make them floats"
        )
    return [str(number) for number in range(max(largest + 1, at_least))]


def _class_counts(split: Split, classes: int) -> list[int]:
    # Large targets, such as masks, may not all fit in memory at once.
    is_large = isinstance(split, IndexedSplit) and split.first().target.ndim > 2
    counts = torch.zeros(classes, dtype=torch.int64)
    for labels in (
        (batch.target.flatten() for batch in split.scan()) if is_large else [split.labels]
    ):
        counts += labels[(labels >= 0) & (labels < classes)].long().bincount(minlength=classes)
    return counts.tolist()


def _worker_count(samples: Split, loader: LoaderSettings, augment: Sequence[Any]) -> int:
    if reads_with_state(samples, augment):
        # A worker would change its own copy of the state, out of a checkpoint's reach.
        return 0
    requested = workers.default_count() if loader.workers == "auto" else loader.workers
    if isinstance(samples, StreamSplit):
        if samples.methods.shards_by_worker:
            return requested
        return 0 if samples.is_one_shot or loader.workers == "auto" else min(requested, 1)
    if loader.workers != "auto":
        return requested
    if (
        samples.is_in_memory
        and all(map(is_batch_transform, augment))
        and not samples.methods.prefers_workers
    ):
        return 0
    return min(requested, (len(samples) - 1) // loader.batch_size)
