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
    Declared,
    ValueTable,
    is_void_name,
    value_table,
)
from pipetrain.builtin.vision.data.segmentation.painting import BACKGROUND

_Listed = list[tuple[str, int | None]]
_MOST_BYTES = 2**21
_VOC_VOID, _WHITE = 0xE0E0C0, 255
_VOC = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


def _voc_colour(number: int) -> int:
    """A number's bits go to red, green and blue in turn, from their highest bit down."""
    return sum((number >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


PASCAL_VOC = Declared(
    "Pascal VOC",
    _VOC.split(),
    [*((name, _voc_colour(at)) for at, name in enumerate(_VOC.split())), ("void", _VOC_VOID)],
)
_CITYSCAPES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip
CITYSCAPES = Declared(
    "Cityscapes' benchmark",
    value_table([(_CITYSCAPES.get(it, "void"), it) for it in (*range(34), _WHITE)], "Cityscapes"),
)
"""The 19 classes that it scores, by their ids. The other ids are void."""


def declared_in(folder: LabelFolder) -> Declared | None:
    """Roboflow has a file in each split's folder, and all must agree."""
    found = []
    for file in folder.images.others:
        if read := _READERS.get(basename(file).lower()):
            try:
                found.append(read(folder, file))
            except InputError as error:
                raise InputError(
                    f"{error}. Mend it, or state the classes", option="classes"
                ) from None
    for other in found[1:]:
        if other.numbers != found[0].numbers or other.colours != found[0].colours:
            raise InputError(
                f"{found[0].file} and {other.file} list different classes; make them the same, or "
                "state the classes here",
                option="classes",
            )
    return found[0] if found else None


def of_ultralytics(file: str, names: Mapping[int, str], mapping: Any) -> Declared:
    """`mapping` is data.yaml's `label_mapping`, from the masks' values to numbers in `names`."""
    names = {0: BACKGROUND, 1: names[0]} if names.keys() == {0} else names
    if not mapping:
        return _numbered(file, sorted((number, name) for number, name in names.items()))
    void = dict.fromkeys(("ignore_label", "255", "", "~", "null"), "void")
    meant = {str(number): name for number, name in names.items()} | void
    if not isinstance(mapping, dict) or not all(
        re.fullmatch(r"-?[0-9]{1,9}", key) and isinstance(it, str) and it in meant
        for key, it in mapping.items()
    ):
        raise InputError(
            f"{file}: `label_mapping` must give each value one of the numbers in `names`"
        )
    # A value that is not mapped stays as it is.
    values = {**names, _WHITE: "void"} | {int(key): meant[it] for key, it in mapping.items()}
    kept = list(dict.fromkeys(name for _, name in sorted(names.items()) if not is_void_name(name)))
    numbers = {name: number for number, name in enumerate(kept)}
    return Declared(
        file, ValueTable(kept, {it: numbers.get(name, VOID) for it, name in values.items()})
    )


def _numbered(
    file: str, names: Sequence[tuple[int, str]], colours: Sequence[tuple[str, int]] = ()
) -> Declared:
    own = [name for _, name in names]
    if len(own) < 2:
        raise InputError(f"{file} lists fewer than two classes")
    is_plain = [number for number, _ in names] == list(range(len(names)))
    if is_plain and len(set(own)) == len(own) and not any(map(is_void_name, own)):
        return Declared(file, own, colours)
    void = [] if any(number == _WHITE for number, _ in names) else [("void", _WHITE)]
    return Declared(file, value_table([(name, it) for it, name in names] + void, file), colours)


def _by_line(file: str, listed: _Listed) -> Declared:
    """In a mask of one channel, a class's number is that of its line."""
    colours = [(name, colour) for name, colour in listed if colour is not None]
    return _numbered(file, list(enumerate(name for name, _ in listed)), colours)


def _lines(folder: LabelFolder, file: str, pattern: str, form: str) -> Iterator[re.Match[str]]:
    for place, line in folder.lines(file, _MOST_BYTES):
        if not line.startswith("#"):
            if len(line) > 1000 or not (found := re.fullmatch(pattern, line)):
                raise InputError(f"{folder.root / place}: it must be {form}, and is {line!r:.80}")
            yield found


def _colour(file: str, channels: Sequence[str | None]) -> int | None:
    if channels[0] is None:
        return None
    try:
        return int.from_bytes(bytes(int(it or "") for it in channels))
    except ValueError:
        raise InputError(
            f"{file}: {channels!r:.80} is no colour of three numbers up to 255"
        ) from None


def _labelmap(folder: LabelFolder, file: str) -> Declared:
    """CVAT's "Segmentation mask" and "PASCAL VOC"."""
    pattern = r"(.+?) *: *(?:(\d+) *, *(\d+) *, *(\d+) *)?(?::[^:]*){2}"
    lines = _lines(folder, file, pattern, "NAME:RED,GREEN,BLUE::")
    declared = _by_line(file, [(it[1], _colour(file, it.groups()[1:])) for it in lines])
    if not declared.colours or _VOC_VOID in dict(declared.colours).values():
        return declared
    return Declared(file, declared.numbers, [*declared.colours, ("void", _VOC_VOID)])


def _label_colors(folder: LabelFolder, file: str) -> Declared:
    """CVAT's "CamVid" and "Cityscapes"."""
    lines = _lines(folder, file, r"(?:(\d+)\s+(\d+)\s+(\d+)\s+)?(.+)", "RED GREEN BLUE NAME")
    listed = [(it[4], _colour(file, it.groups()[:3])) for it in lines]
    # CVAT leaves the background out if it is not one of the task's labels.
    if not any(colour == 0 or name == BACKGROUND or is_void_name(name) for name, colour in listed):
        listed.insert(0, (BACKGROUND, 0 if listed and listed[0][1] is not None else None))
    return _by_line(file, listed)


def _class_names(folder: LabelFolder, file: str) -> Declared:
    """labelme's."""
    return _by_line(file, [(line, None) for _, line in folder.lines(file, _MOST_BYTES)])


def _columns(folder: LabelFolder, file: str, *names: str) -> list[list[str]]:
    """Each row's cells in the columns that have these names."""
    path, encoding = folder.root / file, json.detect_encoding(folder.read(file, _MOST_BYTES))
    cells = pipetrain.read_table(path, dict.fromkeys(names, "text"), encoding=encoding)[[*names]]
    if cells.isna().any(axis=None):
        raise InputError(
            f"{folder.root / file}, row {cells.isna().any(axis=1).idxmax()}: a cell is empty"
        )
    return [[cell.strip() for cell in row] for row in cells.to_numpy().tolist()]


def _pixel_values(folder: LabelFolder, file: str) -> Declared:
    """Roboflow's."""
    rows = _columns(folder, file, "Pixel Value", "Class")
    if bad := [value for value, _ in rows if not re.fullmatch(r"[0-9]{1,9}", value)]:
        raise InputError(f"{folder.root / file}: {bad[0]!r:.80} is no pixel value")
    return _numbered(file, sorted((int(value), name) for value, name in rows))


def _class_dict(folder: LabelFolder, file: str) -> Declared:
    """As many copies of CamVid have."""
    rows = _columns(folder, file, "name", "r", "g", "b")
    return _by_line(file, [(name, _colour(file, channels)) for name, *channels in rows])


_READERS: dict[str, Callable[[LabelFolder, str], Declared]] = {
    "labelmap.txt": _labelmap,
    "label_colors.txt": _label_colors,
    "label_color.txt": _label_colors,
    "class_names.txt": _class_names,
    "_classes.csv": _pixel_values,
    "class_dict.csv": _class_dict,
}
