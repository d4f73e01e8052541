"""The data factories: torchvision's sets, and photos with their classes, labels or masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from pydantic import Field

from pipetrain import Data, Factories, InputError, RunView, hookimpl
from pipetrain.builtin.shared import ImageSize, by_name, height_and_width
from pipetrain.toolkit import Finite, Positive

if TYPE_CHECKING:
    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess

Name = Literal[
    "MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "USPS", "SEMEION", "CIFAR10", "CIFAR100",
    "SVHN", "STL10", "Caltech101", "Caltech256", "Country211", "DTD", "EuroSAT", "FGVCAircraft",
    "Flowers102", "Food101", "GTSRB", "ImageNet", "Imagenette", "OxfordIIITPet", "Places365",
    "RenderedSST2", "StanfordCars", "SUN397",
]  # fmt: skip

_Moment = float | list[float] | None
_Preprocess = TypeVar("_Preprocess", bound="ImagePreprocess")
_Byte = Annotated[int, Field(ge=0, le=255)]
MaskValue = int | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")] | tuple[_Byte, _Byte, _Byte]
_MOST_SHORT = 2**15 - 1


@hookimpl
def pipetrain_data() -> Factories[Data]:
    return by_name(dataset, folder, labelled, masks)


@hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    # Runs store these names, so they never change.
    return {
        "photos": "pipetrain.builtin.vision.data.photos:PhotoPreprocess",
        "measured_photos": "pipetrain.builtin.vision.data.label_columns:MeasuredPhotoPreprocess",
        "masked_photos": "pipetrain.builtin.vision.data.mask_folder:MaskPreprocess",
    }


def dataset(
    *,
    name: Name,
    root: Path = Path("data"),
    download: bool = False,
    variant: Literal["balanced", "byclass", "bymerge", "digits", "letters", "mnist"] | None = None,
    size: ImageSize | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """One of torchvision's classification sets, normalised by its training split's statistics.

    `size` is by default the set's own, or 224 for sets of image files. `variant` is for EMNIST.
    `mean` and `std` are on the scale 0..1, which is what `normalize = false` leaves.
    """
    if variant is not None and name != "EMNIST":
        raise InputError(f"{name} has no variants; EMNIST alone does", option="variant")
    mean, std = _stated(normalize, mean, std)

    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
    from pipetrain.builtin.vision.data.torchvision_datasets import load

    arguments = {"split": variant or "balanced"} if name == "EMNIST" else {}
    sides = None if size is None else height_and_width(size)
    splits, classes, shape = load(name, root, download, sides, arguments)
    preprocess = _preprocess(ImagePreprocess, shape, mean, std)
    return Data(**splits, task="classification", classes=classes, preprocess=preprocess)


def folder(
    *,
    root: Path,
    size: ImageSize = 224,
    grayscale: bool = False,
    skip_damaged: bool = False,
    cache: Path | None = None,
    levels: tuple[Finite, Finite] | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """A folder of images for each class, with or without train, valid and test folders above them.

    Each image is decoded once, at `size`, into `cache` (by default the user's cache folder).
    `mean` and `std` are by default a pretrained model's own, or else the training split's.
    `levels` are black and white in images of more than 8 bits, by default the training extremes.
    """
    mean, std = _stated(normalize, mean, std)

    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
    from pipetrain.builtin.vision.data.image_folder import load

    shape = (1 if grayscale else 3, *height_and_width(size))
    preprocess = _preprocess(ImagePreprocess, shape, mean, std)
    data, preprocess.levels = load(root, shape, cache, skip_damaged, levels)
    return replace(data, preprocess=preprocess)


def labelled(
    *,
    root: Path,
    labels: Path,
    file: str,
    target: str | Annotated[list[str], Field(min_length=1)],
    separator: Annotated[str, Field(min_length=1)] | None = None,
    size: ImageSize = 224,
    task: Literal["classification", "regression"] | None = None,
    valid: Path | None = None,
    test: Path | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
    decimal: Literal[".", ","] | None = None,
    grayscale: bool = False,
    skip_faulty: bool = False,
    cache: Path | None = None,
    levels: tuple[Finite, Finite] | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """The photos under `root` that the column `file` of the table `labels` names, kept whole.

    `target` is a column of classes or numbers, or a list of columns of zeros and ones.
    `separator` splits several labels in one cell. `valid` and `test` are tables like `labels`.
    """
    mean, std = _stated(normalize, mean, std)
    columns = [target] if isinstance(target, str) else target
    if file in columns or len(set(columns)) < len(columns):
        raise InputError("name each column once, and not that of the files", option="target")
    if separator is not None and (len(columns) > 1 or task == "regression"):
        raise InputError("it goes with one column of labels", option="separator")

    from pipetrain.builtin.vision.data.faults import Faults
    from pipetrain.builtin.vision.data.labelled_table import Tables, load

    paths = {"train": labels, "valid": valid, "test": test}
    given = {split: path for split, path in paths.items() if path is not None}
    reading = {"sheet": sheet, "encoding": encoding, "decimal": decimal}
    tables = Tables(given, file, columns, separator, task, reading)
    shape = (1 if grayscale else 3, *height_and_width(size))
    return load(
        root,
        tables,
        lambda kind: _preprocess(kind, shape, mean, std),
        cache,
        levels,
        Faults(skip_faulty),
    )


def masks(
    run: RunView,
    *,
    root: Path,
    size: ImageSize = 256,
    classes: Annotated[int, Field(ge=2, le=_MOST_SHORT)]
    | list[str]
    | dict[str, MaskValue]
    | None = None,
    void: MaskValue | None = None,
    grayscale: bool = False,
    skip_faulty: bool = False,
    cache: Path | None = None,
    levels: tuple[Finite, Finite] | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """images/ beside masks/, paired by name, with or without folders for the splits.

    `classes` lists the names of the values 0, 1, 2 and so on, or gives each name its value or
    colour. Pixels of the value `void`, by default 255 or the task's `ignore_index`, don't count.
    """
    mean, std = _stated(normalize, mean, std)
    if isinstance(classes, list) and len(set(classes)) < len(classes):
        raise InputError("give each class a name of its own", option="classes")
    tables = [run.pipeline.get("task", {}), *run.pipeline.get("losses", {}).values()]
    stated = (table.get("ignore_index") for table in tables)
    ignored = next((it for it in stated if isinstance(it, int) and it != -100), None)
    if ignored is not None and abs(ignored) > _MOST_SHORT:
        raise InputError(f"set void = {ignored} here, and remove ignore_index from the pipeline")

    from pipetrain.builtin.vision.data.faults import Faults
    from pipetrain.builtin.vision.data.mask_folder import MaskPreprocess, Meanings, load

    shape = (1 if grayscale else 3, *height_and_width(size))
    preprocess = _preprocess(MaskPreprocess, shape, mean, std)
    return load(
        root, Meanings(classes, void, ignored), preprocess, cache, levels, Faults(skip_faulty)
    )


def _stated(normalize: bool, mean: _Moment, std: _Moment) -> tuple[_Moment, _Moment]:
    if normalize:
        return mean, std
    if mean is not None or std is not None:
        raise InputError("`mean` and `std` need normalize = true", option="normalize")
    return 0.0, 1.0


def _preprocess(
    kind: type[_Preprocess], shape: Sequence[int], mean: _Moment, std: _Moment
) -> _Preprocess:
    return kind(
        shape, _for_each_channel(mean, shape[0], "mean"), _for_each_channel(std, shape[0], "std")
    )


def _for_each_channel(value: _Moment, channels: int, option: str) -> Sequence[float]:
    if value is None:
        return ()
    if not isinstance(value, list):
        return [value] * channels
    if len(value) != channels:
        raise InputError(f"{len(value)} values for images of {channels} channel(s)", option=option)
    return value
