"""The export "CVAT for images": one XML file, which has each image with its shapes."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lxml import etree

from pipetrain import InputError
from pipetrain_detection.formats.folder import Folder, parent_of, stem_of
from pipetrain_detection.formats.labels import (
    NO_AREA,
    Box,
    Labelled,
    Labels,
    around,
    ellipse,
    number,
    polygon,
    rotated,
    shown,
    side,
    subsets_of,
)
from pipetrain_detection.formats.outlines import CvatRle, Polygons

_START = re.compile(rb"<annotations[\s>].*<(version|meta|image|track)[\s>]", re.DOTALL)
_SHAPES = ("box", "polygon", "ellipse", "mask")


class _Shape(NamedTuple):
    tag: str
    box: Box
    layer: float


def label_files(folder: Folder) -> list[str]:
    return [file for file in folder.label_files(".xml") if _START.search(folder.head(file))]


def read(folder: Folder, files: Sequence[str]) -> Labels:
    photos = []
    declared: list[str] = []
    for file in files:
        try:
            tree = folder.xml(file)
        except etree.XMLSyntaxError as error:
            raise InputError(f"{folder.root / file} is not valid XML: {error.msg}") from None
        if tree.find("track") is not None:
            raise InputError(
                f'{folder.root / file} has tracks, as "CVAT for video" does; export the task as '
                '"CVAT for images"'
            )
        declared += [(it.text or "").strip() for it in tree.iterfind("meta/*/labels/label/name")]
        of_the_task = tree.findtext("meta/task/subset") or tree.findtext("meta/job/subset")
        for entry in tree.iterfind("image"):
            place = f"{file}, line {entry.sourceline}"
            subset = entry.get("subset") or of_the_task or "default"
            folders = (f"images/{subset}", f"images/{stem_of(file)}", "images", subset, "")
            try:
                near = [posixpath.join(parent_of(file), it) for it in folders]
                image = folder.image(entry.get("name", ""), near)
            except LookupError as error:
                folder.faults.add(place, str(error))
                continue
            size = side(entry.get("height")), side(entry.get("width"))
            photos.append(Labelled(image, None, _boxes(folder, file, entry), size, place, file))
            # Only in a project is "default" a subset among others.
            if subset != "default" or entry.get("task_id") is not None:
                photos[-1].subset = subset
    return Labels(folder.root, photos, declared or None, subsets=subsets_of(photos), tool="cvat")


def _boxes(folder: Folder, file: str, image: Any) -> list[Box]:
    """From back to front."""
    groups: dict[object, list[_Shape]] = {}
    for at, shape in enumerate(image.iterchildren(etree.Element)):
        place = f"{file}, line {shape.sourceline}"
        if shape.tag not in _SHAPES:
            if shape.tag != "tag":
                folder.faults.remark(place, NO_AREA)
            continue
        try:
            box, layer = _box(shape, place), number(shape.get("z_order", 0))
        except ValueError:
            folder.faults.add(place, f"the {shape.tag} lacks its label, or one of its numbers")
            continue
        key = at if shape.get("group_id", "0") == "0" else (shape.get("group_id"), box.name)
        groups.setdefault(key, []).append(_Shape(shape.tag, box, layer))
    objects = [it for group in groups.values() for it in _joined(folder, group)]
    return [it.box for it in sorted(objects, key=lambda it: it.layer)]


def _joined(folder: Folder, group: list[_Shape]) -> list[_Shape]:
    """A group's outlines and their box are one object, as in CVAT's COCO export.

    Boxes alone stay apart, as in its YOLO and VOC exports, and so do several painted masks.
    """
    drawn = [it for it in group if it.tag != "box"]
    polygons = [it.box.outline for it in drawn if isinstance(it.box.outline, Polygons)]
    if len(group) == 1 or not drawn or len(drawn) > max(len(polygons), 1):
        return group
    box = drawn[0].box._replace(corners=around(*(it.box.corners for it in group)))
    if polygons:
        box = box._replace(outline=Polygons([part for it in polygons for part in it.parts]))
    folder.faults.remark(shown(box.place), "Grouped shapes of one label count as one object")
    return [drawn[0]._replace(box=box)]


def _box(shape: Any, place: str) -> Box:
    def numbers(*keys: str) -> tuple[float, ...]:
        return tuple(number(shape.get(key)) for key in keys)

    if not (name := shape.get("label", "").strip()):
        raise ValueError
    if shape.tag == "polygon":
        return polygon(name, list(map(number, re.split("[,;]", shape.get("points", "")))), place)
    if shape.tag == "mask":
        left, top, width, height = map(int, numbers("left", "top", "width", "height"))
        runs = CvatRle(list(map(int, shape.get("rle", "").split(","))), left, top, height, width)
        return Box(name, (left, top, left + width, top + height), place, outline=runs)
    if shape.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        box = ellipse(name, x, y, across, down, place)
    else:
        box = Box(name, numbers("xtl", "ytl", "xbr", "ybr"), place)
    return rotated(box, number(shape.get("rotation", 0)))
