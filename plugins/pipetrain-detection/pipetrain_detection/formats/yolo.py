"""YOLO: a text file for each image, with a class number and a centre and size on each line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from pipetrain.vision import Subset, read_yolo_settings, splits_in
from pipetrain_detection.formats import yolo_lines
from pipetrain_detection.formats.folder import (
    MOST_BYTES_FOR_A_PHOTO,
    Folder,
    by_folder,
    name_of,
    parent_of,
    stem_of,
)
from pipetrain_detection.formats.labels import (
    MOST_BOXES_IN_A_PHOTO,
    TOO_MANY_BOXES,
    Labelled,
    Labels,
    side,
)
from pipetrain_detection.formats.pairing import paired

_LABELS = re.compile(r"(^|/)(labels|labeltxt|obj_[^/]*_data)(/|$)", re.IGNORECASE)
_NUMBERS = re.compile(rb"([\s,;]+-?[0-9.][0-9.e-]{0,30}){4}")
_OTHER_FILES = re.compile(r"_?(classes|labels|labelmap|notes|readme.*|license.*)", re.IGNORECASE)
_LINE = re.compile(r"\S[^\r\n]*")


def label_files(folder: Folder) -> list[str]:
    """All of a folder that has any, so that those without a photo are noticed."""
    found = []
    for parent, files in by_folder(folder.label_files(".txt")).items():
        is_named = _LABELS.search(parent) is not None
        own = [it for it in files if _has_image(folder, it)]
        others = [it for it in files if not _has_image(folder, it) and not _is_other(it)]
        heads = (folder.head(file) for file in (own + others if is_named else own))
        # Captions lie beside photos too.
        if any(not head.strip() or _NUMBERS.search(head) for head in heads):
            found += own + [it for it in others if parent or _NUMBERS.search(folder.head(it))]
    return found


def _has_image(folder: Folder, file: str) -> bool:
    return folder.has_image(file) or bool(folder.uploads(file))


def _is_other(file: str) -> bool:
    """A list of classes or of a split's photos, or notes."""
    stem = stem_of(file)
    return bool(_OTHER_FILES.fullmatch(stem) or (splits_in(stem) and not re.search(r"\d$", stem)))


def read(folder: Folder, files: Sequence[str]) -> Labels:
    pairs, candidates = paired(folder, files), folder.files(".yaml", ".yml", ".data")
    settings = read_yolo_settings(
        folder, pairs, folder.preferred(candidates), folder.options.splits is None
    )
    studio = _label_studio_classes(folder)
    names = settings.names or studio or folder.class_list()
    names = folder.class_names(names or dict(enumerate(folder.options.classes or ())))
    photos = _photos(folder, pairs, settings.subsets)
    is_dota = all("labeltxt" in it.source.lower().split("/") for it in photos if it.source)
    is_yaml = settings.file.lower().endswith((".yaml", ".yml"))
    if is_dota:
        _read_dota(folder, photos)
    else:
        _read_boxes(folder, photos, names, _keypoints(settings.keys), is_yaml or bool(studio))
    return Labels(
        folder.root,
        photos,
        None if is_dota else [*names.values()] or None,
        are_shares=not is_dota,
        subsets=settings.subsets,
        tool=_tool(files, is_yaml, bool(studio)),
    )


def _tool(files: Sequence[str], has_yaml: bool, is_label_studio: bool) -> str | None:
    if has_yaml:
        return "ultralytics"
    if is_label_studio:
        return "label_studio"
    return "cvat" if any(re.search(r"(^|/)obj_[^/]+_data/", file) for file in files) else None


def _label_studio_classes(folder: Folder) -> dict[int, str]:
    """Its classes.txt is out of order where classes were given numbers."""
    for file in folder.files("notes.json"):
        match name_of(file) == "notes.json" and folder.json(file):
            case {"info": {"contributor": "Label Studio"}, "categories": list(categories)}:
                listed = (it for it in categories if isinstance(it, dict) and "name" in it)
                return {it["id"]: str(it["name"]) for it in listed if isinstance(it.get("id"), int)}
    return {}


def _photos(folder: Folder, pairs: Mapping[str, str], subsets: Sequence[Subset]) -> list[Labelled]:
    """An image without a file has no objects, if others of its folder or subset have files."""
    labelled = set(map(parent_of, pairs))
    stated = {it for each in subsets if pairs.keys() & each.images for it in each.images}
    photos = []
    for image in folder.images.files:
        if pairs.get(image) == "":
            continue
        if image in pairs:
            photos.append(Labelled(image, None, place=pairs[image], source=pairs[image]))
        elif parent_of(image) in labelled or image in stated:
            folder.faults.remark(image, "Images without a label file are taken to have no objects")
            photos.append(Labelled(image, None))
        else:
            folder.faults.remark(image, "Images in folders without any labels are not used")
    return photos


def _keypoints(keys: Mapping[str, object]) -> int | None:
    """How many numbers follow each box."""
    match keys.get("kpt_shape"):
        case [str(count), str(numbers)]:
            return side(count) * side(numbers)
    return None


def _lines(folder: Folder, photos: list[Labelled]) -> Iterator[tuple[Labelled, str, str]]:
    """Each line's photo, place and text. A photo with too many is taken out of `photos`."""
    kept = []
    for photo in photos:
        text = folder.text(photo.source, MOST_BYTES_FOR_A_PHOTO) if photo.source else ""
        if next(islice(_LINE.finditer(text), MOST_BOXES_IN_A_PHOTO, None), None):
            folder.faults.add(photo.file, TOO_MANY_BOXES)
            continue
        kept.append(photo)
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                yield photo, f"{photo.source}, line {number}", line
    photos[:] = kept


def _read_boxes(
    folder: Folder,
    photos: list[Labelled],
    names: Mapping[int, str],
    keypoints: int | None,
    is_stated: bool,
) -> None:
    found = []
    for photo, place, text in _lines(folder, photos):
        try:
            found.append((photo, yolo_lines.parsed(place, text)))
        except ValueError:
            cause = "is not a class number, a centre's x and y, a width and a height"
            folder.faults.add(place, f"{text[:80]!r} {cause}")
    columns = folder.options.yolo_columns or yolo_lines.columns_of(
        [line for _, line in found], keypoints, is_stated
    )
    last = max(names, default=0)
    for photo, line in found:
        if names and line.label not in names:
            folder.faults.add(
                line.place, f"class {line.label} is unknown; the names go up to {last}"
            )
            continue
        try:
            name = names.get(line.label, str(line.label))
            photo.boxes.append(yolo_lines.box_of(line, name, columns))
        except ValueError:
            folder.faults.add(
                line.place, f"its numbers do not fit yolo_columns: {', '.join(columns)}"
            )


def _read_dota(folder: Folder, photos: list[Labelled]) -> None:
    """The labelTxt/ of DOTA, which Roboflow writes for YOLOv5's oriented boxes."""
    for photo, place, text in _lines(folder, photos):
        try:
            if not text.startswith(("imagesource:", "gsd:")):
                photo.boxes.append(yolo_lines.dota_box(place, text))
        except ValueError:
            folder.faults.add(place, f"{text[:80]!r} is not four corners and a class")
