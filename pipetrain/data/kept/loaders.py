"""The loaders of `Data(keep_loaders=True)`: each loader's samples, and how it batches them."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from pipetrain.api.data import Batch, Data
from pipetrain.api.errors import InputError
from pipetrain.api.members import has_state, is_stateful
from pipetrain.data.loading.attribute_changes import AttributeChanges
from pipetrain.data.loading.data_loaders import DATALOADER_KEYS
from pipetrain.data.samples import Collator, IndexedSplit
from pipetrain.data.splits.history import History
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.settings import LoaderSettings
from pipetrain.records.record import SPLITS
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.own_generators import OwnGenerators

_UNSUPPORTED_KEYS = ("balance", "augment", "collate", "adapter", "input", "target")


def _as_read(items: list[Any]) -> Batch:
    """Splits are compared before their collate functions, which may differ or be random."""
    try:
        return Batch(default_collate(items), None, len(items))
    except (TypeError, RuntimeError, KeyError):
        return Batch(items, None, len(items))


AS_READ = Collator(collate=_as_read)


@dataclass
class KeptLoaders:
    """The data's loaders by split. `overrides` are the [loader] settings that replace theirs."""

    overrides: Mapping[str, Any]
    load_test: Callable[[], Any] | None = None
    """None once it has been called."""
    parent: History | None = None
    """In a warm start, what the parent's weights were trained on."""
    by_split: dict[str, "SourceLoader"] = field(default_factory=dict)
    changes: AttributeChanges = field(default_factory=AttributeChanges)

    def add(self, loaders: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the datasets that stand for these loaders when the splits are compared."""
        for split, loader in loaders.items():
            if not hasattr(loader, "__iter__"):
                raise InputError(f"its {split} split is a {type(loader).__name__}, not a loader")
            self.by_split[split] = SourceLoader(loader)
        for split in loaders:
            kept = self.by_split[split]
            others = [other for other in self.by_split.values() if other is not kept]
            kept.is_shared = any(other.dataset is kept.dataset for other in others)
            self.changes.watch(split, kept.loader)
        with self.inspecting():
            return {split: self.by_split[split].samples for split in loaders}

    @contextmanager
    def inspecting(self) -> Iterator[None]:
        """Undoes any change that reading samples in this block makes to the loaders' state."""
        states = [(kept, kept.state_dict()) for kept in self.by_split.values()]
        with self.changes.reading():
            yield
            for kept, state in states:
                kept.load_state_dict(state)


def keep_loaders(data: Data, plan: Plan) -> tuple[Data, KeptLoaders, dict[str, Any]]:
    """Also returns the train loader's settings, for the keys that [loader] does not set."""
    if plan.step.use == DEFAULT_STEP:
        raise InputError("keep_loaders leaves each batch as it was made, so it needs a [step]")
    for key in _UNSUPPORTED_KEYS:
        if getattr(plan.loader, key) not in (getattr(LoaderSettings(), key), []):
            raise InputError(
                "the data's own loaders make the batches, so do this there", option=f"loader.{key}"
            )
    overrides = {
        key: getattr(plan.loader, key) for key in DATALOADER_KEYS if key in plan.stated_loader
    }
    # The samples that [split] holds out for the test take the place of the data's own.
    kept, notes = (
        KeptLoaders(overrides, None if plan.split.test else data.load_test),
        list(data.notes),
    )
    datasets = kept.add(
        {split: getattr(data, split) for split in SPLITS if getattr(data, split) is not None}
    )
    train = kept.by_split["train"]
    if overrides.get("workers") == "auto":
        del overrides["workers"]
    for key, value in overrides.items():
        if key not in train.settings:
            raise InputError(
                "the train loader makes its batches in its own way, so set this there",
                option=f"loader.{key}",
            )
        if train.settings[key] != value:
            notes.append(
                f"loader.{key} is used, in place of the DataLoader's {train.settings[key]}."
            )
    settings = {key: getattr(plan.loader, key) for key in DATALOADER_KEYS} | train.settings
    adopted = {key: value for key, value in settings.items() if key not in plan.stated_loader}
    return replace(data, **datasets, collate=_as_read, notes=notes), kept, adopted


class SourceLoader:
    """One of the data's loaders. For a DataLoader with integer indices, it finds those drawn."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.is_shared = loader, False
        self._sizes = torch.empty(0)
        self.is_dataloader = type(loader).__iter__ is DataLoader.__iter__
        self.dataset: Any = loader.dataset if isinstance(loader, DataLoader) else loader
        readers = (self.dataset, loader.collate_fn) if self.is_dataloader else ()
        self.generators = OwnGenerators([*readers, loader])

    @cached_property
    def length(self) -> int | None:
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError):
            return None

    @cached_property
    def is_indexed(self) -> bool:
        loader = self.loader
        if (
            not self.is_dataloader
            or isinstance(self.dataset, IterableDataset)
            or self.length is None
        ):
            return False
        samplers = (loader.sampler, loader.batch_sampler)
        if loader.batch_sampler is None or any(
            isinstance(sampler, Iterator) for sampler in samplers
        ):
            return False
        return isinstance(self.dataset, Sized) and (
            self._draws_each_once or self._trial_draws is not None
        )

    @property
    def has_batch_size(self) -> bool:
        return self.is_indexed and type(self.loader.batch_sampler) is BatchSampler

    @property
    def sampler(self) -> Any:
        """The sampler of single indices, or None if there is only a batch sampler."""
        return self.loader.batch_sampler.sampler if self.has_batch_size else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The loader's values for the keys of [loader]."""
        settings = {"workers": self.loader.num_workers} if self.is_dataloader else {}
        if self.has_batch_size:
            batches = self.loader.batch_sampler
            settings |= {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
        if type(self.sampler) is SubsetRandomSampler or self._draws_each_once:
            settings["shuffle"] = type(self.sampler) is not SequentialSampler
        return settings

    @cached_property
    def indices(self) -> Tensor:
        """The dataset's indices that the sampler may ever draw."""
        if self._draws_each_once:
            return torch.arange(len(self.dataset))
        if type(self.sampler) is WeightedRandomSampler:
            return torch.nonzero(self.sampler.weights).flatten()
        assert self._trial_draws is not None
        first, second = (drawn.unique() for drawn in self._trial_draws)
        # The sampler draws other samples in each epoch. It is taken to cover the whole dataset,
        # unless another split shares that dataset.
        if not torch.equal(first, second) and not self.is_shared:
            return torch.arange(len(self.dataset))
        either: Tensor = torch.cat([first, second]).unique()
        return either

    def batch_sizes(self, wanted: set[int] | None, overrides: Mapping[str, Any]) -> Tensor:
        """The sizes of an epoch's batches, with only the `wanted` indices."""
        drawn = (
            self.indices
            if self._draws_each_once or self._trial_draws is None
            else self._trial_draws[-1]
        )
        is_wanted = torch.isin(drawn, drawn if wanted is None else torch.tensor(list(wanted)))
        if not self.has_batch_size:
            sizes = torch.stack([batch.sum() for batch in is_wanted.split(self._sizes.tolist())])
            return sizes[sizes > 0]
        settings = {**self.settings, **overrides}
        full_batches, rest = divmod(int(is_wanted.sum()), settings["batch_size"])
        last = [rest] if rest and not settings["drop_last"] else []
        return torch.tensor([settings["batch_size"]] * full_batches + last)

    def state_dict(self) -> dict[str, Any]:
        states = [copy.deepcopy(owner.state_dict()) for owner in self._stateful]
        return {"generators": self.generators.get_state(), "states": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.generators.set_state(state["generators"])
        for owner, saved in zip(self._stateful, state["states"], strict=True):
            owner.load_state_dict(copy.deepcopy(saved))

    @cached_property
    def _stateful(self) -> list[Any]:
        """A stream has none, since a resume reads it again from its start."""
        if not self.is_indexed:
            return []
        loader, base = self.loader, IndexedSplit.of(self.dataset, AS_READ).dataset
        owners = (
            base,
            loader.collate_fn,
            self.sampler if self.has_batch_size else loader.batch_sampler,
        )
        return [owner for owner in owners if has_state(owner) and is_stateful(owner)]

    @cached_property
    def rows(self) -> Tensor:
        """For each index of the loader's dataset, the index in the dataset under any Subset."""
        return IndexedSplit.of(self.dataset, AS_READ).rows

    @cached_property
    def samples(self) -> Any:
        if not self.is_indexed:
            return _UnreadStream()
        base = IndexedSplit.of(self.dataset, AS_READ).dataset
        rows: Any = self.rows[self.indices]
        return Subset(_KeyedTensors(base) if type(base) is TensorDataset else base, rows)

    @cached_property
    def _draws_each_once(self) -> bool:
        batches = self.loader.batch_sampler if self.is_dataloader else None
        if type(batches) is not BatchSampler or not isinstance(self.dataset, Sized):
            return False
        sampler: Any = batches.sampler
        is_plain = type(sampler) in (SequentialSampler, RandomSampler)
        is_once_each = is_plain and not vars(sampler).get("replacement")
        return is_once_each and len(sampler) == len(sampler.data_source) == len(self.dataset)

    @cached_property
    def _trial_draws(self) -> list[Tensor] | None:
        """The indices of two trial epochs, drawn without side effects. None unless integers."""
        datasets = (self.dataset, IndexedSplit.of(self.dataset, AS_READ).dataset)
        draws = []
        with rng.fork_rng(seed=0), self.generators.forked():
            try:
                batches = copy.deepcopy(
                    self.loader.batch_sampler, {id(dataset): dataset for dataset in datasets}
                )
            except (TypeError, RuntimeError):
                return None
            for _ in range(2):
                if type(batches) is BatchSampler:
                    drawn = [list(islice(batches.sampler, len(batches.sampler)))]  # type: ignore[arg-type]
                else:
                    drawn = list(islice(batches, self.length))
                    self._sizes = torch.tensor([len(batch) for batch in drawn], dtype=torch.long)
                flat = chain.from_iterable(drawn)
                draws.append(
                    [index.tolist() if isinstance(index, Tensor) else index for index in flat]
                )
        if not all(isinstance(index, Integral) for index in draws[0]):
            return None
        return [torch.tensor(epoch, dtype=torch.long) for epoch in draws]


class _UnreadStream(IterableDataset[Any]):
    """Stands for a loader that can only be iterated, since reading its start could change it."""

    def __iter__(self) -> Iterator[Any]:
        yield 0


@dataclass(eq=False)
class _KeyedTensors(Dataset[Any]):
    """Lets a TensorDataset be compared without reading its rows one by one."""

    dataset: TensorDataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    @property
    def sample_keys(self) -> dict[str, Tensor]:
        tensors = self.dataset.tensors
        if len(tensors) == 2:  # An input and its target.
            return {"tensor 0": tensors[0], "target": tensors[1]}
        return {f"tensor {position}": tensor for position, tensor in enumerate(tensors)}
