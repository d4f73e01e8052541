"""Has DataLoaders give pipetrain each batch whole, with no split into input and target."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from pipetrain import Batch, Data, InputError
from pipetrain_lightning.hooks import defines, is_lightning, refuse_unsupported

_HOOKS = {"train": "train_dataloader", "valid": "val_dataloader", "test": "test_dataloader"}


class Source:
    """A data module, or loaders by split. As the data's preprocess, it reaches the step."""

    trainer: Any

    def __init__(self, owner: Any = None, given: Mapping[str, Any] | None = None) -> None:
        self.owner = owner
        self.datamodule = None if is_lightning(owner, "LightningModule") else owner
        self._loaders = {split: it for split, it in (given or {}).items() if it is not None}
        self.train = self._loaders.get("train")

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def load(self, trainer: Any) -> Data:
        self.trainer = trainer
        self.set_up("fit")
        trainer.before_loaders()
        loaders = {split: self.loader(split) for split in ("train", "valid")}
        if self._has("test"):
            self.set_up("test")
            loaders["test"] = self.loader("test")
        splits: dict[str, Any] = {
            split: _as_whole(split, it) for split, it in loaders.items() if it is not None
        }
        return Data(**splits, preprocess=self)

    def set_up(self, stage: str) -> None:
        with self.trainer.outside_loop(stage):
            for owner in self._owners:
                owner.prepare_data()
            for owner in self._owners:
                owner.setup(stage=stage)

    def teardown(self, stage: str) -> None:
        with self.trainer.outside_loop(stage):
            for owner in self._owners:
                owner.teardown(stage=stage)

    def loader(self, split: str) -> Any:
        """The user's own object, or None. Its hook is called once."""
        if split not in self._loaders and self._has(split):
            with self.trainer.outside_loop("test" if split == "test" else "fit"):
                self._loaders[split] = getattr(self.owner, _HOOKS[split])()
        return self._loaders.get(split)

    def place(self, split: str, index: int) -> tuple[int, int | None]:
        """A batch's `batch_idx`, and its `dataloader_idx` if the split has several loaders."""
        return index, None

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """The batch as the module's step gets it."""
        module = self.trainer.lightning_module

        def hook(name: str) -> Any:
            is_its_own = self.datamodule is not None and defines(self.datamodule, name)
            return getattr(self.datamodule if is_its_own else module, name)

        batch = hook("on_before_batch_transfer")(batch, dataloader_idx)
        batch = hook("transfer_batch_to_device")(batch, module.device, dataloader_idx)
        return hook("on_after_batch_transfer")(batch, dataloader_idx)

    def _has(self, split: str) -> bool:
        is_defined = self.owner is not None and defines(self.owner, _HOOKS[split])
        return is_defined or split in self._loaders

    @property
    def _owners(self) -> list[Any]:
        return [it for it in (self.datamodule, self.trainer.lightning_module) if it is not None]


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
    return Data(**splits, preprocess=Source(source, loaders))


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
