"""Reads the files in which tools list the classes of their masks."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from posixpath import basename
from typing import Any

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.segmentation.classes import (
    VOID,
    DeclaredClasses,
    ValueTable,
    is_void_name,
    value_table,
)
from pipetrain.builtin.vision.data.segmentation.painting import BACKGROUND
from pipetrain.builtin.vision.data.segmentation.records import WHITE

_NamesAndColors = list[tuple[str, int | None]]
_MAX_BYTES = 2**21
_VOC_VOID = 0xE0E0C0
_VOC_CLASSES = [
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair",
    "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa",
    "train", "tvmonitor",
]  # fmt: skip


def _voc_color(number: int) -> int:
    """A number's bits go to red, green and blue in turn, from their highest bit down."""
    return sum((number >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


_VOC_COLORS = [(name, _voc_color(number)) for number, name in enumerate(_VOC_CLASSES)]
PASCAL_VOC = DeclaredClasses("Pascal VOC", _VOC_CLASSES, [*_VOC_COLORS, ("void", _VOC_VOID)])
_CITYSCAPES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip
_CITYSCAPES_IDS = [(_CITYSCAPES.get(value, "void"), value) for value in (*range(34), WHITE)]
CITYSCAPES = DeclaredClasses("Cityscapes' benchmark", value_table(_CITYSCAPES_IDS, "Cityscapes"))
"""The 19 classes that the benchmark scores, by their ids. The other ids are void."""


def read_class_files(folder: LabelFolder) -> DeclaredClasses | None:
    """The classes that the folder's files list. Roboflow has one in each split; all must agree."""
    found = []
    for file in folder.images.others:
        if read := _READERS.get(basename(file).lower()):
            try:
                found.append(read(folder, file))
            except InputError as error:
                # A class file is read with no options, so the advice to set one would be wrong.
                cause = re.split("(?:;|, or) set multiline", str(error))[0]
                message = f"{cause}. Fix it, or state the classes"
                raise InputError(message, option="classes") from None
    for other in found[1:]:
        if other.numbers != found[0].numbers or other.colors != found[0].colors:
            raise InputError(
                f"{found[0].file} and {other.file} list different classes; make them the same, or "
                "state the classes here",
                option="classes",
            )
    return found[0] if found else None


def ultralytics_classes(file: str, names: Mapping[int, str], mapping: Any) -> DeclaredClasses:
    """`mapping` is data.yaml's `label_mapping`, from the masks' values to numbers in `names`."""
    names = {0: BACKGROUND, 1: names[0]} if names.keys() == {0} else names
    if not mapping:
        return _from_numbered(file, sorted(names.items()))
    void = dict.fromkeys(("ignore_label", "255", "", "~", "null"), "void")
    name_of = {str(number): name for number, name in names.items()} | void
    if not isinstance(mapping, dict) or not all(
        re.fullmatch(r"-?[0-9]{1,9}", key) and isinstance(target, str) and target in name_of
        for key, target in mapping.items()
    ):
        raise InputError(
            f"{file}: `label_mapping` must give each value one of the numbers in `names`"
        )
    # A value that is not mapped stays as it is.
    values = {**names, WHITE: "void"}
    values |= {int(key): name_of[target] for key, target in mapping.items()}
    kept = list(dict.fromkeys(name for _, name in sorted(names.items()) if not is_void_name(name)))
    numbers = {name: number for number, name in enumerate(kept)}
    labels = {value: numbers.get(name, VOID) for value, name in values.items()}
    return DeclaredClasses(file, ValueTable(kept, labels))


def _from_numbered(
    file: str, numbered: Sequence[tuple[int, str]], colors: Sequence[tuple[str, int]] = ()
) -> DeclaredClasses:
    if len(numbered) < 2:
        raise InputError(f"{file} lists fewer than two classes")
    numbers, names = [number for number, _ in numbered], [name for _, name in numbered]
    are_plain = len(set(names)) == len(names) and not any(map(is_void_name, names))
    if are_plain and numbers == list(range(len(numbers))):
        return DeclaredClasses(file, names, colors)
    values = [*zip(names, numbers, strict=True), *([] if WHITE in numbers else [("void", WHITE)])]
    return DeclaredClasses(file, value_table(values, file), colors)


def _from_lines(file: str, listed: _NamesAndColors) -> DeclaredClasses:
    """Numbers the classes by their lines, as masks with one channel do."""
    colors = [(name, color) for name, color in listed if color is not None]
    return _from_numbered(file, list(enumerate(name for name, _ in listed)), colors)


def _lines(folder: LabelFolder, file: str, pattern: str, form: str) -> Iterator[re.Match[str]]:
    for location, line in folder.lines(file, _MAX_BYTES):
        if not line.startswith("#"):
            if len(line) > 1000 or not (found := re.fullmatch(pattern, line)):
                raise InputError(
                    f"{folder.root / location}: it must be {form}, and is {line!r:.80}"
                )
            yield found


def _color(file: str, channels: Sequence[str | None]) -> int | None:
    if channels[0] is None:
        return None
    try:
        return int.from_bytes(bytes(int(channel or "") for channel in channels))
    except ValueError:
        raise InputError(
            f"{file}: {channels!r:.80} is no colour of three numbers up to 255"
        ) from None


def _labelmap(folder: LabelFolder, file: str) -> DeclaredClasses:
    """The labelmap.txt of CVAT's "Segmentation mask" and "PASCAL VOC"."""
    pattern = r"(.+?) *: *(?:(\d+) *, *(\d+) *, *(\d+) *)?(?::[^:]*){2}"
    lines = _lines(folder, file, pattern, "NAME:RED,GREEN,BLUE::")
    declared = _from_lines(file, [(line[1], _color(file, line.groups()[1:])) for line in lines])
    if not declared.colors or _VOC_VOID in dict(declared.colors).values():
        return declared
    return DeclaredClasses(file, declared.numbers, [*declared.colors, ("void", _VOC_VOID)])


def _label_colors(folder: LabelFolder, file: str) -> DeclaredClasses:
    """The label_colors.txt of CVAT's "CamVid" and "Cityscapes"."""
    lines = _lines(folder, file, r"(?:(\d+)\s+(\d+)\s+(\d+)\s+)?(.+)", "RED GREEN BLUE NAME")
    listed = [(line[4], _color(file, line.groups()[:3])) for line in lines]
    # CVAT leaves the background out if it is not one of the task's labels.
    if not any(color == 0 or name == BACKGROUND or is_void_name(name) for name, color in listed):
        listed.insert(0, (BACKGROUND, 0 if listed and listed[0][1] is not None else None))
    return _from_lines(file, listed)


def _class_names(folder: LabelFolder, file: str) -> DeclaredClasses:
    """The class_names.txt of labelme."""
    return _from_lines(file, [(line, None) for _, line in folder.lines(file, _MAX_BYTES)])


def _columns(folder: LabelFolder, file: str, *names: str) -> list[list[str]]:
    """Each row's cells in the columns that have these names."""
    path, encoding = folder.root / file, json.detect_encoding(folder.read(file, _MAX_BYTES))
    cells = pipetrain.read_table(path, dict.fromkeys(names, "text"), encoding=encoding)[[*names]]
    if cells.isna().any(axis=None):
        raise InputError(f"{path}, row {cells.isna().any(axis=1).idxmax()}: a cell is empty")
    return [[cell.strip() for cell in row] for row in cells.to_numpy().tolist()]


def _pixel_values(folder: LabelFolder, file: str) -> DeclaredClasses:
    """The _classes.csv of Roboflow."""
    rows = _columns(folder, file, "Pixel Value", "Class")
    if bad := [value for value, _ in rows if not re.fullmatch(r"[0-9]{1,9}", value)]:
        raise InputError(f"{folder.root / file}: {bad[0]!r:.80} is no pixel value")
    return _from_numbered(file, sorted((int(value), name) for value, name in rows))


def _class_dict(folder: LabelFolder, file: str) -> DeclaredClasses:
    """The class_dict.csv of many copies of CamVid."""
    rows = _columns(folder, file, "name", "r", "g", "b")
    return _from_lines(file, [(name, _color(file, channels)) for name, *channels in rows])


_READERS: dict[str, Callable[[LabelFolder, str], DeclaredClasses]] = {
    "labelmap.txt": _labelmap,
    "label_colors.txt": _label_colors,
    "label_color.txt": _label_colors,
    "class_names.txt": _class_names,
    "_classes.csv": _pixel_values,
    "class_dict.csv": _class_dict,
}
