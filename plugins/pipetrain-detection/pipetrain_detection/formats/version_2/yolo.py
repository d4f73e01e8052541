"""YOLO: a text file for each image, with a class number and a centre and size on each line."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml

from pipetrain import InputError
from pipetrain.vision import split_named
from pipetrain_detection.formats.folder import ExportFolder, stem_of
from pipetrain_detection.formats.labels import Box, LabelledPhoto, Labels
from pipetrain_detection.formats.version_2.names import class_list, folder_split, stems


def label_files(folder: ExportFolder) -> list[str]:
    known = stems(folder)
    return [file for file in folder.files(".txt") if stem_of(file).casefold() in known]


def read(folder: ExportFolder, files: Sequence[str], classes: Sequence[str] | None) -> Labels:
    settings = _settings(folder)
    names = _names(settings) or dict(enumerate(class_list(folder) or classes or ()))
    splits = _stated_splits(folder, settings)
    unclaimed = {file.casefold(): file for file in folder.files(".txt")}
    texts, photos = dict(unclaimed), []
    for image in folder.images.files:
        photo = LabelledPhoto(image, split=splits.get(image) if splits else folder_split(image))
        beside = str(PurePosixPath(image).with_suffix(".txt")).casefold()
        # Labels may lie in a parallel tree, with the last images/ replaced by labels/.
        apart = re.sub(r"^(.*/)?images/", r"\1labels/", beside)
        if (file := texts.get(apart) or texts.get(beside)) is not None:
            unclaimed.pop(file.casefold(), None)
            photo.location = file
            photo.boxes = _boxes(folder, file, names, "kpt_shape" in settings)
        photos.append(photo)
    labelled = {file.rpartition("/")[0] for file in files} - {""}
    for file in unclaimed.values():
        is_label = file.rpartition("/")[0] in labelled
        if is_label and stem_of(file).lower() not in ("classes", "labels", "readme"):
            folder.faults.add(file, "it has no image")
    return Labels(folder.root, _with_labels(photos, folder), [*names.values()] or None, True)


def _with_labels(photos: list[LabelledPhoto], folder: ExportFolder) -> list[LabelledPhoto]:
    """In YOLO, an image without a file has no objects. A folder without any is not labelled."""
    labelled = {PurePosixPath(photo.file).parent for photo in photos if photo.location}
    kept = []
    for photo in photos:
        if PurePosixPath(photo.file).parent not in labelled:
            folder.faults.remark(photo.file, "Images in folders without any labels are not used")
            continue
        if not photo.location:
            folder.faults.remark(
                photo.file, "Images without a label file are taken to have no objects"
            )
        kept.append(photo)
    return kept


def _settings(folder: ExportFolder) -> Mapping[str, Any]:
    """What data.yaml holds, under whichever name."""
    for file in sorted(
        folder.files(".yaml", ".yml"), key=lambda file: (file.count("/"), stem_of(file) != "data")
    ):
        try:
            found = yaml.safe_load(folder.read(file))
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{folder.root / file} is not valid YAML: {error}") from None
        if isinstance(found, dict) and "names" in found:
            # Read as text, a class named "no" or "007" keeps its name.
            return dict(yaml.load(folder.read(file), yaml.BaseLoader))
    return {}


def _names(settings: Mapping[str, Any]) -> dict[int, str]:
    names = settings.get("names", [])
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    found = {
        int(key): name for key, name in pairs if str(key).isdecimal() and isinstance(name, str)
    }
    if len(found) != len(names) or isinstance(names, str):
        raise InputError("`names` in the YAML file must list the classes, or number them from 0")
    return found


def _stated_splits(folder: ExportFolder, settings: Mapping[str, Any]) -> dict[str, str]:
    """The split of each image, by the folders or the lists of files that the YAML file names."""
    splits: dict[str, str] = {}
    for key in sorted(filter(split_named, settings), key=lambda key: split_named(key) != "train"):
        places = settings[key] if isinstance(settings[key], list) else [settings[key]]
        for path in filter(None, places):
            for image in _images_at(folder, str(path)):
                split = str(split_named(key))
                if splits.setdefault(image, split) != split:
                    folder.faults.remark(image, "Images that are in two splits stay in the first")
    return splits if "train" in splits.values() else {}


def _images_at(folder: ExportFolder, stated: str) -> list[str]:
    """Such paths often start on another machine, so their first folders may be dropped."""
    parts = [part for part in stated.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    lists = folder.files(".txt")
    for start in range(len(parts)):
        path = "/".join(parts[start:])
        if path in lists:
            images = []
            for where, line in folder.lines(path):
                try:
                    images.append(folder.images.find(line))
                except LookupError as error:
                    folder.faults.add(where, str(error))
            return images
        # One named images alone would hold the other splits too.
        images = [file for file in folder.images.files if file.startswith(f"{path}/")]
        if images and (start == 0 or path != "images"):
            return images
    return []


def _boxes(
    folder: ExportFolder, file: str, names: Mapping[int, str], has_keypoints: bool
) -> list[Box]:
    boxes = []
    for location, line in folder.lines(file):
        try:
            number, corners = _parsed(line, has_keypoints)
        except ValueError:
            cause = f"{line!r:.80} is not a class number, a centre's x and y, a width and a height"
            folder.faults.add(location, cause)
            continue
        if names and number not in names:
            folder.faults.add(
                location, f"class {number} is unknown; the names go up to {max(names)}"
            )
        else:
            boxes.append(Box(names.get(number, str(number)), corners, location))
    return boxes


def _parsed(line: str, has_keypoints: bool) -> tuple[int, tuple[float, ...]]:
    words = line.replace(";", " ").split()
    # Between spaces, a comma is a decimal mark.
    words = (
        line.split(",")
        if len(words) == 1
        else [word.rstrip(",").replace(",", ".") for word in words]
    )
    number, *values = map(float, words)
    if not (number.is_integer() and number >= 0 and all(map(math.isfinite, values))):
        raise ValueError
    if len(values) >= 6 and len(values) % 2 == 0 and not has_keypoints:  # An outline's points.
        xs, ys = values[::2], values[1::2]
        return int(number), (min(xs), min(ys), max(xs), max(ys))
    x, y, width, height = values[:4] if has_keypoints else values
    return int(number), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
