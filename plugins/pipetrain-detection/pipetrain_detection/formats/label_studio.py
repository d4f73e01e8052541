"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in percent of a photo."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from pipetrain import InputError
from pipetrain_detection.formats.folder import Folder, parent_of
from pipetrain_detection.formats.labels import (
    NO_AREA,
    Box,
    Labelled,
    Labels,
    ellipse,
    number,
    polygon,
    rotated,
    side,
    subset_in,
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
    place: str


def label_files(folder: Folder) -> list[str]:
    lists = (it for it in folder.label_files(".json") if b"[" in folder.head(it).partition(b"{")[0])
    return [file for file in lists if '"original_width"' in folder.text(file)]


def read(folder: Folder, files: Sequence[str]) -> Labels:
    photos: list[Labelled] = []
    for file in files:
        try:
            found = [it for task in folder.json(file) for it in _annotations(file, task)]
            found.sort(key=lambda it: it.time, reverse=True)
            photos += [photo for it in found if (photo := _photo(folder, file, it))]
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(f"{folder.root / file} is not Label Studio's JSON: {cause}") from None
    names = {box.name for photo in photos for box in photo.boxes}
    return Labels(folder.root, photos, names, True, subsets=subsets_of(photos), tool="label_studio")


def _annotations(file: str, task: Mapping[str, Any]) -> Iterator[_Annotation]:
    place = f"{file}, task {task.get('id')!r:.60}"
    if not isinstance(task.get("data"), dict):  # JSON-MIN has an entry for each annotation.
        values = (it for each in task.values() if isinstance(each, list) for it in each)
        regions: Any = [it for it in values if isinstance(it, dict) and "original_width" in it]
        regions = regions if regions or task.get("annotation_id") is not None else None
        yield _Annotation(str(task.get("created_at")), task, regions, task.get("annotator"), place)
        return
    every = task.get("annotations") or task.get("completions") or []
    done = [it for it in every if not (it.get("was_cancelled") or it.get("skipped"))]
    if not done:
        yield _Annotation("", task["data"], None, None, place)
    for each in [it for it in done if it.get("ground_truth")] or done:
        regions = [it | it["value"] for it in each.get("result") or () if "value" in it]
        time = str(each.get("created_at"))
        yield _Annotation(time, task["data"], regions, each.get("completed_by"), place)


def _photo(folder: Folder, file: str, annotation: _Annotation) -> Labelled | None:
    _, data, regions, who, place = annotation
    if regions is None:
        folder.faults.remark(place, "Tasks that were skipped, or not yet labelled, are not used")
        return None
    try:
        image = _image(folder, file, data)
    except LookupError as error:
        folder.faults.add(place, str(error))
        return None
    # With <Rectangle> and <Labels> apart, one region is listed under each.
    by_geometry: dict[str, dict[str, Any]] = {}
    for region in regions:
        if geometry := [region[key] for key in _GEOMETRY if key in region]:
            merged = by_geometry.setdefault(repr(geometry), {**region, "names": {}})
            names = (it for key in region if key.endswith("labels") for it in region[key])
            merged["names"] |= dict.fromkeys(str(name).strip() for name in names)
        elif "original_width" in region and (kinds := [it for it in region if "labels" in it]):
            cause = "is not read; rectangles, polygons, ellipses and brush strokes are"
            folder.faults.add(place, f"a region of the kind {kinds[0]!r:.60} {cause}")
    boxes, size = [], (0, 0)
    for region in by_geometry.values():
        size = side(region.get("original_height")), side(region.get("original_width"))
        try:
            box = _box(region, place, *size)
        except ValueError:
            folder.faults.add(place, "a region lacks its size, or one of its numbers")
            continue
        if box is None:
            folder.faults.remark(place, NO_AREA)
        elif not region["names"]:
            folder.faults.add(place, "a region has no label")
        else:
            boxes += [box._replace(name=name) for name in region["names"]]
    known = [who.get("id"), who.get("email")] if isinstance(who, dict) else [who]
    # It writes a size of 1 for a photo that had not loaded yet.
    size = size if min(size) > 1 else (0, 0)
    annotator = [str(it) for it in known if it]
    return Labelled(image, None, boxes, size, place, file, annotator, subset_in(data))


def _image(folder: Folder, file: str, data: Mapping[str, Any]) -> str:
    """Its key is the user's own choice. Its value is an upload, a local file or a URL."""
    urls = (it.partition("?d=")[2] or it for it in data.values() if isinstance(it, str))
    paths = [path for it in urls if _IMAGE.search(path := unquote(it.partition("?")[0]))]
    if not paths:
        raise LookupError("its data must name one image")
    images = set()
    for path in paths:
        try:
            images.add(folder.image(path, [parent_of(file)]))
        except LookupError:
            if path is paths[-1] and not images:
                raise
    if len(images) > 1:
        raise LookupError("its data names several images")
    return images.pop()


def _box(region: Mapping[str, Any], place: str, height: int, width: int) -> Box | None:
    """In shares, and as yet without a name."""

    def pixels(*keys: str) -> list[float]:
        return [
            number(region.get(key)) * (width, height)[at % 2] / 100 for at, key in enumerate(keys)
        ]

    if not (height and width):
        raise ValueError
    if "rle" in region:
        return Box("", (), place, outline=BrushRle(region["rle"], height, width))
    if "points" in region:
        return polygon("", [number(it) / 100 for x, y in region["points"] for it in (x, y)], place)
    if "radiusX" in region:
        x, y, across, down = pixels("x", "y", "radiusX", "radiusY")
        box = ellipse("", x, y, across, down, place)
    elif "height" in region:
        x, y, across, down = pixels("x", "y", "width", "height")
        box = Box("", (x, y, x + across, y + down), place)
    else:
        return None
    # A rectangle turns about its first corner, and an ellipse about its centre.
    box = rotated(box, number(region.get("rotation") or 0), (x, y))
    points = box.outline.parts[0] if isinstance(box.outline, Polygons) else box.corners
    shares = tuple(it / (width, height)[at % 2] for at, it in enumerate(points))
    return polygon("", shares, place) if box.outline else Box("", shares, place)
