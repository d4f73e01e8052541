"""Pascal VOC: an XML file for each image, and perhaps lists of the splits in ImageSets/Main."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from posixpath import basename, dirname, splitext
from typing import Any

from lxml import etree

from pipetrain import InputError
from pipetrain.vision import Subset
from pipetrain_detection.formats import shapes
from pipetrain_detection.formats.folder import (
    MAX_BYTES_PER_PHOTO,
    ExportFolder,
    by_folder,
    folded,
    stem_of,
)
from pipetrain_detection.formats.labels import (
    MAX_BOXES_PER_PHOTO,
    TOO_MANY_BOXES,
    Box,
    LabelledPhoto,
    Labels,
    parse_number,
    parse_size,
)
from pipetrain_detection.formats.outlines import Polygons
from pipetrain_detection.formats.pairing import pair_label_files

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_START = re.compile(rb"<(\w{1,40}:)?(annotation|bndbox)[\s>/]", re.IGNORECASE)
_LIST = re.compile(r"(.*/)?imagesets/(main/)?[^/]+", re.IGNORECASE)
_FLAGGED = re.compile(r"\s(-1|0|1)$")


def label_files(folder: ExportFolder) -> list[str]:
    """Takes every photo's XML file in a folder that has any labels, to notice damaged ones."""

    def is_voc(file: str) -> bool:
        return _START.search(folder.head(file)) is not None

    found = []
    for files in by_folder(folder.label_files(".xml")).values():
        if any(map(is_voc, files)):
            found += [file for file in files if folder.has_image(file) or is_voc(file)]
    return found


def read(folder: ExportFolder, files: Sequence[str]) -> Labels:
    lists, unlisted = _split_lists(folder, files)
    for file in sorted(unlisted):
        folder.faults.remark(file, "Labels that ImageSets/Main does not list are not used")
    pairs = pair_label_files(folder, [file for file in files if file not in unlisted])
    photos: dict[str, LabelledPhoto] = {}
    tool = None
    for image, file in pairs.items():
        if not file:
            continue
        try:
            tree = folder.xml(file, MAX_BYTES_PER_PHOTO)
        except etree.XMLSyntaxError as error:
            folder.faults.add(f"{file}, line {error.lineno}", f"it is not valid XML: {error.msg}")
            continue
        if len(objects := tree.findall(".//object")) > MAX_BOXES_PER_PHOTO:
            folder.faults.add(image, TOO_MANY_BOXES)
        elif not objects and tree.find(".//bndbox") is not None:
            folder.faults.add(file, "its bndbox is in no <object>")
        else:
            size = parse_size(tree.findtext, "size/")
            photos[file] = LabelledPhoto(image, _boxes(folder, file, objects), size, file, file)
            tool = tool or _tool(tree)
    if not lists:
        _check_unlabelled(folder, pairs, tool)

    def subset(name: str, members: Sequence[str], source: str = "") -> Subset:
        return Subset(name, [photos[file].file for file in members if file in photos], source)

    subsets = [subset(stem_of(file), members, file) for file, members in lists.items()]
    if lists and not folder.options.splits:
        # A set with no lists, beside one that has them, could be for any split.
        listed = set(chain.from_iterable(lists.values()))
        rest = by_folder(file for file in photos if file not in listed)
        subsets += [subset(parent, members) for parent, members in rest.items()]
    declared = [*folder.class_list().values()] or None
    return Labels(folder.root, [*photos.values()], declared, subsets=subsets, tool=tool)


def _tool(tree: Any) -> str | None:
    if tree.findtext("owner/name") == "Label Studio":
        return "label_studio"
    return "cvat" if _attribute(tree, "object/", "rotation") is not None else None


def _check_unlabelled(folder: ExportFolder, pairs: Mapping[str, str], tool: str | None) -> None:
    labelled = set(map(dirname, pairs))
    for image in folder.images.files:
        if image in pairs or dirname(image) not in labelled:
            continue
        # Label Studio exports the photos that nobody has labelled yet.
        if tool == "label_studio":
            folder.faults.remark(image, "Images without an .xml file are not used")
        else:
            folder.faults.add(image, "it has no .xml file; one without objects needs one too")


def _split_lists(
    folder: ExportFolder, files: Sequence[str]
) -> tuple[dict[str, list[str]], set[str]]:
    """The label files on each list, and the label files beside lists that are on none.

    VOCdevkit has a folder for each year, and a list names the files of that year only.
    """
    by_year: dict[str, list[str]] = {}
    for file in folder.files(".txt"):
        if (match := _LIST.fullmatch(file)) and not _is_class_list(folder, file):
            by_year.setdefault(match[1] or "", []).append(file)
    lists: dict[str, list[str]] = {}
    beside, known = set[str](), set(files)
    for year, texts in by_year.items():
        year_files = [file for file in folder.at(year or ".") if file in known]
        beside.update(year_files)
        by_name = _by_name(year_files, year)
        lists |= {file: _listed_files(folder, file, by_name) for file in texts if year_files}
    listed = set(chain.from_iterable(lists.values()))
    return lists, set() if folder.options.splits or not listed else beside - listed


def _is_class_list(folder: ExportFolder, file: str) -> bool:
    """Whether a list is like cat_train.txt, whose lines flag the photos that have a cat."""
    lines = folder.head(file).decode("utf-8", "ignore").splitlines()
    are_flagged = all(_FLAGGED.search(line.rstrip()) for line in lines[:-1] or lines)
    return "_" in basename(file) and are_flagged


def _by_name(files: Sequence[str], year: str) -> dict[str, list[str]]:
    """Indexes label files by stem, and by path from Annotations/, which CVAT's lists use."""
    found: dict[str, list[str]] = {}
    for file in files:
        path = folded(splitext(file.removeprefix(year))[0])
        for name in {basename(path), "/" + (path.partition("/")[2] or path)}:
            found.setdefault(name, []).append(file)
    return found


def _listed_files(folder: ExportFolder, file: str, by_name: Mapping[str, list[str]]) -> list[str]:
    found, missing = [], []
    for location, line in folder.lines(file):
        name = folded(line.strip('"').replace("\\", "/"))
        bare = splitext(name)[0]
        tried = (f"/{name}", f"/{bare}", basename(name), basename(bare))
        match next(filter(None, map(by_name.get, tried)), []):
            case [first]:
                found.append(first)
            case []:
                missing.append((location, f"there is no {line:.200}.xml"))
            case [first, second, *_]:
                cause = f"{location} could mean {first} or {second}; name the folder to read"
                raise InputError(cause, option="labels")
    if missing and not found and stem_of(file).lower() == "test":
        folder.faults.remark(file, "Lists of photos without any labels are not used")
    elif missing and not found and not folder.options.splits:
        raise InputError(
            f"no line of {file} names a label file, for {missing[0][1]}; fix it, or say where "
            "each split is",
            option="splits",
        )
    elif found:
        for location, cause in missing:
            folder.faults.add(location, cause)
    return found


def _boxes(folder: ExportFolder, file: str, objects: Sequence[Any]) -> list[Box]:
    boxes = []
    for entry in objects:
        location, name = f"{file}, line {entry.sourceline}", entry.findtext("name", "").strip()
        try:
            corners = tuple(parse_number(entry.findtext(f"bndbox/{key}")) for key in _CORNERS)
            angle = parse_number(_attribute(entry, "", "rotation") or 0)
        except ValueError:
            name = ""
        if not name:
            cause = f"the object needs a name, and a bndbox with numbers for {', '.join(_CORNERS)}"
            folder.faults.add(location, cause)
            continue
        is_difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
        box = shapes.rotated(Box(name, corners, location, is_difficult=is_difficult), angle)
        boxes.append(box._replace(outline=box.outline or _polygon(entry)))
    return boxes


def _attribute(entry: Any, path: str, name: str) -> str | None:
    """The value of an attribute that CVAT adds to an object."""
    for attribute in entry.iterfind(f"{path}attributes/attribute"):
        if attribute.findtext("name") == name:
            return attribute.findtext("value")  # type: ignore[no-any-return]
    return None


def _polygon(entry: Any) -> Polygons | None:
    """Roboflow's <polygon>, whose children are x1, y1, x2 and so on."""
    try:
        points = [parse_number(child.text) for child in entry.iterfind("polygon/*")]
    except ValueError:
        return None
    return Polygons([points]) if points and not len(points) % 2 else None
