"""Takes the datasets and settings out of torch's DataLoaders, since the host makes the batches."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from pipetrain.api.data import Data
from pipetrain.api.errors import InputError
from pipetrain.pipeline.plan import Plan
from pipetrain.records.record import SPLITS

DATALOADER_KEYS = ("batch_size", "shuffle", "drop_last", "workers")
"""The keys of [loader] that a DataLoader may set."""


def unwrap_dataloaders(data: Data, plan: Plan) -> tuple[Data, dict[str, Any]]:
    """Also returns the train loader's settings, for the keys that [loader] does not set."""
    loaders = {
        split: getattr(data, split)
        for split in SPLITS
        if isinstance(getattr(data, split), DataLoader)
    }
    if not loaders:
        return data, {}
    unwrapped = {split: _unwrap(split, loader) for split, loader in loaders.items()}
    train_settings = unwrapped["train"][1] if "train" in unwrapped else {}
    adopted = {key: value for key, value in train_settings.items() if key not in plan.stated_loader}
    effective, notes = replace(plan.loader, **adopted), list(data.notes)
    for key in train_settings.keys() & plan.stated_loader:
        if train_settings[key] != getattr(effective, key):
            notes.append(
                f"loader.{key} is used, in place of the DataLoader's {train_settings[key]}."
            )
    for split, (_, settings) in unwrapped.items():
        if split != "train" and (
            settings["batch_size"] != effective.batch_size or settings["drop_last"]
        ):
            notes.append(f"Every {split} sample is scored, in batches of {effective.batch_size}.")
    datasets = {split: dataset for split, (dataset, _) in unwrapped.items()}
    collate = data.collate or _shared_collate(loaders)
    return replace(data, **datasets, collate=collate, notes=notes), adopted


def with_loader_settings(plan: Plan, adopted: Mapping[str, Any]) -> Plan:
    """The stored pipeline omits the adopted keys, so a resume takes them from the data again."""
    table = {key: value for key, value in plan.resolved["loader"].items() if key not in adopted}
    return replace(
        plan, loader=replace(plan.loader, **adopted), resolved={**plan.resolved, "loader": table}
    )


def without_loader_defaults(plan: Plan) -> dict[str, Any]:
    """A stored run's tables, without the defaults of keys that come from a DataLoader."""
    unstated = set(DATALOADER_KEYS) - plan.stated_loader
    table = {key: value for key, value in plan.resolved["loader"].items() if key not in unstated}
    return {**plan.resolved, "loader": table}


def _unwrap(split: str, loader: DataLoader[Any]) -> tuple[Any, dict[str, Any]]:
    def refusal(what: str, advice: str) -> InputError:
        return InputError(f"the {split} DataLoader has {what}, which cannot be kept; {advice}")

    batches: Any = loader.batch_sampler
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise refusal(f"the __iter__ of {type(loader).__name__}", "pass loader.dataset")
    if batches is None:
        raise refusal("no batch_size", "give a dataset of single samples")
    if type(batches) is not torch_data.BatchSampler:
        raise refusal(f"the batch sampler {type(batches).__name__}", "set batch_size instead")
    if loader.worker_init_fn is not None and loader.num_workers:
        raise refusal("a worker_init_fn", "remove it: pipetrain seeds each sample itself")
    dataset = loader.dataset
    sampler: Any = batches.sampler
    settings = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    if isinstance(dataset, torch_data.IterableDataset):
        return dataset, settings
    kind = type(sampler)
    if kind is torch_data.SubsetRandomSampler:
        dataset, shuffle = torch_data.Subset(dataset, list(map(int, sampler.indices))), True
    elif kind is torch_data.DistributedSampler:  # The host divides each batch itself.
        shuffle = sampler.shuffle
    elif kind in (torch_data.SequentialSampler, torch_data.RandomSampler) and (
        len(sampler) == len(dataset) and not getattr(sampler, "replacement", False)  # type: ignore[arg-type]
    ):
        shuffle = kind is torch_data.RandomSampler
    else:
        advice = "use shuffle=True, or balance = true under [loader] for equal classes"
        raise refusal(f"a {kind.__name__} that does not take each sample once", advice)
    return dataset, settings | {"shuffle": shuffle, "workers": loader.num_workers}


def _shared_collate(loaders: Mapping[str, DataLoader[Any]]) -> Any:
    def comparable(function: Any) -> Any:
        is_partial = isinstance(function, partial)
        return (function.func, function.args, function.keywords) if is_partial else function

    (first_split, first), *others = (
        (split, loader.collate_fn) for split, loader in loaders.items()
    )
    for split, other in others:
        if comparable(other) != comparable(first):
            raise InputError(
                f"the {first_split} and {split} DataLoaders have different collate_fn, and a run "
                "has one; give both the same, and put augmentation in the dataset or loader.augment"
            )
    return None if first is torch_data.default_collate else first
