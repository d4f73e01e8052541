"""The data's side: its hooks in Lightning's order, and loaders that make their own batches."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from pipetrain import Batch, Data, InputError
from pipetrain_lightning.hooks import (
    STEPS,
    defines,
    is_lightning,
    refuse_unsupported,
    require_loader_index,
)
from pipetrain_lightning.rules import LightningRule
from pipetrain_lightning.several_loaders import SeveralLoaders, flattened

_HOOKS = {
    "train": "train_dataloader",
    "valid": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}
_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Source:
    """A data module, the module itself, or loaders by split.

    It changes no batch. It is the data's preprocess so that it reaches the step and checkpoints.
    """

    trainer: Any

    def __init__(self, owner: Any = None, given: Mapping[str, Any] | None = None) -> None:
        if owner is not None and not hasattr(owner, "train_dataloader"):
            raise InputError(f"a {type(owner).__name__} has no train_dataloader", option="source")
        self.owner = owner
        self.datamodule = None if is_lightning(owner, "LightningModule") else owner
        self.saved: Mapping[str, Any] = {}
        """The state that was loaded last."""
        self._loaders = {split: it for split, it in (given or {}).items() if it is not None}
        self._as_set_up: dict[str, Any] = {}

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
        train = self.as_one("train")
        valid = self.as_one("valid") if self._is_used("valid") else None
        self._as_set_up = _numbers_and_text(self.datamodule)
        load_test = self._load_test if self._is_used("test") else None
        unused = [
            split for split in ("valid", "test") if self.has(split) and not self._is_used(split)
        ]
        notes = [f"The module has no {STEPS[it]}, so there is no {it} split." for it in unused]
        return Data(
            train, valid, preprocess=self, notes=notes, keep_loaders=True, load_test=load_test
        )

    def set_up(self, fn: str) -> None:
        """For "fit", "test" or "predict"."""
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
        is_defined = self._asked is not None and defines(self._asked, _HOOKS[split])
        return is_defined or split in self._loaders

    def loader(self, split: str) -> Any:
        """The user's own object, or None. Its hook is called once."""
        if split not in self._loaders and self.has(split):
            with self.trainer.outside_loop("fit" if split == "train" else split):
                self._loaders[split] = getattr(self._asked, _HOOKS[split])()
        return self._loaders.get(split)

    def loaders(self, split: str) -> list[Any]:
        """Those in what its hook gave."""
        return flattened(self.loader(split))

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """The batch as the module's step gets it."""
        module = self.trainer.lightning_module
        before, move, after = (
            getattr(self.datamodule if name in self.own_transfers else module, name)
            for name in _TRANSFERS
        )
        batch = before(batch, dataloader_idx)
        return after(move(batch, module.device, dataloader_idx), dataloader_idx)

    @cached_property
    def own_transfers(self) -> list[str]:
        """The data module's hooks, which take the place of the module's."""
        return [
            it for it in _TRANSFERS if self.datamodule is not None and defines(self.datamodule, it)
        ]

    def state_dict(self) -> dict[str, Any]:
        if self.datamodule is None or not LightningRule.OWN_LOADERS.applies():
            return {}
        now = _numbers_and_text(self.datamodule)
        changed = {name: it for name, it in now.items() if self._as_set_up.get(name) != it}
        own = self.datamodule.state_dict()
        return {"own": own, "attributes": changed, "transfers": self.own_transfers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = state
        if self.datamodule is not None and state:
            vars(self.datamodule).update(state["attributes"])
            if state["own"]:  # Lightning stores no empty state.
                self.datamodule.load_state_dict(state["own"])

    @property
    def _asked(self) -> Any:
        """Lightning asks the module for a loader that it was not given. Stored runs did not."""
        is_open = self.owner is None and LightningRule.OWN_LOADERS.applies()
        return self.trainer.lightning_module if is_open else self.owner

    @property
    def _owners(self) -> list[Any]:
        return [it for it in (self.datamodule, self.trainer.lightning_module) if it is not None]

    def _is_used(self, split: str) -> bool:
        """Lightning asks for no loader whose step the module lacks."""
        return self.has(split) and defines(self.trainer.lightning_module, STEPS[split])

    def _load_test(self) -> Any:
        self.set_up("test")
        if (loader := self.as_one("test")) is None:
            self.teardown("test")
        return loader

    def as_one(self, split: str) -> Any:
        """The split's loader for the host, or None."""
        loaders, given = self.loaders(split), self.loader(split)
        # In training, even a list of one loader gives lists of batches.
        if len(loaders) > 1 or (split == "train" and loaders and loaders[0] is not given):
            several = SeveralLoaders(given, split, self.trainer)
            if several.mode == "sequential":
                require_loader_index(self.trainer.lightning_module, STEPS[split])
            return several
        if split == "train" and not loaders:
            raise InputError("train_dataloader gave no loader")
        return loaders[0] if loaders else None

    def _batched_by_the_host(self) -> Data:
        loaders: dict[str, Any] = {}
        if self.owner is not None:
            with self.trainer.outside_loop("fit"):
                self.owner.prepare_data()
        for fn, splits in (("fit", ("train", "valid")), ("test", ("test",))):
            if self.owner is not None and any(defines(self.owner, _HOOKS[it]) for it in splits):
                with self.trainer.outside_loop(fn):
                    self.owner.setup(stage=fn)
            loaders |= {split: self.as_one(split) for split in splits}
        whole: dict[str, Any] = {
            key: _as_whole(it) for key, it in loaders.items() if it is not None
        }
        return Data(**whole, preprocess=self)


def _numbers_and_text(datamodule: Any) -> dict[str, Any]:
    """Its attributes of these types. A hook may set one, and a resume does not call that again."""
    held = {} if datamodule is None else vars(datamodule)
    return {name: it for name, it in held.items() if type(it) in (bool, int, float, str)}


# The rest is for runs from before reading version 3.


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


def _as_whole(loader: DataLoader[Any]) -> DataLoader[Any]:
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
