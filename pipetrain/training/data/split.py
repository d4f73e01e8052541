"""`[split]`: takes a subset of the data, and carves validation and test samples out of train."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.training import randomness
from pipetrain.training.data.samples import Samples


def carve(
    splits: Mapping[str, Samples],
    settings: SplitSettings,
    labelled: bool,
    note: Callable[[str], None],
) -> dict[str, Samples]:
    def order(name: str) -> Tensor:
        samples = result[name]
        if not settings.shuffle:
            return torch.arange(len(samples))
        generator = randomness.generator(settings.seed, "split", name)
        shuffled = torch.randperm(len(samples), generator=generator)
        return _stratified(shuffled, samples.labels) if labelled and settings.stratify else shuffled

    result = dict(splits)
    if settings.subset is not None:
        for name, samples in splits.items():
            kept = order(name)[: _count(settings.subset, len(samples))]
            result[name] = samples.select(kept.sort().values)

    whole = result["train"]
    counts = {}
    for name, share in (("valid", settings.valid), ("test", settings.test)):
        if share is not None and name in splits:
            note(f"The data has its own {name} split, so split.{name} is not used.")
        elif share is not None:
            counts[name] = _count(share, len(whole))
    if not counts and settings.train is None:
        return result

    left = len(whole) - sum(counts.values())
    wanted = left if settings.train is None else _count(settings.train, len(whole))
    # Ratios that add up to one may each round up.
    slack = len(counts) if isinstance(settings.train, float) else 0
    if left < 1 or wanted > left + slack:
        asked = " and ".join(f"{count} for {name}" for name, count in counts.items()) or "none"
        raise InputError(
            f"the data has {len(whole)} training samples; after carving {asked}, that leaves "
            f"{max(left, 0)} where train needs {max(wanted, 1)}",
            option="split",
        )
    # In the data's own order the past trains and the future tests.
    train, *carved = order("train").split([left, *counts.values()])
    for name, positions in zip(["train", *counts], [train[:wanted], *carved], strict=True):
        result[name] = whole.select(positions.sort().values)
    return {name: result[name] for name in ("train", "valid", "test") if name in result}


def _count(share: int | float, size: int) -> int:
    return share if isinstance(share, int) else max(1, round(share * size))


def _stratified(shuffled: Tensor, labels: Tensor) -> Tensor:
    """Space each class evenly along the order, so that any stretch has the classes' proportions.

    Each class has a sample at the very start, where train is taken from.
    """
    _, classes, sizes = labels[shuffled].unique(return_inverse=True, return_counts=True)
    by_class = classes.argsort(stable=True)
    ranks = torch.empty_like(classes)
    ranks[by_class] = torch.arange(len(classes)) - (sizes.cumsum(0) - sizes)[classes[by_class]]
    places = torch.where(ranks == 0, 0.0, (ranks.double() + 0.5) / sizes[classes])
    return shuffled[places.argsort(stable=True)]
