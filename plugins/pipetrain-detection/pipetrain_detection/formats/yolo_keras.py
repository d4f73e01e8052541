"""Roboflow's YOLO v3 Keras and v4 PyTorch: a line for each image, with x1,y1,x2,y2,class boxes."""

import re
from collections.abc import Sequence
from posixpath import basename, dirname

from pipetrain_detection.formats.folder import ExportFolder
from pipetrain_detection.formats.labels import (
    Box,
    LabelledPhoto,
    Labels,
    parse_number,
    subsets_of,
)


def label_files(folder: ExportFolder) -> list[str]:
    files = folder.label_files(".txt")
    return [file for file in files if basename(file).lower() == "_annotations.txt"]


def read(folder: ExportFolder, files: Sequence[str]) -> Labels:
    stated = dict(enumerate(folder.options.classes or ()))
    names = folder.class_names(folder.class_list(folder.files("_classes.txt")) or stated)
    photos = []
    for file in files:
        for location, line in folder.lines(file):
            name, *words = re.split(r"\s(?=[-0-9.]+,)", line)
            try:
                image = folder.image(name, [dirname(file)])
                boxes = [_box(word, names, location) for word in words]
            except LookupError as error:
                folder.faults.add(location, str(error))
            except ValueError:
                folder.faults.add(location, "each box must be x1,y1,x2,y2 and a known class number")
            else:
                photos.append(LabelledPhoto(image, boxes, location=location, source=file))
    return Labels(folder.root, photos, [*names.values()] or None, subsets=subsets_of(photos))


def _box(word: str, names: dict[int, str], location: str) -> Box:
    x1, y1, x2, y2, value = map(parse_number, word.split(","))
    if (label := int(value)) != value or (names and label not in names):
        raise ValueError
    return Box(names.get(label, str(label)), (x1, y1, x2, y2), location)
