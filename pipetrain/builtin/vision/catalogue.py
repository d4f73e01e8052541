"""torchvision's classification sets, and the arguments that open each split of them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Splits = Mapping[str, Mapping[str, Any]]


class Entry(NamedTuple):
    splits: Splits
    labels: str
    """The attribute that lists the labels, or (file, label) pairs."""
    in_memory: bool = False


def _named(**splits: str) -> Splits:
    return {ours: {"split": theirs} for ours, theirs in splits.items()}


_BY_FLAG: Splits = {"train": {"train": True}, "test": {"train": False}}
_WHOLE: Splits = {"train": {}}
_TWO = _named(train="train", test="test")
_THREE = _named(train="train", valid="val", test="test")

Name = Literal[
    "MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "USPS", "SEMEION", "CIFAR10", "CIFAR100",
    "SVHN", "STL10", "Caltech101", "Caltech256", "Country211", "DTD", "EuroSAT", "FGVCAircraft",
    "Flowers102", "Food101", "GTSRB", "ImageNet", "Imagenette", "OxfordIIITPet", "Places365",
    "RenderedSST2", "StanfordCars", "SUN397",
]  # fmt: skip

CATALOGUE: Mapping[Name, Entry] = {
    "MNIST": Entry(_BY_FLAG, "targets", in_memory=True),
    "FashionMNIST": Entry(_BY_FLAG, "targets", in_memory=True),
    "KMNIST": Entry(_BY_FLAG, "targets", in_memory=True),
    "EMNIST": Entry(_BY_FLAG, "targets", in_memory=True),
    "QMNIST": Entry(_BY_FLAG, "targets", in_memory=True),
    "USPS": Entry(_BY_FLAG, "targets", in_memory=True),
    "SEMEION": Entry(_WHOLE, "labels", in_memory=True),
    "CIFAR10": Entry(_BY_FLAG, "targets", in_memory=True),
    "CIFAR100": Entry(_BY_FLAG, "targets", in_memory=True),
    "SVHN": Entry(_TWO, "labels", in_memory=True),
    "STL10": Entry(_TWO, "labels", in_memory=True),
    "Caltech101": Entry(_WHOLE, "y"),
    "Caltech256": Entry(_WHOLE, "y"),
    "Country211": Entry(_named(train="train", valid="valid", test="test"), "targets"),
    "DTD": Entry(_THREE, "_labels"),
    "EuroSAT": Entry(_WHOLE, "targets"),
    "FGVCAircraft": Entry(_THREE, "_labels"),
    "Flowers102": Entry(_THREE, "_labels"),
    "Food101": Entry(_TWO, "_labels"),
    "GTSRB": Entry(_TWO, "_samples"),
    "ImageNet": Entry(_named(train="train", valid="val"), "targets"),
    "Imagenette": Entry(_named(train="train", valid="val"), "_samples"),
    "OxfordIIITPet": Entry(_named(train="trainval", test="test"), "_labels"),
    "Places365": Entry(_named(train="train-standard", valid="val"), "targets"),
    "RenderedSST2": Entry(_THREE, "_samples"),
    "StanfordCars": Entry(_TWO, "_samples"),
    "SUN397": Entry(_WHOLE, "_labels"),
}
