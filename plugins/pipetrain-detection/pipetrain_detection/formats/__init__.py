"""Tells which format a folder's labels are in, and reads them."""

from collections.abc import Sequence
from pathlib import Path

from pipetrain import InputError
from pipetrain.vision import Faults
from pipetrain_detection.formats import coco, voc, yolo
from pipetrain_detection.formats.labels import Folder, Labels

_FORMATS = {"yolo": yolo, "coco": coco, "voc": voc}


def has_labels(root: Path) -> bool:
    folder = Folder(root, Faults(skip=True))
    return bool(folder.stems) and any(each.label_files(folder) for each in _FORMATS.values())


def read_labels(
    root: Path, format: str | None, classes: Sequence[str] | None, faults: Faults
) -> Labels:
    folder = Folder(root, faults)
    tried = [format] if format else list(_FORMATS)
    found = {name: files for name in tried if (files := _FORMATS[name].label_files(folder))}
    if not found:
        raise InputError(
            f"{root} has no labels{f' in the format {format}' if format else ''}; YOLO has a .txt "
            "file for each image, Pascal VOC an .xml file, and COCO a .json for each split",
            option="root",
        )
    if len(found) > 1:
        examples = ", and ".join(f'"{name}", as in {files[0]}' for name, files in found.items())
        raise InputError(
            f"{root} has labels in several formats: {examples}; choose one", option="format"
        )
    ((name, files),) = found.items()
    labels: Labels = _FORMATS[name].read(folder, files, classes)
    labels.notes = [*labels.notes, *folder.images.notes]
    return labels
