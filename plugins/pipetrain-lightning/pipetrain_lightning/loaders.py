"""Has DataLoaders give pipetrain each batch whole, with no split into input and target."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from pipetrain import Batch, Data, InputError
from pipetrain_lightning.hooks import defines, refuse_unsupported

_HOOKS = {"train": "train_dataloader", "valid": "val_dataloader", "test": "test_dataloader"}


class Source:
    """Changes nothing. As the data's preprocess, it takes the data module to the step."""

    def __init__(self, owner: Any = None, train: Any = None) -> None:
        self.owner, self.train = owner, train

    def __call__(self, batch: Batch) -> Batch:
        return batch


def _whole(collate: Callable[[list[Any]], Any], items: list[Any]) -> Batch:
    return Batch(collate(items), None, len(items))


@dataclass
class _Tensors:
    """The rows of a TensorDataset, indexed a whole batch at a time."""

    tensors: list[Tensor]
    takes_seeds = True  # It draws nothing, so the host need not set the generators for it.

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> list[Tensor]:
        return [each[index] for each in self.tensors]

    @property
    def sample_keys(self) -> dict[str, Tensor]:
        if len(self.tensors) == 2:  # An input and its target.
            return {"tensor 0": self.tensors[0], "target": self.tensors[1]}
        return {f"tensor {at}": each for at, each in enumerate(self.tensors)}

    def get_batch(self, indices: Tensor, seeds: Sequence[int]) -> Batch:
        return Batch(
            [each.index_select(0, indices.to(each.device)) for each in self.tensors],
            None,
            len(indices),
        )


def load(source: Any, given: Mapping[str, Any]) -> Data:
    loaders = {split: each for split, each in given.items() if each is not None}
    if source is not None:
        if not hasattr(source, "train_dataloader"):
            raise InputError(f"a {type(source).__name__} has no train_dataloader", option="source")
        loaders = _of_source(source) | loaders
    splits: dict[str, Any] = {split: _as_whole(split, each) for split, each in loaders.items()}
    return Data(**splits, preprocess=Source(source, loaders["train"]))


def _of_source(source: Any) -> dict[str, Any]:
    refuse_unsupported(source)
    if not defines(source, "train_dataloader"):
        raise InputError(f"{type(source).__name__} defines no train_dataloader", option="source")
    source.prepare_data()
    loaders: dict[str, Any] = {}
    for stage, splits in (("fit", ("train", "valid")), ("test", ("test",))):
        if wanted := [split for split in splits if defines(source, _HOOKS[split])]:
            source.setup(stage=stage)
            loaders |= {split: getattr(source, _HOOKS[split])() for split in wanted}
    return {split: each for split, each in loaders.items() if each is not None and each != []}


def _as_whole(split: str, loader: Any) -> DataLoader[Any]:
    if isinstance(loader, list | tuple) and len(loader) == 1 and split != "train":
        (loader,) = loader
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"the {split} data is a {type(loader).__name__}, and must be one DataLoader"
        )
    whole = copy.copy(loader)
    whole.collate_fn = partial(_whole, loader.collate_fn)
    if loader.collate_fn is default_collate and (tensors := _tensors_of(loader.dataset)):
        # A DataLoader refuses another dataset once it is made.
        vars(whole).update(dataset=_Tensors(tensors), num_workers=0)
    return whole


def _tensors_of(dataset: Any) -> list[Tensor] | None:
    if type(dataset) is Subset and (inner := _tensors_of(dataset.dataset)):
        return [each[list(map(int, dataset.indices))] for each in inner]
    return list(dataset.tensors) if type(dataset) is TensorDataset else None
