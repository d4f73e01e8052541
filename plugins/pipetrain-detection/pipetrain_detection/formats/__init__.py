"""Detects the format of a folder's labels, and reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pipetrain import InputError
from pipetrain.vision import Faults, assign_splits
from pipetrain_detection.formats import coco, cvat, label_studio, version_2, voc, yolo, yolo_keras
from pipetrain_detection.formats.folder import ExportFolder, quoted, stem_of
from pipetrain_detection.formats.labels import LabelledPhoto, Labels
from pipetrain_detection.options import LabelOptions, as_list
from pipetrain_detection.rules import DetectionRule

_FORMATS = {
    "yolo": yolo,
    "coco": coco,
    "voc": voc,
    "cvat": cvat,
    "label_studio": label_studio,
    "yolo_keras": yolo_keras,
}


def preview_labels(root: Path, options: Mapping[str, Any]) -> Labels | None:
    """Reads the labels for a starter, with the `options` of [data]. None if there are none.

    Raises InputError where the labels are ambiguous. Faults are left for the run to report.
    """
    names = {field.name for field in fields(LabelOptions)} & options.keys()
    label_options = LabelOptions(**{name: options[name] for name in names})
    folder = ExportFolder(root, Faults(skip=True), label_options)
    if not folder.images.files:
        return None
    found = _label_files(folder, label_options.format)
    # Labels in another format than the stated one are an error, which _read reports.
    if not found and not (label_options.format and _label_files(folder, None)):
        return None
    return replace(_read(folder, found), options=label_options)


def read_labels(root: Path, options: LabelOptions, faults: Faults) -> Labels:
    """Each photo appears once, with its split. All formats sort the photos by name."""
    folder = ExportFolder(root, faults, options)
    # A stored run keeps the photos, boxes and splits that it began with.
    stored = None if DetectionRule.TOOL_EXPORTS.applies() else version_2.read(folder)
    labels = stored or _read(folder, _label_files(folder, options.format))
    labels.notes, labels.options = [*labels.notes, *folder.images.notes], options
    return labels


def _label_files(folder: ExportFolder, format: str | None) -> dict[str, list[str]]:
    """The folder's label files by their format, in the given format or in all."""
    tried = [format] if format else _FORMATS
    return {name: files for name in tried if (files := _FORMATS[name].label_files(folder))}


def _read(folder: ExportFolder, found: Mapping[str, list[str]]) -> Labels:
    root, format = folder.root, folder.options.format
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
    by_photo = _assign_splits(folder, labels).values()
    labels.photos = [photo for entries in by_photo if (photo := _choose_entry(folder, entries))]
    labels.photos.sort(key=lambda photo: (stem_of(photo.file), photo.file))
    _resolve_namesakes(folder, labels)
    return labels


def _assign_splits(folder: ExportFolder, labels: Labels) -> dict[str, list[LabelledPhoto]]:
    """Sets each entry's split. Returns the entries of each photo that is used."""
    stated = folder.options.splits
    places: Any = stated and {split: as_list(paths) for split, paths in stated.items()}
    entries = [(photo.file, photo.source) for photo in labels.photos]
    splits = assign_splits(folder, entries, labels.subsets, places)
    has_boxes = {splits.get((photo.file, photo.source)) for photo in labels.photos if photo.boxes}
    found: dict[str, list[LabelledPhoto]] = {}
    for photo in labels.photos:
        photo.split = splits.get((photo.file, photo.source))
        if photo.split == "train" or (photo.split and photo.split in has_boxes):
            found.setdefault(photo.file, []).append(photo)
        elif photo.split:
            # A competition's test photos come without their labels.
            heading = f"No image in {photo.split} has a box, so none is used"
            folder.faults.remark(photo.file, heading)
    return found


def _choose_entry(folder: ExportFolder, entries: Sequence[LabelledPhoto]) -> LabelledPhoto | None:
    """Picks among a photo's entries, which for several annotators are sorted latest first."""
    first, annotator = entries[0], folder.options.annotator
    if len(entries) == 1 or len(set(map(_box_set, entries))) == 1:
        return first
    if other := next((entry for entry in entries if entry.source != first.source), None):
        raise InputError(
            f"{first.file} has two sets of labels, in {first.source} and {other.source}; name the "
            f'files to read, as in labels = ["{first.source}"]',
            option="labels",
        )
    if first.annotator is None:
        cause = f"{first.file} has labels already, in {first.location}"
        folder.faults.add(entries[1].location, cause)
        return None
    for entry in entries:
        if annotator == "latest" or str(annotator) in (entry.annotator or ()):
            return entry
    known = [name for entry in entries for name in entry.annotator or ()]
    raise InputError(
        f"{first.file} was labelled {len(entries)} times in {first.source}; say whose labels "
        f'count, with annotator = "latest"{f" or one of {quoted(known)}" if known else ""}',
        option="annotator",
    )


def _box_set(photo: LabelledPhoto) -> frozenset[str]:
    return frozenset(repr(box._replace(location="")) for box in photo.boxes)


def _resolve_namesakes(folder: ExportFolder, labels: Labels) -> None:
    """Restores a name that classes share, if only one has boxes or they are to be merged."""
    if not folder.namesakes:
        return
    in_use: dict[str, list[str]] = {}
    for name in sorted({box.name for photo in labels.photos for box in photo.boxes}):
        if name in folder.namesakes:
            in_use.setdefault(folder.namesakes[name], []).append(name)
    clashes = {shared: names for shared, names in in_use.items() if len(names) > 1}
    if clashes and folder.options.namesakes is None:
        raise InputError(
            f"the classes {quoted(next(iter(clashes.values())))} have one name and different ids; "
            'set namesakes = "merge" to make one class of them, or "apart"',
            option="namesakes",
        )
    apart = clashes if folder.options.namesakes == "apart" else {}
    shared = {unique: name for unique, name in folder.namesakes.items() if name not in apart}
    for photo in labels.photos:
        photo.boxes = [box._replace(name=shared.get(box.name, box.name)) for box in photo.boxes]
    labels.declared = {shared.get(name, name) for name in labels.declared or ()}
