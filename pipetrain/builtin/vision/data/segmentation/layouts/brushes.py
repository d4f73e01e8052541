"""Label Studio's brush labels as PNG or NumPy files. Each file holds one region of one task."""

import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.shared.image_files import SUFFIXES, DamagedImage, read_image_bytes
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.segmentation.painting import BACKGROUND, paint_regions
from pipetrain.builtin.vision.data.segmentation.records import MAX_VALUES, read_mask
from pipetrain.toolkit import list_classes

# The tag is the name of the labelling control, and the last number counts a label's regions.
_NAME = re.compile(
    r"(?:^|/)task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-[^-/]*-[^-/]+-(?P<label>[^/]+)"
    r"-\d+\.(?:png|npy)$",
    re.IGNORECASE,
)


def brush_files(index: ImageIndex) -> list[str]:
    return [file for file in (*index.files, *index.others) if _NAME.search(file)]


class Brushes:
    """`sources` maps each labelled photo to its first file and the bytes that `draw` takes."""

    def __init__(self, folder: LabelFolder) -> None:
        self._root = root = folder.root
        index = folder.images
        regions = {file: match for file in brush_files(index) if (match := _NAME.search(file))}
        labels = list_classes({match["label"] for match in regions.values()} - {BACKGROUND})
        self.classes = [BACKGROUND, *labels]
        if len(self.classes) > MAX_VALUES:
            raise InputError(f"{root} has brushes of over {MAX_VALUES - 1} labels", option="root")
        self.photos = ImageIndex.of([file for file in index.files if file not in regions])
        tasks: dict[str, list[str]] = {}
        for file, match in regions.items():
            tasks.setdefault(match["task"], []).append(file)
        urls = _task_urls(folder)
        are_named_by_task = any("task-" in photo for photo in self.photos.files)
        if not self.photos.files or not (urls or are_named_by_task):
            raise InputError(
                f"{root} has Label Studio's brush files, which hold neither the photos nor their "
                "names; put the photos there, with the project's export as JSON-MIN or CSV",
                option="root",
            )
        self.sources: dict[str, tuple[str, bytes]] = {}
        for task, files in tasks.items():
            try:
                if len({regions[file]["annotation"] for file in files}) > 1:
                    raise LookupError(f"task {task} has several annotations; keep the files of one")
                photo = self._photo(task, urls.get(task, ()))
                if photo in self.sources:
                    raise LookupError(f"{photo} has a mask already, {self.sources[photo][0]}")
                parts = [self._part(file, regions[file]["label"]) for file in files]
            except (LookupError, DamagedImage) as error:
                folder.faults.add(files[0], str(error))
            else:
                self.sources[photo] = files[0], json.dumps(parts).encode()

    def _photo(self, task: str, urls: Sequence[str]) -> str:
        for url in urls[:-1]:
            with suppress(LookupError):
                return self.photos.find_url(url)
        return self.photos.find_url(urls[-1] if urls else f"task-{task}")

    def _part(self, file: str, label: str) -> tuple[int, str, str]:
        """The digest makes the cache notice a change of the file."""
        digest = xxh3_128_hexdigest(read_image_bytes(self._root / file))
        return self.classes.index(label), file, digest

    def draw(self, source: bytes) -> np.ndarray:
        parts = json.loads(source)
        regions = ((number, self._painted(file)) for number, file, _ in parts)
        try:
            return paint_regions(regions)
        except ValueError as error:
            raise DamagedImage(str(error)) from error

    def _painted(self, file: str) -> np.ndarray:
        content = read_image_bytes(self._root / file)
        if file.lower().endswith(".png"):
            mask = read_mask(content, allow_blends=True)
            alpha = mask.colors_of(mask.pixels) & 255
        else:
            try:
                alpha = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
            except (ValueError, MemoryError) as error:
                raise ValueError(f"{file} is no NumPy array: {error}") from error
            if alpha.ndim != 2 or alpha.dtype.kind not in "buif" or not alpha.size:
                raise ValueError(f"{file} is not one picture of numbers")
        # A stroke has soft edges, and may be translucent throughout.
        return np.asarray(alpha > alpha.max() / 2)


def _task_urls(folder: LabelFolder) -> dict[str, list[str]]:
    """By task id, the task's values that look like the URL of a photo."""
    urls: dict[str, list[str]] = {}
    for file in folder.files(".json", ".csv"):
        for task in _tasks(folder, file):
            data = task["data"] if isinstance(task.get("data"), dict) else task
            found = list(filter(_is_photo_url, data.values()))
            if found and urls.setdefault(str(task.get("id")), found) != found:
                raise InputError(
                    f"{folder.root} has exports of several projects; keep one", option="root"
                )
    return urls


def _is_photo_url(value: object) -> bool:
    parts = value.split("?") if isinstance(value, str) else []
    return any(part.lower().endswith(SUFFIXES) for part in parts)


def _tasks(folder: LabelFolder, file: str) -> list[dict[str, Any]]:
    path, tasks = folder.root / file, list[Any]()
    if file.lower().endswith(".csv"):
        with suppress(InputError):  # It is some other table.
            tasks = pipetrain.read_table(path, {"id": "text"}, others="text").to_dict("records")
    else:
        try:
            tasks = json.loads(folder.read(file))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
    return [task for task in tasks if isinstance(task, dict)] if isinstance(tasks, list) else []
