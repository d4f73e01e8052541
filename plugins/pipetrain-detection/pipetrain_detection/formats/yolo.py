"""YOLO: a text file for each image, with a class number and a centre and size on each line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from posixpath import basename, dirname

from pipetrain.vision import Subset, read_yolo_settings, splits_in
from pipetrain_detection.formats import yolo_lines
from pipetrain_detection.formats.folder import MAX_BYTES_PER_PHOTO, ExportFolder, by_folder, stem_of
from pipetrain_detection.formats.labels import (
    MAX_BOXES_PER_PHOTO,
    TOO_MANY_BOXES,
    LabelledPhoto,
    Labels,
    parse_length,
)
from pipetrain_detection.formats.pairing import pair_label_files

_LABELS = re.compile(r"(^|/)(labels|labeltxt|obj_[^/]*_data)(/|$)", re.IGNORECASE)
_NUMBERS = re.compile(rb"([\s,;]+-?[0-9.][0-9.e-]{0,30}){4}")
_OTHER_FILES = re.compile(r"_?(classes|labels|labelmap|notes|readme.*|license.*)", re.IGNORECASE)
_LINE = re.compile(r"\S[^\r\n]*")


def label_files(folder: ExportFolder) -> list[str]:
    """Takes every text file of a folder that has any labels, to notice those without photos."""
    found = []
    for parent, files in by_folder(folder.label_files(".txt")).items():
        is_named = _LABELS.search(parent) is not None
        with_image = [file for file in files if _has_image(folder, file)]
        others = [file for file in files if not _has_image(folder, file) and not _is_other(file)]
        candidates = with_image + others if is_named else with_image
        heads = map(folder.head, candidates)
        # Captions lie beside photos too.
        if any(not head.strip() or _NUMBERS.search(head) for head in heads):
            found += with_image
            found += [file for file in others if parent or _NUMBERS.search(folder.head(file))]
    return found


def _has_image(folder: ExportFolder, file: str) -> bool:
    return folder.has_image(file) or bool(folder.uploads(file))


def _is_other(file: str) -> bool:
    """Whether a text file holds class names, a split's list or notes, instead of labels."""
    stem = stem_of(file)
    return bool(_OTHER_FILES.fullmatch(stem) or (splits_in(stem) and not re.search(r"\d$", stem)))


def read(folder: ExportFolder, files: Sequence[str]) -> Labels:
    pairs, candidates = pair_label_files(folder, files), folder.files(".yaml", ".yml", ".data")
    settings = read_yolo_settings(
        folder, pairs, folder.preferred(candidates), folder.options.splits is None
    )
    studio = _label_studio_classes(folder)
    names = settings.names or studio or folder.class_list()
    names = folder.class_names(names or dict(enumerate(folder.options.classes or ())))
    photos = _photos(folder, pairs, settings.subsets)
    is_dota = all("labeltxt" in photo.source.lower().split("/") for photo in photos if photo.source)
    is_yaml = settings.file.lower().endswith((".yaml", ".yml"))
    if is_dota:
        _read_dota(folder, photos)
    else:
        _read_boxes(folder, photos, names, _keypoints(settings.keys), is_yaml or bool(studio))
    return Labels(
        folder.root,
        photos,
        None if is_dota else [*names.values()] or None,
        is_normalized=not is_dota,
        subsets=settings.subsets,
        tool=_tool(files, is_yaml, bool(studio)),
    )


def _tool(files: Sequence[str], has_yaml: bool, is_label_studio: bool) -> str | None:
    if has_yaml:
        return "ultralytics"
    if is_label_studio:
        return "label_studio"
    return "cvat" if any(re.search(r"(^|/)obj_[^/]+_data/", file) for file in files) else None


def _label_studio_classes(folder: ExportFolder) -> dict[int, str]:
    """From notes.json, since Label Studio's classes.txt ignores the classes' ids."""
    for file in folder.files("notes.json"):
        match basename(file) == "notes.json" and folder.json(file):
            case {"info": {"contributor": "Label Studio"}, "categories": list(categories)}:
                entries = (entry for entry in categories if isinstance(entry, dict))
                names = ((entry.get("id"), entry["name"]) for entry in entries if "name" in entry)
                return {key: str(name) for key, name in names if isinstance(key, int)}
    return {}


def _photos(
    folder: ExportFolder, pairs: Mapping[str, str], subsets: Sequence[Subset]
) -> list[LabelledPhoto]:
    """An image without a file has no objects, if others of its folder or subset have files."""
    labelled = set(map(dirname, pairs))
    with_labels = (subset.images for subset in subsets if pairs.keys() & subset.images)
    stated = set(chain.from_iterable(with_labels))
    photos = []
    for image in folder.images.files:
        if pairs.get(image) == "":
            continue
        if image in pairs:
            photos.append(LabelledPhoto(image, location=pairs[image], source=pairs[image]))
        elif dirname(image) in labelled or image in stated:
            folder.faults.remark(image, "Images without a label file are taken to have no objects")
            photos.append(LabelledPhoto(image))
        else:
            folder.faults.remark(image, "Images in folders without any labels are not used")
    return photos


def _keypoints(keys: Mapping[str, object]) -> int | None:
    """How many keypoint numbers follow each box, if the settings say."""
    match keys.get("kpt_shape"):
        case [str(count), str(numbers)]:
            return parse_length(count) * parse_length(numbers)
    return None


def _lines(
    folder: ExportFolder, photos: list[LabelledPhoto]
) -> Iterator[tuple[LabelledPhoto, str, str]]:
    """Each line's photo, location and text. Removes photos with too many boxes from `photos`."""
    kept = []
    for photo in photos:
        text = folder.text(photo.source, MAX_BYTES_PER_PHOTO) if photo.source else ""
        if next(islice(_LINE.finditer(text), MAX_BOXES_PER_PHOTO, None), None):
            folder.faults.add(photo.file, TOO_MANY_BOXES)
            continue
        kept.append(photo)
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                yield photo, f"{photo.source}, line {number}", line
    photos[:] = kept


def _read_boxes(
    folder: ExportFolder,
    photos: list[LabelledPhoto],
    names: Mapping[int, str],
    keypoints: int | None,
    is_stated: bool,
) -> None:
    found = []
    for photo, location, text in _lines(folder, photos):
        try:
            found.append((photo, yolo_lines.parse_line(location, text)))
        except ValueError:
            cause = "is not a class number, a centre's x and y, a width and a height"
            folder.faults.add(location, f"{text[:80]!r} {cause}")
    lines = [line for _, line in found]
    columns = folder.options.yolo_columns or yolo_lines.infer_columns(lines, keypoints, is_stated)
    last = max(names, default=0)
    for photo, line in found:
        if names and line.label not in names:
            cause = f"class {line.label} is unknown; the names go up to {last}"
            folder.faults.add(line.location, cause)
            continue
        try:
            name = names.get(line.label, str(line.label))
            photo.boxes.append(yolo_lines.box_of(line, name, columns))
        except ValueError:
            cause = f"its numbers do not fit yolo_columns: {', '.join(columns)}"
            folder.faults.add(line.location, cause)


def _read_dota(folder: ExportFolder, photos: list[LabelledPhoto]) -> None:
    """The labelTxt/ of DOTA, which Roboflow writes for YOLOv5's oriented boxes."""
    for photo, location, text in _lines(folder, photos):
        try:
            if not text.startswith(("imagesource:", "gsd:")):
                photo.boxes.append(yolo_lines.dota_box(location, text))
        except ValueError:
            folder.faults.add(location, f"{text[:80]!r} is not four corners and a class")
