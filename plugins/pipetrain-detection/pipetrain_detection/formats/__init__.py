"""Tells which format a folder's labels are in, and reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pipetrain import InputError
from pipetrain.vision import Faults, assign_splits
from pipetrain_detection.formats import coco, cvat, label_studio, version_2, voc, yolo, yolo_keras
from pipetrain_detection.formats.folder import Folder, few, stem_of
from pipetrain_detection.formats.labels import Labelled, Labels, shown
from pipetrain_detection.options import LabelOptions, each_of
from pipetrain_detection.rules import DetectionRule

_FORMATS = {
    "yolo": yolo,
    "coco": coco,
    "voc": voc,
    "cvat": cvat,
    "label_studio": label_studio,
    "yolo_keras": yolo_keras,
}


def survey(root: Path, options: Mapping[str, Any]) -> Labels | None:
    """For a starter, with its data's `options`: the labels, or None if there are none.

    It raises InputError where they could mean two things. Faults are left for the run to name.
    """
    if not root.is_dir():
        return None
    own = {it.name: options[it.name] for it in fields(LabelOptions) if it.name in options}
    folder = Folder(root, Faults(skip=True), LabelOptions(**own))
    if not (folder.images.files and any(each.label_files(folder) for each in _FORMATS.values())):
        return None
    return replace(_read(folder), options=folder.options)


def read_labels(root: Path, options: LabelOptions, faults: Faults) -> Labels:
    """Each photo comes once, with its split, in order of name, which all formats share."""
    folder = Folder(root, faults, options)
    # A stored run keeps the photos, boxes and splits that it began with.
    stored = None if DetectionRule.TOOL_EXPORTS.applies() else version_2.read(folder)
    labels = stored or _read(folder)
    labels.notes, labels.options = [*labels.notes, *folder.images.notes], options
    return labels


def _read(folder: Folder) -> Labels:
    root, format = folder.root, folder.options.format
    tried = [format] if format else list(_FORMATS)
    found = {name: files for name in tried if (files := _FORMATS[name].label_files(folder))}
    if not folder.images.files:
        raise InputError(
            f"{root} has no photos; export the labels with their images, or copy those into it",
            option="root",
        )
    if not found:
        raise InputError(
            f"{root} has no labels{f' in the format {format}' if format else ''}; YOLO has a .txt "
            "file for each image and Pascal VOC an .xml file, COCO and Label Studio have a .json, "
            "and CVAT one .xml",
            option="labels" if folder.options.labels else "root",
        )
    if len(found) > 1:
        examples = ", and ".join(f'"{name}", as in {files[0]}' for name, files in found.items())
        raise InputError(
            f"{root} has labels in several formats: {examples}; choose one", option="format"
        )
    ((name, files),) = found.items()
    labels: Labels = _FORMATS[name].read(folder, files)
    each_photo = _in_splits(folder, labels).values()
    labels.photos = [photo for entries in each_photo if (photo := _one_of(folder, entries))]
    labels.photos.sort(key=lambda it: (stem_of(it.file), it.file))
    _name_namesakes(folder, labels)
    return labels


def _in_splits(folder: Folder, labels: Labels) -> dict[str, list[Labelled]]:
    """The entries of each photo that is used."""
    stated = folder.options.splits
    places = None if stated is None else {str(key): each_of(it) for key, it in stated.items()}
    entries = [(photo.file, photo.source) for photo in labels.photos]
    splits = assign_splits(folder, entries, labels.subsets, places)
    has_boxes = {splits.get((it.file, it.source)) for it in labels.photos if it.boxes}
    found: dict[str, list[Labelled]] = {}
    for photo in labels.photos:
        photo.split = splits.get((photo.file, photo.source))
        if photo.split == "train" or (photo.split and photo.split in has_boxes):
            found.setdefault(photo.file, []).append(photo)
        elif photo.split:
            # A competition's test photos come without their labels.
            heading = f"No image in {photo.split} has a box, so none is used"
            folder.faults.remark(photo.file, heading)
    return found


def _one_of(folder: Folder, entries: Sequence[Labelled]) -> Labelled | None:
    """Of the entries for one photo. Those of several people come with the latest first."""
    first, wanted = entries[0], folder.options.annotator
    if len(entries) == 1 or len(set(map(_drawn, entries))) == 1:
        return first
    if other := next((it for it in entries if it.source != first.source), None):
        raise InputError(
            f"{first.file} has two sets of labels, in {first.source} and {other.source}; name the "
            f'files to read, as in labels = ["{first.source}"]',
            option="labels",
        )
    if first.annotator is None:
        cause = f"{first.file} has labels already, in {shown(first.place)}"
        folder.faults.add(shown(entries[1].place), cause)
        return None
    for entry in entries:
        if wanted == "latest" or str(wanted) in (entry.annotator or ()):
            return entry
    known = [name for entry in entries for name in entry.annotator or ()]
    raise InputError(
        f"{first.file} was labelled {len(entries)} times in {first.source}; say whose labels "
        f'count, with annotator = "latest"{f" or one of {few(known)}" if known else ""}',
        option="annotator",
    )


def _drawn(photo: Labelled) -> frozenset[str]:
    return frozenset(repr(box._replace(place="")) for box in photo.boxes)


def _name_namesakes(folder: Folder, labels: Labels) -> None:
    """Classes that share a name get it back if just one has boxes, or if they are to merge."""
    if not folder.namesakes:
        return
    in_use: dict[str, list[str]] = {}
    for name in sorted({box.name for photo in labels.photos for box in photo.boxes}):
        if name in folder.namesakes:
            in_use.setdefault(folder.namesakes[name], []).append(name)
    clashes = {shared: names for shared, names in in_use.items() if len(names) > 1}
    if clashes and folder.options.namesakes is None:
        raise InputError(
            f"the classes {few(next(iter(clashes.values())))} have one name and different ids; "
            'set namesakes = "merge" to make one class of them, or "apart"',
            option="namesakes",
        )
    apart = clashes if folder.options.namesakes == "apart" else {}
    shared = {own: name for own, name in folder.namesakes.items() if name not in apart}
    for photo in labels.photos:
        photo.boxes = [it._replace(name=shared.get(it.name, it.name)) for it in photo.boxes]
    labels.declared = {shared.get(name, name) for name in labels.declared or ()}
