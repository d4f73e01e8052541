"""COCO: a JSON file for each split, which lists images, categories and annotations."""

import re
from collections.abc import Sequence
from functools import cached_property
from posixpath import basename, dirname, join
from typing import Any

import numpy as np

from pipetrain import InputError
from pipetrain.vision import splits_in
from pipetrain_detection.formats import shapes
from pipetrain_detection.formats.folder import ExportFolder, stem_of
from pipetrain_detection.formats.labels import (
    Box,
    LabelledPhoto,
    Labels,
    LazyLocation,
    Location,
    parse_length,
    parse_number,
    parse_size,
    stated_subset,
    subsets_of,
)
from pipetrain_detection.formats.outlines import CocoRle, Outline, Polygons

_OTHER_TASKS = ("captions_", "image_info_", "labels_", "panoptic_", "person_keypoints_", "stuff_")


def label_files(folder: ExportFolder) -> list[str]:
    """Leaves out the captions and keypoints that COCO itself has beside its instances."""
    files = folder.label_files(".json")
    if any(basename(file).startswith("instances") for file in files):
        files = [file for file in files if not basename(file).startswith(_OTHER_TASKS)]
    objects = (file for file in files if b"[" not in folder.head(file).partition(b"{")[0])
    return [file for file in objects if _has_keys(folder.read(file).replace(b"\0", b""))]


def _has_keys(content: bytes) -> bool:
    return b'"annotations"' in content and b'"images"' in content


def read(folder: ExportFolder, files: Sequence[str]) -> Labels:
    photos, tool = [], None
    declared: set[str] = set()
    for file in sorted({*folder.label_files(".json")} - {*files}):
        # A truncated file is not recognised as COCO's, so parse it to report the error.
        if splits_in(file) and not (
            folder.has_image(file) or basename(file).startswith(_OTHER_TASKS)
        ):
            folder.json(file)
    for file in files:
        document = _Document(folder, file)
        try:
            names = folder.class_names(document.categories())
            photos += document.photos(names)
            tool = tool or document.tool()
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(f"{folder.root / file} is not in COCO's format: {cause}") from None
        declared |= set(names.values())
    listed = {photo.file for photo in photos}
    for image in folder.images.files:
        if image not in listed:
            folder.faults.remark(image, "Images that no JSON file lists are not used")
    return Labels(folder.root, photos, declared, subsets=subsets_of(photos), tool=tool)


class _Document:
    """One JSON file."""

    def __init__(self, folder: ExportFolder, file: str) -> None:
        self._folder, self._file, self._content = folder, file, folder.json(file)
        self._lines: dict[str, Any] = {}
        here, subset = dirname(file), stem_of(file).removeprefix("instances_")
        folders = ("", "images", "data", f"../images/{subset}", f"../{subset}", subset)
        self._near = [join(here, name) for name in folders]
        # A split's folders come first, since a photo of another split may have the same name.
        self._near.sort(key=lambda path: not splits_in(path))

    def tool(self) -> str | None:
        match self._content:
            case {"info": {"contributor": "Label Studio"}}:
                return "label_studio"
            case {"annotations": [{"attributes": {"occluded": _}}, *_]}:
                return "cvat"
        return None

    def categories(self) -> dict[Any, str]:
        names: dict[Any, str] = {}
        for category in self.list_of("categories"):
            key, name = category["id"], str(category["name"]).strip()
            key = int(key) if isinstance(key, float) and key.is_integer() else key
            if (first := names.setdefault(key, name)) != name:
                raise InputError(
                    f"{self._folder.root / self._file} gives the id {key!r:.60} to both "
                    f"{first!r:.60} and {name!r:.60}; give each category its own"
                )
        return names

    def list_of(self, key: str) -> list[Any]:
        found = self._content.get(key) if isinstance(self._content, dict) else None
        if not isinstance(found, list):
            raise InputError(f'{self._folder.root / self._file} has no list of "{key}"')
        return found

    def photos(self, names: dict[Any, str]) -> list[LabelledPhoto]:
        faults, by_id = self._folder.faults, self._images()
        boxes_before = 0
        for entry in self.list_of("annotations"):
            has_box = "bbox" in entry
            location = LazyLocation(
                self._location, "bbox", boxes_before if has_box else None, entry
            )
            boxes_before += has_box
            image, category = entry.get("image_id"), entry.get("category_id")
            if image not in by_id:
                faults.add(location, f'its image_id, {image!r:.60}, is not among the "images"')
            elif category not in names:
                faults.add(location, f"its category_id, {category!r:.60}, is an unknown class")
            elif (box := _box(entry, names[category], location)) is None:
                faults.add(location, "its bbox is not [x, y, width, height]")
            elif (photo := by_id[image]) is not None:
                photo.boxes.append(box)
        return [photo for photo in by_id.values() if photo is not None]

    def _images(self) -> dict[Any, LabelledPhoto | None]:
        """The photos by id. The value is None if the image is missing, or the id is repeated."""
        by_id: dict[Any, LabelledPhoto | None] = {}
        # Label Studio lists a photo once for each person who labelled it, the latest first.
        annotator = () if self.tool() == "label_studio" else None
        is_likely = self._is_of_this_split
        for index, entry in enumerate(self.list_of("images")):
            location = LazyLocation(self._location, "file_name", index, entry)
            if entry["id"] in by_id:
                # The boxes with that id could belong to either image.
                self._folder.faults.add(location, "another image has the same id")
                by_id[entry["id"]] = None
                continue
            name = str(entry["file_name"])
            try:
                file = self._folder.image(name, self._near, is_likely)
            except LookupError as error:
                self._folder.faults.add(location, str(error))
                by_id[entry["id"]] = None
                continue
            size, subset = parse_size(entry.get), stated_subset(entry)
            by_id[entry["id"]] = LabelledPhoto(
                file, [], size, location, self._file, annotator, subset
            )
        return by_id

    def _is_of_this_split(self, image: str) -> bool:
        return splits_in(dirname(image)) == splits_in(self._file)

    def _location(self, key: str, count: int | None, entry: Any) -> str:
        """Locates the entry with occurrence number `count` of `key`. The file may be one line."""
        if key not in self._lines:
            found = re.finditer(rf'"{key}"\s*:'.encode(), self._text)
            self._lines[key] = self._line_ends.searchsorted([match.start() for match in found]) + 1
        is_found = count is not None and count < len(self._lines[key])
        line = f", line {self._lines[key][count]}" if is_found else ""
        kind = "annotation" if key == "bbox" else "image"
        return f"{self._file}{line}, {kind} {entry.get('id')!r:.60}"

    @cached_property
    def _text(self) -> bytes:
        return self._folder.read(self._file)

    @cached_property
    def _line_ends(self) -> np.ndarray:
        return np.flatnonzero(np.frombuffer(self._text, np.uint8) == ord("\n"))


def _outline(segmentation: Any) -> Outline | None:
    match segmentation:
        case {"counts": list() | str() as counts, "size": [height, width]}:
            return CocoRle(counts, parse_length(height), parse_length(width))
        case [[_, *_], *_]:
            return Polygons(segmentation)
        case [int() | float(), *_]:
            return Polygons([segmentation])
    return None


def _box(entry: Any, name: str, location: Location) -> Box | None:
    outline, stated = _outline(entry.get("segmentation")), entry.get("bbox")
    is_crowd, is_difficult = (entry.get(key) in (1, "1") for key in ("iscrowd", "ignore"))
    try:
        if not stated and isinstance(outline, Polygons):
            corners = shapes.bounding_box(*([*map(parse_number, part)] for part in outline.parts))
        else:
            x, y, width, height = map(parse_number, stated if isinstance(stated, list) else ())
            corners = (x, y, x + width, y + height)
        box = Box(name, corners, location, is_crowd, outline, is_difficult)
        match entry:
            # CVAT writes a rotated box as the unrotated box and an angle.
            case {"attributes": {"rotation": angle}} if outline is None:
                return shapes.rotated(box, parse_number(angle))
    except ValueError:
        return None
    return box
