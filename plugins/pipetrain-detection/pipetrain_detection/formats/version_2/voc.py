"""Pascal VOC: an XML file for each image, and perhaps lists of the splits in ImageSets/Main."""

import math
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from lxml import etree

from pipetrain.vision import split_named
from pipetrain_detection.formats.folder import ExportFolder, stem_of
from pipetrain_detection.formats.labels import Box, LabelledPhoto, Labels, parse_size
from pipetrain_detection.formats.version_2.names import class_list, folder_split, stems

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def label_files(folder: ExportFolder) -> list[str]:
    known = stems(folder)
    files = folder.files(".xml")
    folders = {PurePosixPath(file).parent for file in files if stem_of(file).casefold() in known}
    return [file for file in files if PurePosixPath(file).parent in folders]


def read(folder: ExportFolder, files: Sequence[str], classes: Sequence[str] | None) -> Labels:
    listed, faults = _listed_splits(folder), folder.faults
    photos: list[LabelledPhoto] = []
    found, difficult = set(), 0
    for file in files:
        stem = stem_of(file)
        if listed and stem not in listed:
            faults.remark(file, "Labels that ImageSets/Main does not list are not used")
            continue
        try:
            found.add(image := _image_of(folder, file))
            # Entities are not resolved, so a file can neither read another nor exhaust the memory.
            tree = etree.fromstring(folder.read(file), etree.XMLParser(resolve_entities=False))
        except LookupError as error:
            faults.add(file, str(error))
        except etree.XMLSyntaxError as error:
            faults.add(f"{file}, line {error.lineno}", f"it is not valid XML: {error.msg}")
        else:
            size = parse_size(tree.findtext, "size/")
            split = listed[stem][0] if listed else folder_split(image)
            photos.append(LabelledPhoto(image, _boxes(folder, file, tree), size, file, split=split))
            difficult += sum(flag.text == "1" for flag in tree.iterfind("object/difficult"))
    if listed:
        for stem in sorted(listed.keys() - set(map(stem_of, files))):
            faults.add(listed[stem][1], f"there is no {stem}.xml")
    else:
        labelled = {PurePosixPath(image).parent for image in found}
        for image in folder.images.files:
            if image not in found and PurePosixPath(image).parent in labelled:
                faults.add(image, "it has no .xml file; one without objects needs one too")
    notes = [f'{difficult:,} box(es) are marked "difficult", and count like any other.']
    return Labels(folder.root, photos, class_list(folder), notes=notes if difficult else [])


def _image_of(folder: ExportFolder, file: str) -> str:
    """Goes by the XML file's name, since the <filename> inside it is often out of date."""

    def is_likely(image: str) -> bool:
        # VOC itself has masks of the same names.
        return folder_split(image) == folder_split(file) and "Segmentation" not in image

    beside = str(PurePosixPath(file).with_suffix(""))
    try:
        return folder.images.find(beside)
    except LookupError:
        return folder.images.find(stem_of(file), is_likely)


def _listed_splits(folder: ExportFolder) -> dict[str, tuple[str, str]]:
    """For each stem, its split and the line that says so."""
    lists = {
        stem_of(file).lower(): file
        for file in folder.files(".txt")
        if file.lower().rpartition("/")[0].endswith(("imagesets/main", "imagesets"))
    }
    by_split = {split: file for name, file in lists.items() if (split := split_named(name))}
    listed: dict[str, tuple[str, str]] = {}
    for split in filter(by_split.__contains__, ("train", "valid", "test")):
        for location, stem in folder.lines(by_split[split]):
            if listed.setdefault(stem, (split, location))[0] != split:
                folder.faults.remark(location, "Images that are in two splits stay in the first")
    if "train" not in by_split and "trainval" in lists:
        listed = {
            stem: ("train", location) for location, stem in folder.lines(lists["trainval"])
        } | listed
    return listed


def _boxes(folder: ExportFolder, file: str, tree: Any) -> list[Box]:
    boxes = []
    for entry in tree.iterfind("object"):
        location, name = f"{file}, line {entry.sourceline}", entry.findtext("name", "").strip()
        try:
            texts = (entry.findtext(f"bndbox/{key}", "") for key in _CORNERS)
            corners = tuple(float(text.replace(",", ".")) for text in texts)
        except ValueError:
            corners = (math.nan,)
        if name and all(map(math.isfinite, corners)):
            boxes.append(Box(name, corners, location))
        else:
            cause = f"the object needs a name, and a bndbox with numbers for {', '.join(_CORNERS)}"
            folder.faults.add(location, cause)
    return boxes
