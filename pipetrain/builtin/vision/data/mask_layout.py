"""Reads a folder of photos and masks: which go together, in which split, and with which classes."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename, dirname, join
from typing import TYPE_CHECKING, Literal

from pipetrain import InputError
from pipetrain.builtin.shared import SPLIT_OF, first_few
from pipetrain.builtin.shared.image_files import SUFFIXES
from pipetrain.builtin.vision.data.faults import Faults
from pipetrain.builtin.vision.data.image_index import ImageIndex
from pipetrain.builtin.vision.data.label_folder import LabelFolder
from pipetrain.builtin.vision.data.mask_brushes import Brushes, brush_files
from pipetrain.builtin.vision.data.mask_class_files import (
    CITYSCAPES,
    PASCAL_VOC,
    declared_in,
    of_ultralytics,
)
from pipetrain.builtin.vision.data.mask_classes import Declared
from pipetrain.builtin.vision.data.mask_exports import Finder, Twins
from pipetrain.builtin.vision.data.mask_layout_2 import stored_pairs
from pipetrain.builtin.vision.data.mask_pairs import MASK_FOLDERS, Pair, paired
from pipetrain.builtin.vision.data.photo_splits import (
    Subset,
    assign_splits,
    listed_images,
    splits_in,
)
from pipetrain.builtin.vision.data.yolo_settings import YoloSettings, read_yolo_settings
from pipetrain.toolkit import reading_version

if TYPE_CHECKING:
    import numpy as np

Splits = Mapping[str, str | Sequence[str]] | None

_SPLITS = ("train", "valid", "test")
_VOC_PHOTO = re.compile(r"20(0[7-9]|1[0-2])_[0-9]{6}\.png")
_BEFORE_NUMBERS = re.compile(r"(\S+)( [0-9]+)+$")
_FIRST_COLUMN = re.compile(rf'(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))["\s,;]', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """`draw` makes a mask of a pair's `source`. `exif` is how the tool shows photos, if known."""

    pairs: Sequence[Pair]
    notes: Sequence[str]
    declared: Declared | None = None
    exif: Literal["upright"] | None = None
    draw: "Callable[[bytes], np.ndarray] | None" = None


class _Folder(LabelFolder):
    """A split's list names photos here, and never the masks, which have the same names."""

    def __init__(self, root: Path, faults: Faults) -> None:
        super().__init__(root, faults)
        self.set_photos(self.images.files)

    def set_photos(self, photos: Sequence[str], years: Iterable[Twins] = ()) -> None:
        self._photos = ImageIndex.of(photos)
        self._years = {
            f"{dirname(it.photos.folder)}/imagesets/".lstrip("/").lower(): it.photos for it in years
        }
        self._indexes = {lists: ImageIndex.of(list(it.paths)) for lists, it in self._years.items()}

    def image(
        self, name: str, near: Iterable[str] = (), prefer: Callable[[str], bool] = bool
    ) -> str:
        name, near = self._first_column(name), list(near)
        for lists, photos in self._years.items():
            if any(f"{it}/".lower().startswith(lists) for it in near):
                return photos.paths[self._indexes[lists].find(name)]
        for folder in near:
            with suppress(LookupError):
                if (path := self._photos.find(f"{folder}/{name}")).startswith(f"{folder}/"):
                    return path
        return self._photos.find(name, prefer)

    def has_image(self, file: str) -> bool:
        return super().has_image(self._first_column(file))

    def _first_column(self, line: str) -> str:
        """CamVid's lists have the mask after the photo, and Oxford's pets their class numbers."""
        found = _FIRST_COLUMN.match(line[:4096])
        if not found and not super().has_image(line):
            found = _BEFORE_NUMBERS.match(line[:4096])
        return found[1] if found else line

    def files(self, *suffixes: str) -> list[str]:
        """Pascal VOC has lists for its other tasks too."""
        return [
            it for it in super().files(*suffixes) if not it.lower().startswith(tuple(self._years))
        ]


def has_masks(root: Path) -> bool:
    """It raises InputError for an export of masks that lacks its photos."""
    folder = _Folder(root, Faults(skip=True))
    return bool(brush_files(folder.images) or _finder(folder).twins())


def read_layout(root: Path, splits: Splits, has_classes: bool, faults: Faults) -> Layout:
    """If the pipeline `has_classes`, the export's own are not read."""
    # A stored run keeps its photos and splits, and takes no classes from the folder's other files.
    if (
        reading_version() < 3
        and root.is_dir()
        and splits is None
        and (found := stored_pairs(root, faults))
    ):
        return Layout(*found)
    folder = _Folder(root, faults)
    if brush_files(folder.images):
        return _of_brushes(folder, splits)
    finder = _finder(folder)
    if not (twins := finder.twins()):
        raise _no_layout(folder)
    kind, declared = twins[0].kind, None if has_classes else declared_in(folder)
    if (
        kind == "cityscapes"
        and declared
        and len({it for _, it in declared.colours}) == len(declared.colours) > 0
    ):
        twins = finder.twins(by_colour=True)
    folder.set_photos(
        [it for each in twins for it in each.photos.paths.values()], twins if kind == "voc" else ()
    )
    mask_of = {photo: mask for each in twins for photo, mask in _paired(each, faults).items()}
    settings = _settings(folder, mask_of, splits is None)
    if not has_classes and declared is None:
        declared = _implied_classes(twins, settings)
    subsets = settings.subsets or _subsets(folder, twins, splits is not None)
    pairs = _in_splits(folder, [Pair("", *it) for it in mask_of.items()], subsets, splits)
    notes = [*_about_unused(folder, twins), *folder.images.notes]
    # CVAT and Ultralytics show photos as EXIF turns them.
    is_upright = declared is not None and declared.file.lower().endswith(
        (".yaml", ".yml", "labelmap.txt", "label_colors.txt")
    )
    return Layout(pairs, notes, declared, "upright" if is_upright else None)


def _finder(folder: _Folder) -> Finder:
    apart = copy.copy(folder)
    apart.faults = Faults(skip=True)
    files = [
        it
        for it in folder.files(".yaml", ".yml")
        if b"masks_dir" in folder.read(it).replace(b"\0", b"")
    ]
    masks_dir = read_yolo_settings(apart, (), files, needs_splits=False).keys.get("masks_dir")
    return Finder(folder, masks_dir if isinstance(masks_dir, str) else None)


def _settings(folder: _Folder, labelled: Mapping[str, str], needs_splits: bool) -> YoloSettings:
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


def _subsets(folder: _Folder, twins: Sequence[Twins], are_placed: bool) -> list[Subset]:
    """Those that the layout has, whatever their names. Folders that name a split need none."""
    groups: dict[str, list[str]] = {}
    for each in twins:
        if each.kind == "voc":
            continue
        for name, photo in each.photos.paths.items():
            group = (
                name.partition("/")[0]
                if each.kind == "cityscapes" and "/" in name
                else each.photos.folder
            )
            groups.setdefault("." if each.kind == "beside" else group, []).append(photo)
    if groups:
        return (
            []
            if any(map(splits_in, groups)) and not are_placed
            else [Subset(*it) for it in groups.items()]
        )
    subsets = []
    for each in twins:
        lists = join(dirname(each.photos.folder), "ImageSets")
        # Main also has a list for each class, such as cat_train.txt.
        main = [
            it
            for it in folder.at(f"{lists}/Main")
            if not re.search(r"\s-?[01]\s*$", folder.head(it).decode("latin-1").partition("\n")[0])
        ]
        loose = [it for it in folder.at(lists) if it.count("/") == lists.count("/") + 1]
        for file in next(
            filter(None, map(_texts, (folder.at(f"{lists}/Segmentation"), loose, main))), []
        ):
            subsets.append(Subset(basename(file)[:-4], listed_images(folder, file), file))
    return subsets


def _texts(files: Sequence[str]) -> list[str]:
    return [file for file in files if file.lower().endswith(".txt")]


def _in_splits(
    folder: _Folder, pairs: Sequence[Pair], subsets: Sequence[Subset], splits: Splits
) -> list[Pair]:
    if not pairs:
        raise InputError(" ".join(["no photo has a mask.", *folder.faults.notes()]), option="root")
    places = splits and {key: [it] if isinstance(it, str) else it for key, it in splits.items()}
    split_of = assign_splits(folder, [(it.photo, it.mask) for it in pairs], subsets, places)
    placed = [
        it._replace(split=split_of[it.photo, it.mask])
        for it in pairs
        if (it.photo, it.mask) in split_of
    ]
    is_stated = splits is not None or any(splits_in(subset.name) for subset in subsets)
    if not is_stated and all(pair.split == "train" for pair in placed):
        _require_no_other_lists(folder)
    order = {file: at for at, file in enumerate(folder.images.files)}
    return sorted(placed, key=lambda pair: (_SPLITS.index(pair.split), order[pair.photo]))


def _require_no_other_lists(folder: LabelFolder) -> None:
    """Tables of splits have no one form, and what they hold out must not be trained on."""
    for file in folder.files(".csv", ".tsv", ".json", ".lst", ".list", ".yaml", ".yml"):
        words = re.findall(r"[^\s,;:\"'\[\]{}/\\]+", folder.head(file).decode("utf-8", "ignore"))
        told = (word for word in words if word.lower() in SPLIT_OF)
        splits = {it for name in (basename(file), *told) for it in splits_in(name)}
        if (splits - {"train"} or "split" in basename(file).lower()) and any(
            map(folder.has_image, words)
        ):
            raise InputError(
                f"{file} seems to hold some photos out, in a form that is not read; list each "
                'split\'s photos in train.txt and val.txt, or set splits = { train = "." } to '
                "train on all",
                option="splits",
            )


def _of_brushes(folder: _Folder, splits: Splits) -> Layout:
    brushes = Brushes(folder)
    folder.set_photos(brushes.photos.files)
    for photo in brushes.photos.files:
        if photo not in brushes.sources:
            folder.faults.remark(photo, "Photos without a mask are not used")
    pairs = [Pair("", photo, *mask) for photo, mask in brushes.sources.items()]
    declared = Declared("Label Studio's files", brushes.classes)
    # A browser shows photos as EXIF turns them.
    return Layout(
        _in_splits(folder, pairs, (), splits),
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
