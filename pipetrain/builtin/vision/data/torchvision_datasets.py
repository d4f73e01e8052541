"""Opens torchvision's sets as uint8 images of shape (channels, height, width)."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset
from torchvision.transforms.v2 import functional

from pipetrain import DatasetMethods, InputError
from pipetrain.builtin.shared.image_arrays import channels_first
from pipetrain.builtin.shared.image_decoding import fit_image
from pipetrain.toolkit import Rule

_DEFAULT_SIZE = (224, 224)
_UNREADABLE = (OSError, RuntimeError, ValueError, EOFError, AssertionError, pickle.PickleError)
Splits = Mapping[str, Mapping[str, Any]]


class DatasetSpec(NamedTuple):
    """How to open the splits of one of torchvision's sets, and where it keeps its labels."""

    splits: Splits
    labels: str
    """The attribute that lists the labels, or (file, label) pairs."""
    in_memory: bool = False


def _named(**splits: str) -> Splits:
    return {split: {"split": argument} for split, argument in splits.items()}


_BY_FLAG: Splits = {"train": {"train": True}, "test": {"train": False}}
_TRAIN_ONLY: Splits = {"train": {}}
_TRAIN_TEST = _named(train="train", test="test")
_TRAIN_VAL_TEST = _named(train="train", valid="val", test="test")

CATALOGUE: Mapping[str, DatasetSpec] = {
    "MNIST": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "FashionMNIST": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "KMNIST": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "EMNIST": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "QMNIST": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "USPS": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "SEMEION": DatasetSpec(_TRAIN_ONLY, "labels", in_memory=True),
    "CIFAR10": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "CIFAR100": DatasetSpec(_BY_FLAG, "targets", in_memory=True),
    "SVHN": DatasetSpec(_TRAIN_TEST, "labels", in_memory=True),
    "STL10": DatasetSpec(_TRAIN_TEST, "labels", in_memory=True),
    "Caltech101": DatasetSpec(_TRAIN_ONLY, "y"),
    "Caltech256": DatasetSpec(_TRAIN_ONLY, "y"),
    "Country211": DatasetSpec(_named(train="train", valid="valid", test="test"), "targets"),
    "DTD": DatasetSpec(_TRAIN_VAL_TEST, "_labels"),
    "EuroSAT": DatasetSpec(_TRAIN_ONLY, "targets"),
    "FGVCAircraft": DatasetSpec(_TRAIN_VAL_TEST, "_labels"),
    "Flowers102": DatasetSpec(_TRAIN_VAL_TEST, "_labels"),
    "Food101": DatasetSpec(_TRAIN_TEST, "_labels"),
    "GTSRB": DatasetSpec(_TRAIN_TEST, "_samples"),
    "ImageNet": DatasetSpec(_named(train="train", valid="val"), "targets"),
    "Imagenette": DatasetSpec(_named(train="train", valid="val"), "_samples"),
    "OxfordIIITPet": DatasetSpec(_named(train="trainval", test="test"), "_labels"),
    "Places365": DatasetSpec(_named(train="train-standard", valid="val"), "targets"),
    "RenderedSST2": DatasetSpec(_TRAIN_VAL_TEST, "_samples"),
    "StanfordCars": DatasetSpec(_TRAIN_TEST, "_samples"),
    "SUN397": DatasetSpec(_TRAIN_ONLY, "_labels"),
}


class ImageFiles(Dataset[tuple[Tensor, int]], DatasetMethods):
    """A dataset that decodes a file for each sample."""

    def __init__(self, source: Any, targets: Tensor, size: tuple[int, int]) -> None:
        self.source, self.shape = source, (3, *size)
        self.targets: Tensor = targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.source[index]
        return torch.from_numpy(fit_image(image, self.shape)).permute(2, 0, 1), label


def load(
    name: str,
    root: Path,
    download: bool,
    size: tuple[int, int] | None,
    arguments: Mapping[str, Any],
) -> tuple[dict[str, Any], list[str], tuple[int, ...]]:
    """The splits, the names of the classes and the shape of an image."""
    entry = CATALOGUE[name]
    splits: dict[str, Any] = {}
    for split, selection in entry.splits.items():
        source = _open(name, root, download, {**selection, **arguments})
        labels = _labels(getattr(source, entry.labels))
        if entry.in_memory:
            # EMNIST's files hold each image column by column, and torchvision leaves it so.
            is_transposed = name == "EMNIST" and Rule.UPRIGHT_EMNIST.applies()
            pixels = source.data.mT if is_transposed else source.data
            splits[split] = TensorDataset(_images(pixels, size), labels)
        else:
            splits[split] = ImageFiles(source, labels, size or _DEFAULT_SIZE)
        if split == "train":
            classes = _class_names(source, labels)
    return splits, classes, tuple(splits["train"][0][0].shape)


def _open(name: str, root: Path, download: bool, arguments: dict[str, Any]) -> Any:
    by_hand = name in ("ImageNet", "StanfordCars")
    if not by_hand:
        arguments["download"] = download
    try:
        return getattr(torchvision.datasets, name)(str(root), **arguments)
    except ModuleNotFoundError as error:
        raise InputError(
            f"torchvision reads {name} with {error.name}; install that package", option="name"
        ) from error
    except _UNREADABLE as error:
        cause = str(error).partition(" You can use download=True")[0].strip().rstrip(".")
        if by_hand:
            advice = "torchvision cannot download this set, so put it there yourself"
        elif download:
            advice = "check the network, and remove any damaged files"
        else:
            advice = "point `root` at it, or set `download = true`"
        raise InputError(
            f"{name} cannot be read from {root}: {_missing_files(name, root) or cause}; {advice}",
            option="root",
        ) from error


def _missing_files(name: str, root: Path) -> str:
    dataset = getattr(torchvision.datasets, name)
    if name in ("MNIST", "FashionMNIST", "KMNIST"):
        expected = [Path(name, "raw", Path(archive).stem) for archive, _ in dataset.resources]
    elif hasattr(dataset, "train_list"):
        expected = [
            Path(dataset.base_folder, file) for file, _ in dataset.train_list + dataset.test_list
        ]
    else:
        expected = []
    missing = [file.as_posix() for file in expected if not (root / file).exists()]
    return f"there is no {', '.join(missing)}" if missing else ""


def _images(array: Any, size: tuple[int, int] | None) -> Tensor:
    images = channels_first(torch.as_tensor(array))
    if size is not None:
        images = functional.resize(images, list(size))
    return images.contiguous()


def _labels(listed: Any) -> Tensor:
    if isinstance(listed[0], tuple):
        listed = [label for _, label in listed]
    labels = torch.from_numpy(np.asarray(listed).astype(np.int64))
    # QMNIST lists the writer and more after each label.
    return labels if labels.ndim == 1 else labels[:, 0].contiguous()


def _class_names(source: Any, labels: Tensor) -> list[str]:
    names = getattr(source, "classes", None) or getattr(source, "categories", None)
    # ImageNet's classes are tuples of synonyms.
    return [
        name[0] if isinstance(name, tuple) else str(name)
        for name in names or range(int(labels.max()) + 1)
    ]
