"""The loaders of `Data(keep_loaders=True)`: which samples each has, and how it batches them."""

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
from pipetrain.data.loading.data_loaders import TAKEN_OVER
from pipetrain.data.samples import Collator, IndexedSplit
from pipetrain.data.splits.history import History
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.settings import LoaderSettings
from pipetrain.records.record import SPLITS
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.own_generators import OwnGenerators

_NOT_HEEDED = ("balance", "augment", "collate", "adapter", "input", "target")


def _as_read(items: list[Any]) -> Batch:
    """The splits are compared before their collate functions, which may differ or draw."""
    try:
        return Batch(default_collate(items), None, len(items))
    except (TypeError, RuntimeError, KeyError):
        return Batch(items, None, len(items))


AS_READ = Collator(collate=_as_read)


@dataclass
class KeptLoaders:
    """By split, with the settings that the pipeline puts in place of their own."""

    stated: Mapping[str, Any]
    load_test: Callable[[], Any] | None = None
    """Until it has been called."""
    parent: History | None = None
    """In a warm start, what the first weights were trained on."""
    by_split: dict[str, "Kept"] = field(default_factory=dict)
    changes: AttributeChanges = field(default_factory=AttributeChanges)

    def add(self, loaders: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the datasets that stand for them when the splits are compared."""
        for split, loader in loaders.items():
            if not hasattr(loader, "__iter__"):
                raise InputError(f"its {split} split is a {type(loader).__name__}, not a loader")
            self.by_split[split] = Kept(loader)
        for split in loaders:
            kept = self.by_split[split]
            others = [it for it in self.by_split.values() if it is not kept]
            kept.is_shared = any(other.dataset is kept.dataset for other in others)
            self.changes.watch(split, kept.loader)
        with self.looking():
            return {split: self.by_split[split].samples for split in loaders}

    @contextmanager
    def looking(self) -> Iterator[None]:
        """For the reads by which the splits are compared, which must leave no trace."""
        states = [(kept, kept.state_dict()) for kept in self.by_split.values()]
        with self.changes.reading():
            yield
            for kept, state in states:
                kept.load_state_dict(state)


def keep_loaders(data: Data, plan: Plan) -> tuple[Data, KeptLoaders, dict[str, Any]]:
    """Also gives the settings to take over for [loader]. What the pipeline states there wins."""
    if plan.step.use == DEFAULT_STEP:
        raise InputError("keep_loaders leaves each batch as it was made, so it needs a [step]")
    for key in _NOT_HEEDED:
        if getattr(plan.loader, key) not in (getattr(LoaderSettings(), key), []):
            raise InputError(
                "the data's own loaders make the batches, so do this there", option=f"loader.{key}"
            )
    stated = {key: getattr(plan.loader, key) for key in TAKEN_OVER if key in plan.stated_loader}
    # The samples that [split] holds out for the test take the place of the data's own.
    kept, notes = KeptLoaders(stated, None if plan.split.test else data.load_test), list(data.notes)
    datasets = kept.add({it: getattr(data, it) for it in SPLITS if getattr(data, it) is not None})
    train = kept.by_split["train"]
    if stated.get("workers") == "auto":
        del stated["workers"]
    for key, value in stated.items():
        if key not in train.settings:
            raise InputError(
                "the train loader makes its batches in its own way, so set this there",
                option=f"loader.{key}",
            )
        if train.settings[key] != value:
            notes.append(
                f"loader.{key} is used, in place of the DataLoader's {train.settings[key]}."
            )
    own = {key: getattr(plan.loader, key) for key in TAKEN_OVER} | train.settings
    adopted = {key: value for key, value in own.items() if key not in plan.stated_loader}
    return replace(data, **datasets, collate=_as_read, notes=notes), kept, adopted


class Kept:
    """One loader. If it is a DataLoader over numbered samples, the run knows which it draws."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.is_shared = loader, False
        self._sizes = torch.empty(0)
        self.is_torchs = type(loader).__iter__ is DataLoader.__iter__
        self.dataset: Any = loader.dataset if isinstance(loader, DataLoader) else loader
        readers = (self.dataset, loader.collate_fn) if self.is_torchs else ()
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
        if not self.is_torchs or isinstance(self.dataset, IterableDataset) or self.length is None:
            return False
        samplers = (loader.sampler, loader.batch_sampler)
        if loader.batch_sampler is None or any(isinstance(it, Iterator) for it in samplers):
            return False
        return isinstance(self.dataset, Sized) and (self._takes_all or self._draws is not None)

    @property
    def has_batch_size(self) -> bool:
        return self.is_indexed and type(self.loader.batch_sampler) is BatchSampler

    @property
    def sampler(self) -> Any:
        """Of single samples, or None."""
        return self.loader.batch_sampler.sampler if self.has_batch_size else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those of [loader] that it has."""
        found = {"workers": self.loader.num_workers} if self.is_torchs else {}
        if self.has_batch_size:
            batches = self.loader.batch_sampler
            found |= {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
        if type(self.sampler) is SubsetRandomSampler or self._takes_all:
            found["shuffle"] = type(self.sampler) is not SequentialSampler
        return found

    @cached_property
    def indices(self) -> Tensor:
        """Those of its dataset that it may ever draw."""
        if self._takes_all:
            return torch.arange(len(self.dataset))
        if type(self.sampler) is WeightedRandomSampler:
            return torch.nonzero(self.sampler.weights).flatten()
        assert self._draws is not None
        once, again = (each.unique() for each in self._draws)
        # Each epoch has other samples. Only beside another split are they taken for a part of it.
        if not torch.equal(once, again) and not self.is_shared:
            return torch.arange(len(self.dataset))
        either: Tensor = torch.cat([once, again]).unique()
        return either

    def trial_order(self, wanted: set[int] | None, stated: Mapping[str, Any]) -> Tensor:
        """The sizes of an epoch's batches, with only the `wanted` indices."""
        drawn = self.indices if self._takes_all or self._draws is None else self._draws[-1]
        is_in = torch.isin(drawn, drawn if wanted is None else torch.tensor(list(wanted)))
        if not self.has_batch_size:
            sizes = torch.stack([some.sum() for some in is_in.split(self._sizes.tolist())])
            return sizes[sizes > 0]
        settings = {**self.settings, **stated}
        whole, rest = divmod(int(is_in.sum()), settings["batch_size"])
        last = [rest] if rest and not settings["drop_last"] else []
        return torch.tensor([settings["batch_size"]] * whole + last)

    def state_dict(self) -> dict[str, Any]:
        states = [copy.deepcopy(it.state_dict()) for it in self._stateful]
        return {"generators": self.generators.get_state(), "states": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.generators.set_state(state["generators"])
        for owner, saved in zip(self._stateful, state["states"], strict=True):
            owner.load_state_dict(copy.deepcopy(saved))

    @cached_property
    def _stateful(self) -> list[Any]:
        """A stream is read again from its start, so its place is of no use."""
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
        """For each index of its dataset, the number that the run knows that sample by."""
        return IndexedSplit.of(self.dataset, AS_READ).rows

    @cached_property
    def samples(self) -> Any:
        if not self.is_indexed:
            return Unread()
        base = IndexedSplit.of(self.dataset, AS_READ).dataset
        rows: Any = self.rows[self.indices]
        return Subset(_Tensors(base) if type(base) is TensorDataset else base, rows)

    @cached_property
    def _takes_all(self) -> bool:
        batches = self.loader.batch_sampler if self.is_torchs else None
        if type(batches) is not BatchSampler or not isinstance(self.dataset, Sized):
            return False
        sampler: Any = batches.sampler
        is_plain = type(sampler) in (SequentialSampler, RandomSampler)
        is_once_each = is_plain and not vars(sampler).get("replacement")
        return is_once_each and len(sampler) == len(sampler.data_source) == len(self.dataset)

    @cached_property
    def _draws(self) -> list[Tensor] | None:
        """The indices of two trial epochs, which leave no trace. None unless they are numbers."""
        held = (self.dataset, IndexedSplit.of(self.dataset, AS_READ).dataset)
        draws = []
        with rng.fork_rng(seed=0), self.generators.forked():
            try:
                batches = copy.deepcopy(self.loader.batch_sampler, {id(it): it for it in held})
            except (TypeError, RuntimeError):
                return None
            for _ in range(2):
                if type(batches) is BatchSampler:
                    drawn = [list(islice(batches.sampler, len(batches.sampler)))]  # type: ignore[arg-type]
                else:
                    drawn = list(islice(batches, self.length))
                    self._sizes = torch.tensor([len(some) for some in drawn], dtype=torch.long)
                flat = chain.from_iterable(drawn)
                draws.append([it.tolist() if isinstance(it, Tensor) else it for it in flat])
        if not all(isinstance(index, Integral) for index in draws[0]):
            return None
        return [torch.tensor(each, dtype=torch.long) for each in draws]


class Unread(IterableDataset[Any]):
    """Stands for a loader that is only gone through. A look at its start could change it."""

    def __iter__(self) -> Iterator[Any]:
        yield 0


@dataclass(eq=False)
class _Tensors(Dataset[Any]):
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
        return {f"tensor {at}": each for at, each in enumerate(tensors)}
