"""Reads a folder of photos and masks: which go together, in which split, and with which classes."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import dirname
from typing import TYPE_CHECKING, Literal

from pipetrain import InputError
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.label_files.splits import splits_in
from pipetrain.builtin.vision.data.label_files.yolo_settings import YoloSettings, read_yolo_settings
from pipetrain.builtin.vision.data.segmentation.classes import DeclaredClasses
from pipetrain.builtin.vision.data.segmentation.layouts import class_files
from pipetrain.builtin.vision.data.segmentation.layouts.brushes import Brushes, brush_files
from pipetrain.builtin.vision.data.segmentation.layouts.exports import LayoutFinder, MaskSource
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import (
    MASK_FOLDERS,
    MaskPair,
    pair_by_name,
)
from pipetrain.builtin.vision.data.segmentation.layouts.splits import (
    MaskFolder,
    Splits,
    assign_pairs,
    layout_subsets,
)
from pipetrain.builtin.vision.data.segmentation.layouts.version_2 import stored_pairs
from pipetrain.toolkit import Rule, first_few

if TYPE_CHECKING:
    import numpy as np

# CVAT and Ultralytics, which write these, show photos as EXIF rotates them.
_FILES_OF_UPRIGHT_TOOLS = (".yaml", ".yml", "labelmap.txt", "label_colors.txt")
_VOC_PHOTO = re.compile(r"20(0[7-9]|1[0-2])_[0-9]{6}\.png")


@dataclass(frozen=True)
class MaskLayout:
    """`draw` makes a mask from a pair's `source`. `exif` is how the tool showed the photos."""

    pairs: Sequence[MaskPair]
    notes: Sequence[str]
    declared: DeclaredClasses | None = None
    exif: Literal["upright"] | None = None
    draw: "Callable[[bytes], np.ndarray] | None" = None


def find_mask_folder(root: Path) -> MaskFolder | None:
    """None if it has no masks. Raises InputError for an export of masks that lacks its photos."""
    folder = MaskFolder(root, Faults(skip=True))
    return folder if brush_files(folder.images) or _layout_finder(folder).sources() else None


def read_layout(root: Path, splits: Splits, has_classes: bool, faults: Faults) -> MaskLayout:
    """`has_classes` says that the pipeline states the classes, so the export's are not read."""
    # A stored run keeps its photos and splits, and takes no classes from the folder's other files.
    is_old_run = not Rule.MASK_EXPORT_LAYOUTS.applies()
    if is_old_run and root.is_dir() and (found := stored_pairs(root, faults)):
        return MaskLayout(*found)
    return layout_of(MaskFolder(root, faults), splits, has_classes)


def layout_of(folder: MaskFolder, splits: Splits, has_classes: bool) -> MaskLayout:
    """Like `read_layout`, for a folder that is listed already, and never as an old run read it."""
    if brush_files(folder.images):
        return _brush_layout(folder, splits)
    finder = _layout_finder(folder)
    if not (sources := finder.sources()):
        raise _no_layout(folder)
    kind, declared = sources[0].kind, None if has_classes else class_files.read_class_files(folder)
    colors = [color for _, color in declared.colors] if declared else []
    if kind == "cityscapes" and colors and len(set(colors)) == len(colors):
        sources = finder.sources(by_color=True)
    photos = [photo for source in sources for photo in source.photos.paths.values()]
    folder.set_photos(photos, sources if kind == "voc" else ())
    mask_of: dict[str, str] = {}
    for source in sources:
        mask_of |= _pair_source(source, folder.faults)
    settings = _yolo_settings(folder, mask_of, splits is None)
    if not has_classes and declared is None:
        declared = _implied_classes(sources, settings)
    subsets = settings.subsets or layout_subsets(folder, sources, splits is not None)
    unassigned = [MaskPair("", photo, mask) for photo, mask in mask_of.items()]
    pairs = assign_pairs(folder, unassigned, subsets, splits)
    notes = [*_unused_folder_notes(folder, sources), *folder.images.notes]
    is_upright = declared is not None and declared.file.lower().endswith(_FILES_OF_UPRIGHT_TOOLS)
    return MaskLayout(pairs, notes, declared, "upright" if is_upright else None)


def _layout_finder(folder: MaskFolder) -> LayoutFinder:
    # The settings are read again later, so this reading must not add to the faults.
    quiet = copy.copy(folder)
    quiet.faults = Faults(skip=True)
    files = [
        file
        for file in folder.files(".yaml", ".yml")
        if b"masks_dir" in folder.read(file).replace(b"\0", b"")
    ]
    masks_dir = read_yolo_settings(quiet, (), files, needs_splits=False).keys.get("masks_dir")
    return LayoutFinder(folder, masks_dir if isinstance(masks_dir, str) else None)


def _yolo_settings(
    folder: MaskFolder, labelled: Mapping[str, str], needs_splits: bool
) -> YoloSettings:
    try:
        return read_yolo_settings(folder, labelled, folder.files(".yaml", ".yml"), needs_splits)
    except InputError as error:
        if error.option != "labels":
            raise
        raise InputError(f"{str(error).partition(';')[0]}; keep one there", option="root") from None


def _implied_classes(
    sources: Sequence[MaskSource], settings: YoloSettings
) -> DeclaredClasses | None:
    first = sources[0]
    if first.kind == "cityscapes":
        return class_files.CITYSCAPES
    if first.kind == "voc":
        # Many other data sets copy VOC's folders, but not the way it names its photos.
        names = (name for source in sources for name in source.masks.paths)
        return class_files.PASCAL_VOC if all(map(_VOC_PHOTO.fullmatch, names)) else None
    # Without a folder of masks in data.yaml, its names are the classes of boxes.
    if settings.names and (
        "masks_dir" in settings.keys or first.masks.folder.lower().endswith("masks")
    ):
        mapping = settings.keys.get("label_mapping")
        return class_files.ultralytics_classes(settings.file, settings.names, mapping)
    return None


def _pair_source(source: MaskSource, faults: Faults) -> dict[str, str]:
    mask_of = pair_by_name(source.photos, source.masks, faults)
    subfolders = {
        photo: name.partition("/")[0] if "/" in name else ""
        for name, photo in source.photos.paths.items()
    }
    labelled = {subfolders[photo] for photo in mask_of}
    for photo, subfolder in subfolders.items():
        if photo in mask_of:
            continue
        if source.has_unlabelled or (
            subfolder not in labelled and splits_in(subfolder) - {"train"}
        ):
            faults.remark(photo, "Photos without a mask are not used")
        else:
            faults.add(photo, f"{source.masks.display_name} has no mask of that name")
    return mask_of


def _brush_layout(folder: MaskFolder, splits: Splits) -> MaskLayout:
    brushes = Brushes(folder)
    folder.set_photos(brushes.photos.files)
    for photo in brushes.photos.files:
        if photo not in brushes.sources:
            folder.faults.remark(photo, "Photos without a mask are not used")
    pairs = [MaskPair("", photo, *mask) for photo, mask in brushes.sources.items()]
    pairs = assign_pairs(folder, pairs, (), splits)
    declared = DeclaredClasses("Label Studio's files", brushes.classes)
    # A browser shows photos as EXIF rotates them.
    return MaskLayout(pairs, folder.images.notes, declared, "upright", brushes.draw)


def _unused_folder_notes(folder: LabelFolder, sources: Sequence[MaskSource]) -> list[str]:
    used = {images.folder for source in sources for images in (source.photos, source.masks)}
    unused = []
    for path in dict.fromkeys(map(dirname, folder.images.files)):
        parts = path.split("/")
        if splits_in(path) and used.isdisjoint(
            "/".join(parts[: depth + 1]) for depth in range(len(parts))
        ):
            unused.append(f"{path}/")
    return [f"{first_few(unused, 4)} has no masks, so it is not used."] if unused else []


def _no_layout(folder: LabelFolder) -> InputError:
    root, hint = folder.root, ""
    labels = [
        file
        for file in folder.files(".json", ".xml", ".txt")
        if not file.lower().endswith(".txt") or folder.has_image(file)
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
