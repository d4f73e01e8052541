"""Calls the data hooks in Lightning's order, and gives the host the user's own loaders."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from pipetrain import Batch, Data, DatasetMethods, InputError, PreprocessMethods
from pipetrain_lightning.combined_loaders import CombinedLoaders, flatten_loaders
from pipetrain_lightning.hooks import (
    STEP_METHODS,
    is_lightning,
    overrides_hook,
    refuse_unsupported,
    require_dataloader_idx,
)
from pipetrain_lightning.rules import LightningRule

_LOADER_HOOKS = {
    "train": "train_dataloader",
    "valid": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}
_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Source(PreprocessMethods):
    """A data module, the module itself, or loaders by split.

    The source changes no batch. It is registered as the data's preprocessor, so that the step can
    find it and checkpoints save it.
    """

    trainer: Any

    def __init__(self, owner: Any = None, given: Mapping[str, Any] | None = None) -> None:
        if owner is not None and not hasattr(owner, "train_dataloader"):
            raise InputError(f"a {type(owner).__name__} has no train_dataloader", option="source")
        self.owner = owner
        self.datamodule = None if is_lightning(owner, "LightningModule") else owner
        self.saved: Mapping[str, Any] = {}
        """The state that was loaded last."""
        self._loaders = {
            split: loader for split, loader in (given or {}).items() if loader is not None
        }
        self._attributes_after_setup: dict[str, Any] = {}

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def recipe(self) -> dict[str, Any]:
        how = "Give what the module's forward takes of a batch of its DataLoader."
        return {"kind": "custom", "steps": [{"step": "custom", "how": how}]}

    def load(self, trainer: Any) -> Data:
        """What `Trainer.fit` does with the data before its first batch."""
        self.trainer = trainer
        if self.datamodule is not None:
            refuse_unsupported(self.datamodule)
        if not self.has("train"):
            name = type(self.owner).__name__
            raise InputError(f"{name} defines no train_dataloader", option="source")
        if not LightningRule.OWN_LOADERS.applies():
            return self._batched_by_the_host()
        self.set_up("fit")
        train = self.host_loader("train")
        valid = self.host_loader("valid") if self._is_used("valid") else None
        self._attributes_after_setup = _scalar_attributes(self.datamodule)
        load_test = self._load_test if self._is_used("test") else None
        unused = [
            split for split in ("valid", "test") if self.has(split) and not self._is_used(split)
        ]
        notes = [
            f"The module has no {STEP_METHODS[split]}, so there is no {split} split."
            for split in unused
        ]
        return Data(
            train, valid, preprocess=self, notes=notes, keep_loaders=True, load_test=load_test
        )

    def set_up(self, fn: str) -> None:
        """Calls `prepare_data` and `setup` for the stage "fit", "test" or "predict"."""
        with self.trainer.outside_loop(fn):
            for owner in self._owners:
                owner.prepare_data()
            for owner in self._owners:
                owner.setup(stage=fn)
        self.trainer.before_loaders(fn)

    def teardown(self, fn: str) -> None:
        with self.trainer.outside_loop(fn):
            for owner in self._owners:
                owner.teardown(stage=fn)

    def has(self, split: str) -> bool:
        is_defined = self._loader_provider is not None and overrides_hook(
            self._loader_provider, _LOADER_HOOKS[split]
        )
        return is_defined or split in self._loaders

    def loader(self, split: str) -> Any:
        """What the split's hook returned, or None. The hook is called only once."""
        if split not in self._loaders and self.has(split):
            with self.trainer.outside_loop("fit" if split == "train" else split):
                self._loaders[split] = getattr(self._loader_provider, _LOADER_HOOKS[split])()
        return self._loaders.get(split)

    def loaders(self, split: str) -> list[Any]:
        """The split's loaders as a flat list."""
        return flatten_loaders(self.loader(split))

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """The batch as the module's step gets it."""
        module = self.trainer.lightning_module
        before, move, after = (
            getattr(self.datamodule if name in self.datamodule_transfers else module, name)
            for name in _TRANSFERS
        )
        batch = before(batch, dataloader_idx)
        return after(move(batch, module.device, dataloader_idx), dataloader_idx)

    @cached_property
    def datamodule_transfers(self) -> list[str]:
        """The data module's transfer hooks, which take the place of the module's."""
        return [
            hook
            for hook in _TRANSFERS
            if self.datamodule is not None and overrides_hook(self.datamodule, hook)
        ]

    def state_dict(self) -> dict[str, Any]:
        if self.datamodule is None or not LightningRule.OWN_LOADERS.applies():
            return {}
        current = _scalar_attributes(self.datamodule)
        changed = {
            name: value
            for name, value in current.items()
            if self._attributes_after_setup.get(name) != value
        }
        state = self.datamodule.state_dict()
        return {"own": state, "attributes": changed, "transfers": self.datamodule_transfers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = state
        if self.datamodule is not None and state:
            vars(self.datamodule).update(state["attributes"])
            if state["own"]:  # Lightning stores no empty state.
                self.datamodule.load_state_dict(state["own"])

    @property
    def _loader_provider(self) -> Any:
        """Lightning asks the module for a loader that it was not given. Stored runs did not."""
        is_open = self.owner is None and LightningRule.OWN_LOADERS.applies()
        return self.trainer.lightning_module if is_open else self.owner

    @property
    def _owners(self) -> list[Any]:
        return [
            owner for owner in (self.datamodule, self.trainer.lightning_module) if owner is not None
        ]

    def _is_used(self, split: str) -> bool:
        """Lightning asks for no loader whose step the module lacks."""
        return self.has(split) and overrides_hook(
            self.trainer.lightning_module, STEP_METHODS[split]
        )

    def _load_test(self) -> Any:
        self.set_up("test")
        if (loader := self.host_loader("test")) is None:
            self.teardown("test")
        return loader

    def host_loader(self, split: str) -> Any:
        """The split's loaders as a single loader for the host, or None."""
        loaders, given = self.loaders(split), self.loader(split)
        # In training, even a list of one loader gives lists of batches.
        if len(loaders) > 1 or (split == "train" and loaders and loaders[0] is not given):
            combined = CombinedLoaders(given, split, self.trainer)
            if combined.mode == "sequential":
                require_dataloader_idx(self.trainer.lightning_module, STEP_METHODS[split])
            return combined
        if split == "train" and not loaders:
            raise InputError("train_dataloader gave no loader")
        return loaders[0] if loaders else None

    def _batched_by_the_host(self) -> Data:
        loaders: dict[str, Any] = {}
        if self.owner is not None:
            with self.trainer.outside_loop("fit"):
                self.owner.prepare_data()
        for fn, splits in (("fit", ("train", "valid")), ("test", ("test",))):
            if self.owner is not None and any(
                overrides_hook(self.owner, _LOADER_HOOKS[split]) for split in splits
            ):
                with self.trainer.outside_loop(fn):
                    self.owner.setup(stage=fn)
            loaders |= {split: self.host_loader(split) for split in splits}
        whole: dict[str, Any] = {
            key: _with_whole_batches(loader)
            for key, loader in loaders.items()
            if loader is not None
        }
        return Data(**whole, preprocess=self)


def _scalar_attributes(datamodule: Any) -> dict[str, Any]:
    """The numbers and strings that a hook may have set, since a resume skips that hook."""
    attributes = {} if datamodule is None else vars(datamodule)
    return {
        name: value for name, value in attributes.items() if type(value) in (bool, int, float, str)
    }


# The rest is for runs from before reading version 3.


def _collate_whole(collate: Callable[[list[Any]], Any], items: list[Any]) -> Batch:
    return Batch(collate(items), None, len(items))


@dataclass
class _TensorBatches(DatasetMethods):
    """The rows of a TensorDataset, indexed a whole batch at a time."""

    tensors: list[Tensor]
    takes_seeds = True  # No random numbers are used, so the host need not seed the generators.

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> list[Tensor]:
        return [tensor[index] for tensor in self.tensors]

    @property
    def sample_keys(self) -> dict[str, Tensor]:
        if len(self.tensors) == 2:  # An input and its target.
            return {"tensor 0": self.tensors[0], "target": self.tensors[1]}
        return {f"tensor {position}": tensor for position, tensor in enumerate(self.tensors)}

    def get_batch(self, indices: Tensor, seeds: Sequence[int]) -> Batch:
        return Batch(
            [tensor.index_select(0, indices.to(tensor.device)) for tensor in self.tensors],
            None,
            len(indices),
        )


def _with_whole_batches(loader: DataLoader[Any]) -> DataLoader[Any]:
    whole = copy.copy(loader)
    whole.collate_fn = partial(_collate_whole, loader.collate_fn)
    if loader.collate_fn is default_collate and (tensors := _tensors_of(loader.dataset)):
        # A DataLoader refuses another dataset once it is made.
        vars(whole).update(dataset=_TensorBatches(tensors), num_workers=0)
    return whole


def _tensors_of(dataset: Any) -> list[Tensor] | None:
    if type(dataset) is Subset and (inner := _tensors_of(dataset.dataset)):
        return [tensor[list(map(int, dataset.indices))] for tensor in inner]
    return list(dataset.tensors) if type(dataset) is TensorDataset else None
