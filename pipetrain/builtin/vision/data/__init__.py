"""The data factories: torchvision's sets, and photos with their classes, labels or masks."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain import Data, Factories, InputError, RunView, hookimpl
from pipetrain.builtin.shared import ImageSize, by_name, height_and_width
from pipetrain.builtin.vision.data.options import ImageOptions
from pipetrain.toolkit import Finite, Positive

DatasetName = Literal[
    "MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "USPS", "SEMEION", "CIFAR10", "CIFAR100",
    "SVHN", "STL10", "Caltech101", "Caltech256", "Country211", "DTD", "EuroSAT", "FGVCAircraft",
    "Flowers102", "Food101", "GTSRB", "ImageNet", "Imagenette", "OxfordIIITPet", "Places365",
    "RenderedSST2", "StanfordCars", "SUN397",
]  # fmt: skip
_SETS_WITH_VALID = {
    "Country211", "DTD", "FGVCAircraft", "Flowers102", "ImageNet", "Imagenette", "Places365",
    "RenderedSST2",
}  # fmt: skip

_Byte = Annotated[int, Field(ge=0, le=255)]
MaskValue = int | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")] | tuple[_Byte, _Byte, _Byte]
_INT16_MAX = 2**15 - 1


@hookimpl
def pipetrain_data() -> Factories[Data]:
    return by_name(dataset, folder, labelled, masks)


@hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    # Runs store these names, so they never change.
    regression = "pipetrain.builtin.vision.data.regression_preprocess"
    return {
        "photos": "pipetrain.builtin.vision.data.photos:PhotoPreprocess",
        "measured_photos": f"{regression}:RegressionPhotoPreprocess",
        "measured_images": f"{regression}:RegressionImagePreprocess",
        "masked_photos": "pipetrain.builtin.vision.data.segmentation.load:MaskPreprocess",
    }


def dataset(
    *,
    name: DatasetName,
    root: Path = Path("data"),
    download: bool = False,
    variant: Literal["balanced", "byclass", "bymerge", "digits", "letters", "mnist"] | None = None,
    size: ImageSize | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """One of torchvision's classification sets, normalised by its training split's statistics.

    The other options are those of `vision.folder`.

    Args:
        root: The folder that holds the set's files.
        download: Whether to download them if they are missing.
        variant: Which part of EMNIST to take. The default is "balanced".
        size: The default is the set's own size, or 224 for a set of image files.
    """
    if variant is not None and name != "EMNIST":
        raise InputError(f"{name} has no variants; EMNIST alone does", option="variant")
    options = ImageOptions((), normalize, mean, std)

    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
    from pipetrain.builtin.vision.data.torchvision_datasets import load

    arguments = {"split": variant or "balanced"} if name == "EMNIST" else {}
    sides = None if size is None else height_and_width(size)
    splits, classes, shape = load(name, root, download, sides, arguments)
    preprocess = replace(options, shape=shape).build(ImagePreprocess)
    return Data(**splits, task="classification", classes=classes, preprocess=preprocess)


def _has_valid_split(options: Mapping[str, Any]) -> bool | None:
    name = options.get("name")
    return None if name is None else name in _SETS_WITH_VALID


vars(dataset).update(has_valid_split=_has_valid_split)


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

    Under a loss that takes numbers, such as `mse`, each folder's name is its images' number.

    Args:
        root: The folder. It is only ever read.
        size: The pixels on each side, or [height, width].
        grayscale: Whether to give one channel instead of three.
        skip_damaged: Whether to leave out unreadable images with a note, instead of stopping.
        cache: Where the decoded images are kept. The default is the user's cache folder.
        levels: The pixel values of black and white in images of more than 8 bits. The default is
            the lowest and highest value in training.
        normalize: With false, the values run from 0 to 1.
        mean: One number, or one for each channel, on the scale from 0 to 1. The default is a
            pretrained model's own, or else the training split's.
        std: The standard deviation, likewise.
    """
    options = ImageOptions(_shape(grayscale, size), normalize, mean, std, cache, levels)

    from pipetrain.builtin.vision.data.class_folders.load import load

    return load(root, options, skip_damaged)


def labelled(
    *,
    root: Path,
    labels: Path,
    file: str,
    target: str | Annotated[list[str], Field(min_length=1)],
    separator: Annotated[str, Field(min_length=1)] | None = None,
    size: ImageSize = 224,
    task: Literal["classification", "regression"] | None = None,
    standardize: bool | None = None,
    valid: Path | None = None,
    test: Path | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
    multiline: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
    grayscale: bool = False,
    skip_faulty: bool = False,
    cache: Path | None = None,
    levels: tuple[Finite, Finite] | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """Photos whose labels are in a table. Each is kept whole, and stretched to `size`.

    The other options are those of `table` and of `vision.folder`.

    Args:
        root: The folder of photos.
        labels: The table, as a CSV, TSV, Parquet or xlsx file.
        file: The column that names each photo.
        target: A column of classes or numbers, or a list of columns of numbers or of zeros and
            ones.
        separator: The text between several labels in one cell.
        skip_faulty: Whether to leave out faulty samples with a note, instead of stopping.
    """
    options = ImageOptions(_shape(grayscale, size), normalize, mean, std, cache, levels)
    columns = [target] if isinstance(target, str) else target
    if file in columns or len(set(columns)) < len(columns):
        raise InputError(
            "name each column once, and leave out the column of file names", option="target"
        )
    if separator is not None and (len(columns) > 1 or task == "regression"):
        raise InputError(
            "it is used only when `target` is one column of labels", option="separator"
        )

    from pipetrain.builtin.vision.data.label_files.faults import Faults
    from pipetrain.builtin.vision.data.label_table.load import LabelTables, load

    paths = {"train": labels, "valid": valid, "test": test}
    given = {split: path for split, path in paths.items() if path is not None}
    read_options = {
        "sheet": sheet,
        "encoding": encoding,
        "multiline": multiline,
        "decimal": decimal,
        "date_format": date_format,
    }
    tables = LabelTables(given, file, columns, separator, task, standardize, read_options)
    return load(root, tables, options, Faults(skip_faulty))


def masks(
    run: RunView,
    *,
    root: Path,
    size: ImageSize = 256,
    classes: Annotated[int, Field(ge=2, le=_INT16_MAX)]
    | list[str]
    | dict[str, MaskValue]
    | None = None,
    void: MaskValue | None = None,
    edges: Literal["exact", "smoothed"] | None = None,
    splits: dict[Literal["train", "valid", "test"], str | list[str]] | None = None,
    exif: Literal["upright", "stored"] | None = None,
    grayscale: bool = False,
    skip_faulty: bool = False,
    cache: Path | None = None,
    levels: tuple[Finite, Finite] | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """Photos with a mask for each, paired by name. Each is kept whole, and stretched to `size`.

    The other options are those of `vision.folder`.

    Args:
        root: The folder that has images/ and masks/, with or without folders for the splits, or an
            export of masks from CVAT, Label Studio, Roboflow or Ultralytics.
        classes: A count, the names of the values 0, 1, 2 and so on, or a table that gives each name
            its value or colour. By default they are the export's, or are worked out from the masks.
        void: The value or colour of pixels that do not count. The default is the task's or a loss's
            `ignore_index`, and also 255 where that is no class.
        edges: "exact" takes every pixel as it is. "smoothed" gives each blended edge pixel to a
            class beside it. By default this is detected from the masks.
        splits: The folders, lists or subsets of each split. By default their names decide.
        exif: Whether masks were drawn on photos as EXIF rotates them, or as they are stored.
        skip_faulty: Whether to leave out faulty samples with a note, instead of stopping.
    """
    options = ImageOptions(_shape(grayscale, size), normalize, mean, std, cache, levels)
    if isinstance(classes, list) and len(set(classes)) < len(classes):
        raise InputError("give each class a name of its own", option="classes")
    tables = [run.pipeline.get("task", {}), *run.pipeline.get("losses", {}).values()]
    stated = (table.get("ignore_index") for table in tables)
    ignored = next((index for index in stated if isinstance(index, int) and index != -100), None)
    if ignored is not None and abs(ignored) > _INT16_MAX:
        raise InputError(f"set void = {ignored} here, and remove ignore_index from the pipeline")

    from pipetrain.builtin.vision.data.label_files.faults import Faults
    from pipetrain.builtin.vision.data.segmentation.classes import ClassOptions
    from pipetrain.builtin.vision.data.segmentation.layouts.read import read_layout
    from pipetrain.builtin.vision.data.segmentation.load import MaskPreprocess, load

    preprocess = options.build(MaskPreprocess)
    faults, class_options = Faults(skip_faulty), ClassOptions(classes, void, ignored, edges)
    layout = read_layout(root, splits, classes is not None, faults)
    return load(root, layout, class_options, exif, preprocess, options, faults)


def _shape(grayscale: bool, size: ImageSize) -> tuple[int, ...]:
    return 1 if grayscale else 3, *height_and_width(size)
