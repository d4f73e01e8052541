"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in percent of a photo."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, cycle
from posixpath import dirname
from typing import Any, NamedTuple
from urllib.parse import unquote

from pipetrain import InputError
from pipetrain_detection.formats import shapes
from pipetrain_detection.formats.folder import ExportFolder
from pipetrain_detection.formats.labels import (
    Box,
    LabelledPhoto,
    Labels,
    parse_number,
    parse_size,
    stated_subset,
    subsets_of,
)
from pipetrain_detection.formats.outlines import BrushRle, Polygons

_IMAGE = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|png|tiff?|webp)$", re.IGNORECASE)
_GEOMETRY = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "rle")


class _Annotation(NamedTuple):
    """One person's labels for one task."""

    time: str
    data: Mapping[str, Any]
    regions: list[Mapping[str, Any]] | None
    """None if nobody has labelled the task."""
    annotator: Any
    location: str


def label_files(folder: ExportFolder) -> list[str]:
    files = folder.label_files(".json")
    lists = (file for file in files if b"[" in folder.head(file).partition(b"{")[0])
    return [file for file in lists if '"original_width"' in folder.text(file)]


def read(folder: ExportFolder, files: Sequence[str]) -> Labels:
    photos: list[LabelledPhoto] = []
    for file in files:
        try:
            found = list(
                chain.from_iterable(_annotations(file, task) for task in folder.json(file))
            )
            found.sort(key=lambda annotation: annotation.time, reverse=True)
            photos += [photo for annotation in found if (photo := _photo(folder, file, annotation))]
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(f"{folder.root / file} is not Label Studio's JSON: {cause}") from None
    names = {box.name for photo in photos for box in photo.boxes}
    return Labels(folder.root, photos, names, True, subsets=subsets_of(photos), tool="label_studio")


def _annotations(file: str, task: Mapping[str, Any]) -> Iterator[_Annotation]:
    location = f"{file}, task {task.get('id')!r:.60}"
    regions: Any
    if not isinstance(task.get("data"), dict):  # JSON-MIN has an entry for each annotation.
        items = chain.from_iterable(value for value in task.values() if isinstance(value, list))
        regions = [item for item in items if isinstance(item, dict) and "original_width" in item]
        regions = regions if regions or task.get("annotation_id") is not None else None
        time = str(task.get("created_at"))
        yield _Annotation(time, task, regions, task.get("annotator"), location)
        return
    entries = task.get("annotations") or task.get("completions") or []
    done = [entry for entry in entries if not (entry.get("was_cancelled") or entry.get("skipped"))]
    if not done:
        yield _Annotation("", task["data"], None, None, location)
    for entry in [entry for entry in done if entry.get("ground_truth")] or done:
        results = entry.get("result") or ()
        regions = [result | result["value"] for result in results if "value" in result]
        time = str(entry.get("created_at"))
        yield _Annotation(time, task["data"], regions, entry.get("completed_by"), location)


def _photo(folder: ExportFolder, file: str, annotation: _Annotation) -> LabelledPhoto | None:
    _, data, regions, author, location = annotation
    if regions is None:
        folder.faults.remark(location, "Tasks that were skipped, or not yet labelled, are not used")
        return None
    try:
        image = _image(folder, file, data)
    except LookupError as error:
        folder.faults.add(location, str(error))
        return None
    # With <Rectangle> and <Labels> apart, one region is listed under each.
    by_geometry: dict[str, dict[str, Any]] = {}
    for region in regions:
        if geometry := [region[key] for key in _GEOMETRY if key in region]:
            merged = by_geometry.setdefault(repr(geometry), {**region, "names": {}})
            names = (name for key in region if key.endswith("labels") for name in region[key])
            merged["names"] |= dict.fromkeys(str(name).strip() for name in names)
        elif "original_width" in region and (kinds := [key for key in region if "labels" in key]):
            cause = "is not read; rectangles, polygons, ellipses and brush strokes are"
            folder.faults.add(location, f"a region of the kind {kinds[0]!r:.60} {cause}")
    boxes, size = [], (0, 0)
    for region in by_geometry.values():
        size = parse_size(region.get, "original_")
        try:
            box = _box(region, location, *size)
        except ValueError:
            folder.faults.add(location, "a region lacks its size, or one of its numbers")
            continue
        if box is None:
            folder.faults.remark(location, shapes.NO_AREA)
        elif not region["names"]:
            folder.faults.add(location, "a region has no label")
        else:
            boxes += [box._replace(name=name) for name in region["names"]]
    known = [author.get("id"), author.get("email")] if isinstance(author, dict) else [author]
    # Label Studio writes a size of 1 for a photo that had not loaded yet.
    size = size if min(size) > 1 else (0, 0)
    annotator = [str(identifier) for identifier in known if identifier]
    return LabelledPhoto(image, boxes, size, location, file, annotator, stated_subset(data))


def _image(folder: ExportFolder, file: str, data: Mapping[str, Any]) -> str:
    """The image that a task's data names, under any key: an upload, a local file or a URL."""
    urls = (value.partition("?d=")[2] or value for value in data.values() if isinstance(value, str))
    paths = [path for url in urls if _IMAGE.search(path := unquote(url.partition("?")[0]))]
    if not paths:
        raise LookupError("its data must name one image")
    images = set()
    for path in paths:
        try:
            images.add(folder.image(path, [dirname(file)]))
        except LookupError:
            if path is paths[-1] and not images:
                raise
    if len(images) > 1:
        raise LookupError("its data names several images")
    return images.pop()


def _box(region: Mapping[str, Any], location: str, height: int, width: int) -> Box | None:
    """The region as a box without a name, in normalised coordinates. None if it has no area."""

    def pixels(*keys: str) -> list[float]:
        sides = cycle((width, height))
        return [parse_number(region.get(key)) * next(sides) / 100 for key in keys]

    if not (height and width):
        raise ValueError
    if "rle" in region:
        return Box("", (), location, outline=BrushRle(region["rle"], height, width))
    if "points" in region:
        percents = [parse_number(value) for x, y in region["points"] for value in (x, y)]
        return shapes.polygon("", [percent / 100 for percent in percents], location)
    if "radiusX" in region:
        x, y, rx, ry = pixels("x", "y", "radiusX", "radiusY")
        box = shapes.ellipse("", x, y, rx, ry, location)
    elif "height" in region:
        x, y, box_width, box_height = pixels("x", "y", "width", "height")
        box = Box("", (x, y, x + box_width, y + box_height), location)
    else:
        return None
    # A rectangle rotates about its first corner, and an ellipse about its centre.
    box = shapes.rotated(box, parse_number(region.get("rotation") or 0), (x, y))
    points = box.outline.parts[0] if isinstance(box.outline, Polygons) else box.corners
    normalized = tuple(value / side for value, side in zip(points, cycle((width, height))))
    return (
        shapes.polygon("", normalized, location) if box.outline else Box("", normalized, location)
    )
