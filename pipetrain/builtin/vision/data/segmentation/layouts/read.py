"""Reads a folder of photos and masks: which go together, in which split, and with which classes."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import dirname
from typing import TYPE_CHECKING, Literal

from pipetrain import InputError
from pipetrain.builtin.shared import first_few
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.label_files.splits import splits_in
from pipetrain.builtin.vision.data.label_files.yolo_settings import YoloSettings, read_yolo_settings
from pipetrain.builtin.vision.data.segmentation.classes import Declared
from pipetrain.builtin.vision.data.segmentation.layouts.brushes import Brushes, brush_files
from pipetrain.builtin.vision.data.segmentation.layouts.class_files import (
    CITYSCAPES,
    PASCAL_VOC,
    declared_in,
    of_ultralytics,
)
from pipetrain.builtin.vision.data.segmentation.layouts.exports import Finder, Twins
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import MASK_FOLDERS, Pair, paired
from pipetrain.builtin.vision.data.segmentation.layouts.splits import (
    MaskFolder,
    Splits,
    in_splits,
    own_subsets,
)
from pipetrain.builtin.vision.data.segmentation.layouts.version_2 import stored_pairs
from pipetrain.toolkit import Rule

if TYPE_CHECKING:
    import numpy as np

_VOC_PHOTO = re.compile(r"20(0[7-9]|1[0-2])_[0-9]{6}\.png")


@dataclass(frozen=True)
class Layout:
    """`draw` makes a mask of a pair's `source`. `exif` is how the tool shows photos, if known."""

    pairs: Sequence[Pair]
    notes: Sequence[str]
    declared: Declared | None = None
    exif: Literal["upright"] | None = None
    draw: "Callable[[bytes], np.ndarray] | None" = None


def has_masks(root: Path) -> bool:
    """It raises InputError for an export of masks that lacks its photos."""
    folder = MaskFolder(root, Faults(skip=True))
    return bool(brush_files(folder.images) or _finder(folder).twins())


def read_layout(root: Path, splits: Splits, has_classes: bool, faults: Faults) -> Layout:
    """If the pipeline `has_classes`, the export's own are not read."""
    # A stored run keeps its photos and splits, and takes no classes from the folder's other files.
    if (
        not Rule.MASK_EXPORT_LAYOUTS.applies()
        and root.is_dir()
        and (found := stored_pairs(root, faults))
    ):
        return Layout(*found)
    folder = MaskFolder(root, faults)
    if brush_files(folder.images):
        return _of_brushes(folder, splits)
    finder = _finder(folder)
    if not (twins := finder.twins()):
        raise _no_layout(folder)
    kind, declared = twins[0].kind, None if has_classes else declared_in(folder)
    colours = [colour for _, colour in declared.colours] if declared else []
    if kind == "cityscapes" and colours and len(set(colours)) == len(colours):
        twins = finder.twins(by_colour=True)
    folder.set_photos(
        [it for each in twins for it in each.photos.paths.values()], twins if kind == "voc" else ()
    )
    mask_of = {photo: mask for each in twins for photo, mask in _paired(each, faults).items()}
    settings = _settings(folder, mask_of, splits is None)
    if not has_classes and declared is None:
        declared = _implied_classes(twins, settings)
    subsets = settings.subsets or own_subsets(folder, twins, splits is not None)
    pairs = in_splits(folder, [Pair("", *it) for it in mask_of.items()], subsets, splits)
    notes = [*_about_unused(folder, twins), *folder.images.notes]
    # CVAT and Ultralytics show photos as EXIF turns them.
    is_upright = declared is not None and declared.file.lower().endswith(
        (".yaml", ".yml", "labelmap.txt", "label_colors.txt")
    )
    return Layout(pairs, notes, declared, "upright" if is_upright else None)


def _finder(folder: MaskFolder) -> Finder:
    apart = copy.copy(folder)
    apart.faults = Faults(skip=True)
    files = [
        it
        for it in folder.files(".yaml", ".yml")
        if b"masks_dir" in folder.read(it).replace(b"\0", b"")
    ]
    masks_dir = read_yolo_settings(apart, (), files, needs_splits=False).keys.get("masks_dir")
    return Finder(folder, masks_dir if isinstance(masks_dir, str) else None)


def _settings(folder: MaskFolder, labelled: Mapping[str, str], needs_splits: bool) -> YoloSettings:
    try:
        return read_yolo_settings(folder, labelled, folder.files(".yaml", ".yml"), needs_splits)
    except InputError as error:
        if error.option != "labels":
            raise
        raise InputError(f"{str(error).partition(';')[0]}; keep one there", option="root") from None


def _implied_classes(twins: Sequence[Twins], settings: YoloSettings) -> Declared | None:
    first = twins[0]
    if first.kind == "cityscapes":
        return CITYSCAPES
    if first.kind == "voc":
        # Many other sets borrow its folders' names, but not those of its photos.
        names = (name for each in twins for name in each.masks.paths)
        return PASCAL_VOC if all(map(_VOC_PHOTO.fullmatch, names)) else None
    # Without these, the names are those of boxes.
    if settings.names and (
        "masks_dir" in settings.keys or first.masks.folder.lower().endswith("masks")
    ):
        return of_ultralytics(settings.file, settings.names, settings.keys.get("label_mapping"))
    return None


def _paired(twins: Twins, faults: Faults) -> dict[str, str]:
    mask_of = paired(twins.photos, twins.masks, faults)
    names = {
        photo: name.partition("/")[0] if "/" in name else ""
        for name, photo in twins.photos.paths.items()
    }
    labelled = {names[photo] for photo in mask_of}
    for photo, subfolder in names.items():
        if photo in mask_of:
            continue
        if twins.has_unlabelled or (subfolder not in labelled and splits_in(subfolder) - {"train"}):
            faults.remark(photo, "Photos without a mask are not used")
        else:
            faults.add(photo, f"{twins.masks.shown} has no mask of that name")
    return mask_of


def _of_brushes(folder: MaskFolder, splits: Splits) -> Layout:
    brushes = Brushes(folder)
    folder.set_photos(brushes.photos.files)
    for photo in brushes.photos.files:
        if photo not in brushes.sources:
            folder.faults.remark(photo, "Photos without a mask are not used")
    pairs = [Pair("", photo, *mask) for photo, mask in brushes.sources.items()]
    declared = Declared("Label Studio's files", brushes.classes)
    # A browser shows photos as EXIF turns them.
    return Layout(
        in_splits(folder, pairs, (), splits),
        folder.images.notes,
        declared,
        "upright",
        brushes.draw,
    )


def _about_unused(folder: LabelFolder, twins: Sequence[Twins]) -> list[str]:
    used = {it.folder for each in twins for it in (each.photos, each.masks)}
    unused = []
    for path in dict.fromkeys(map(dirname, folder.images.files)):
        parts = path.split("/")
        if splits_in(path) and used.isdisjoint(
            "/".join(parts[: at + 1]) for at in range(len(parts))
        ):
            unused.append(f"{path}/")
    return [f"{first_few(unused, 4)} has no masks, so it is not used."] if unused else []


def _no_layout(folder: LabelFolder) -> InputError:
    root, hint = folder.root, ""
    labels = [
        it
        for it in folder.files(".json", ".xml", ".txt")
        if not it.lower().endswith(".txt") or folder.has_image(it)
    ]
    if labels:
        hint = (
            f'. If {labels[0]} has polygons or brush strokes, write use = "detection.masks", from '
            "the plugin pipetrain-detection"
        )
    for manifest in (*root.glob("*/.pipetrain-outputs"), *root.glob("*/*/.pipetrain-outputs")):
        if manifest.parent.name.lower() in MASK_FOLDERS:
            hint = f". The masks there are predictions; to train on them, delete {manifest}"
    return InputError(
        f"{root} must hold images/ beside masks/, or train/images/ beside train/masks/, or "
        f"images/train/ and masks/train/, or a labelling tool's export of masks as pictures{hint}",
        option="root",
    )
