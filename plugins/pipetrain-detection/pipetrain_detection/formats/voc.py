"""Pascal VOC: an XML file for each image, and perhaps lists of the splits in ImageSets/Main."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lxml import etree

from pipetrain import InputError
from pipetrain_detection.formats.folder import (
    MOST_BYTES_FOR_A_PHOTO,
    Folder,
    by_folder,
    folded,
    name_of,
    parent_of,
    stem_of,
)
from pipetrain_detection.formats.labels import (
    MOST_BOXES_IN_A_PHOTO,
    TOO_MANY_BOXES,
    Box,
    Labelled,
    Labels,
    number,
    rotated,
    side,
    subset_of,
)
from pipetrain_detection.formats.outlines import Polygons
from pipetrain_detection.formats.pairing import paired

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_START = re.compile(rb"<(\w{1,40}:)?(annotation|bndbox)[\s>/]", re.IGNORECASE)
_LIST = re.compile(r"(.*/)?imagesets/(main/)?[^/]+", re.IGNORECASE)
_FLAGGED = re.compile(r"\s(-1|0|1)$")


def label_files(folder: Folder) -> list[str]:
    """All of a folder that has any, so that damaged ones are noticed."""
    found = []
    for files in by_folder(folder.label_files(".xml")).values():
        if any(_START.search(folder.head(file)) for file in files):
            own = (folder.has_image(it) or _START.search(folder.head(it)) for it in files)
            found += [file for file, is_own in zip(files, own, strict=True) if is_own]
    return found


def read(folder: Folder, files: Sequence[str]) -> Labels:
    lists, unlisted = _lists(folder, files)
    for file in sorted(unlisted):
        folder.faults.remark(file, "Labels that ImageSets/Main does not list are not used")
    pairs = paired(folder, [file for file in files if file not in unlisted])
    photos: dict[str, Labelled] = {}
    tool = None
    for image, file in pairs.items():
        if not file:
            continue
        try:
            tree = folder.xml(file, MOST_BYTES_FOR_A_PHOTO)
        except etree.XMLSyntaxError as error:
            folder.faults.add(f"{file}, line {error.lineno}", f"it is not valid XML: {error.msg}")
            continue
        if len(objects := tree.findall(".//object")) > MOST_BOXES_IN_A_PHOTO:
            folder.faults.add(image, TOO_MANY_BOXES)
        elif not objects and tree.find(".//bndbox") is not None:
            folder.faults.add(file, "its bndbox is in no <object>")
        else:
            size = side(tree.findtext("size/height")), side(tree.findtext("size/width"))
            photos[file] = Labelled(image, None, _boxes(folder, file, objects), size, file, file)
            tool = tool or _tool(tree)
    if not lists:
        _check_unlabelled(folder, pairs, tool)
    subsets = [
        subset_of(stem_of(file), [photos[it] for it in listed if it in photos], file)
        for file, listed in lists.items()
    ]
    # A set with no lists, beside one that has them, could be for any split.
    listed = {file for each in lists.values() for file in each}
    if lists and not folder.options.splits:
        for parent, rest in by_folder(it for it in photos if it not in listed).items():
            subsets.append(subset_of(parent, [photos[it] for it in rest], ""))
    declared = [*folder.class_list().values()] or None
    return Labels(folder.root, [*photos.values()], declared, subsets=subsets, tool=tool)


def _tool(tree: Any) -> str | None:
    if tree.findtext("owner/name") == "Label Studio":
        return "label_studio"
    return "cvat" if _attribute(tree, "object/", "rotation") is not None else None


def _check_unlabelled(folder: Folder, pairs: Mapping[str, str], tool: str | None) -> None:
    labelled = set(map(parent_of, pairs))
    for image in folder.images.files:
        if image in pairs or parent_of(image) not in labelled:
            continue
        # Label Studio exports the photos that nobody has labelled yet.
        if tool == "label_studio":
            folder.faults.remark(image, "Images without an .xml file are not used")
        else:
            folder.faults.add(image, "it has no .xml file; one without objects needs one too")


def _lists(folder: Folder, files: Sequence[str]) -> tuple[dict[str, list[str]], set[str]]:
    """The label files on each list, and those that lie beside lists but are on none.

    VOCdevkit has a folder for each year, and a list is of its own year's files.
    """
    by_year: dict[str, list[str]] = {}
    for file in folder.files(".txt"):
        if (match := _LIST.fullmatch(file)) and not _is_of_a_class(folder, file):
            by_year.setdefault(match[1] or "", []).append(file)
    lists: dict[str, list[str]] = {}
    beside, known = set[str](), set(files)
    for year, texts in by_year.items():
        own = [file for file in folder.at(year or ".") if file in known]
        beside.update(own)
        by_name = _by_name(own, year)
        lists |= {file: _listed(folder, file, by_name) for file in texts if own}
    listed = {file for each in lists.values() for file in each}
    return lists, set() if folder.options.splits or not listed else beside - listed


def _is_of_a_class(folder: Folder, file: str) -> bool:
    """As cat_train.txt, whose lines say by 1 or -1 whether each photo has a cat."""
    lines = folder.head(file).decode("utf-8", "ignore").splitlines()
    return "_" in name_of(file) and all(_FLAGGED.search(it.rstrip()) for it in lines[:-1] or lines)


def _by_name(files: Sequence[str], year: str) -> dict[str, list[str]]:
    """By their stems, and by their paths from Annotations/, as CVAT lists them."""
    found: dict[str, list[str]] = {}
    for file in files:
        path = folded(posixpath.splitext(file.removeprefix(year))[0])
        for name in {name_of(path), "/" + (path.partition("/")[2] or path)}:
            found.setdefault(name, []).append(file)
    return found


def _listed(folder: Folder, file: str, by_name: Mapping[str, list[str]]) -> list[str]:
    found, missing = [], []
    for place, line in folder.lines(file):
        name = folded(line.strip('"').replace("\\", "/"))
        bare = posixpath.splitext(name)[0]
        tried = (f"/{name}", f"/{bare}", name_of(name), name_of(bare))
        match next(filter(None, map(by_name.get, tried)), []):
            case [one]:
                found.append(one)
            case []:
                missing.append((place, f"there is no {line:.200}.xml"))
            case [one, other, *_]:
                cause = f"{place} could mean {one} or {other}; name the folder to read"
                raise InputError(cause, option="labels")
    if missing and not found and stem_of(file).lower() == "test":
        folder.faults.remark(file, "Lists of photos without any labels are not used")
    elif missing and not found and not folder.options.splits:
        raise InputError(
            f"no line of {file} names a label file, for {missing[0][1]}; mend it, or say where "
            "each split is",
            option="splits",
        )
    elif found:
        for place, cause in missing:
            folder.faults.add(place, cause)
    return found


def _boxes(folder: Folder, file: str, objects: Sequence[Any]) -> list[Box]:
    boxes = []
    for entry in objects:
        place, name = f"{file}, line {entry.sourceline}", entry.findtext("name", "").strip()
        try:
            corners = tuple(number(entry.findtext(f"bndbox/{key}")) for key in _CORNERS)
            angle = number(_attribute(entry, "", "rotation") or 0)
        except ValueError:
            name = ""
        if not name:
            cause = f"the object needs a name, and a bndbox with numbers for {', '.join(_CORNERS)}"
            folder.faults.add(place, cause)
            continue
        is_difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
        box = rotated(Box(name, corners, place, is_difficult=is_difficult), angle)
        boxes.append(box._replace(outline=box.outline or _polygon(entry)))
    return boxes


def _attribute(entry: Any, path: str, name: str) -> str | None:
    """One of those that CVAT adds."""
    found = (it for it in entry.iterfind(f"{path}attributes/attribute"))
    return next((it.findtext("value") for it in found if it.findtext("name") == name), None)


def _polygon(entry: Any) -> Polygons | None:
    """Roboflow's has x1, y1, x2 and so on."""
    try:
        points = [number(it.text) for it in entry.iterfind("polygon/*")]
    except ValueError:
        return None
    return Polygons([points]) if points and not len(points) % 2 else None
