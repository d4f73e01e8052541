"""The export "CVAT for images": one XML file, which has each image with its shapes."""

import re
from collections.abc import Sequence
from posixpath import dirname, join
from typing import Any, NamedTuple

from lxml import etree

from pipetrain import InputError
from pipetrain_detection.formats import shapes
from pipetrain_detection.formats.folder import ExportFolder, stem_of
from pipetrain_detection.formats.labels import (
    Box,
    LabelledPhoto,
    Labels,
    parse_number,
    parse_size,
    subsets_of,
)
from pipetrain_detection.formats.outlines import CvatRle, Polygons

_START = re.compile(rb"<annotations[\s>].*<(version|meta|image|track)[\s>]", re.DOTALL)
_SHAPES = ("box", "polygon", "ellipse", "mask")


class _Shape(NamedTuple):
    tag: str
    box: Box
    layer: float


def label_files(folder: ExportFolder) -> list[str]:
    return [file for file in folder.label_files(".xml") if _START.search(folder.head(file))]


def read(folder: ExportFolder, files: Sequence[str]) -> Labels:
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
        names = tree.iterfind("meta/*/labels/label/name")
        declared += [(name.text or "").strip() for name in names]
        task_subset = tree.findtext("meta/task/subset") or tree.findtext("meta/job/subset")
        for entry in tree.iterfind("image"):
            location = f"{file}, line {entry.sourceline}"
            subset = entry.get("subset") or task_subset or "default"
            folders = (f"images/{subset}", f"images/{stem_of(file)}", "images", subset, "")
            try:
                near = [join(dirname(file), path) for path in folders]
                image = folder.image(entry.get("name", ""), near)
            except LookupError as error:
                folder.faults.add(location, str(error))
                continue
            boxes = _boxes(folder, file, entry)
            photos.append(LabelledPhoto(image, boxes, parse_size(entry.get), location, file))
            # Only in a project is "default" a subset among others.
            if subset != "default" or entry.get("task_id") is not None:
                photos[-1].subset = subset
    return Labels(folder.root, photos, declared or None, subsets=subsets_of(photos), tool="cvat")


def _boxes(folder: ExportFolder, file: str, image: Any) -> list[Box]:
    """An image's objects, from the lowest layer to the highest."""
    groups: dict[object, list[_Shape]] = {}
    for index, shape in enumerate(image.iterchildren(etree.Element)):
        location = f"{file}, line {shape.sourceline}"
        if shape.tag not in _SHAPES:
            if shape.tag != "tag":
                folder.faults.remark(location, shapes.NO_AREA)
            continue
        try:
            box, layer = _box(shape, location), parse_number(shape.get("z_order", 0))
        except ValueError:
            folder.faults.add(location, f"the {shape.tag} lacks its label, or one of its numbers")
            continue
        key = index if shape.get("group_id", "0") == "0" else (shape.get("group_id"), box.name)
        groups.setdefault(key, []).append(_Shape(shape.tag, box, layer))
    objects = [shape for group in groups.values() for shape in _merge_group(folder, group)]
    return [shape.box for shape in sorted(objects, key=lambda shape: shape.layer)]


def _merge_group(folder: ExportFolder, group: list[_Shape]) -> list[_Shape]:
    """A group's outlines and their box are one object, as in CVAT's COCO export.

    Boxes alone stay apart, as in its YOLO and VOC exports, and so do several painted masks.
    """
    drawn = [shape for shape in group if shape.tag != "box"]
    polygons = [shape.box.outline for shape in drawn if isinstance(shape.box.outline, Polygons)]
    if len(group) == 1 or not drawn or len(drawn) > max(len(polygons), 1):
        return group
    box = drawn[0].box._replace(
        corners=shapes.bounding_box(*(shape.box.corners for shape in group))
    )
    if polygons:
        parts = [part for outline in polygons for part in outline.parts]
        box = box._replace(outline=Polygons(parts))
    folder.faults.remark(box.location, "Grouped shapes of one label count as one object")
    return [drawn[0]._replace(box=box)]


def _box(shape: Any, location: str) -> Box:
    def numbers(*keys: str) -> tuple[float, ...]:
        return tuple(parse_number(shape.get(key)) for key in keys)

    if not (name := shape.get("label", "").strip()):
        raise ValueError
    if shape.tag == "polygon":
        points = re.split("[,;]", shape.get("points", ""))
        return shapes.polygon(name, list(map(parse_number, points)), location)
    if shape.tag == "mask":
        left, top, width, height = map(int, numbers("left", "top", "width", "height"))
        runs = CvatRle(list(map(int, shape.get("rle", "").split(","))), left, top, height, width)
        return Box(name, (left, top, left + width, top + height), location, outline=runs)
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        box = shapes.ellipse(name, x, y, rx, ry, location)
    else:
        box = Box(name, numbers("xtl", "ytl", "xbr", "ybr"), location)
    return shapes.rotated(box, parse_number(shape.get("rotation", 0)))
