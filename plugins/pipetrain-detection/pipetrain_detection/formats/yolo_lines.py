"""What the numbers on a line of YOLO's labels mean."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pipetrain import InputError
from pipetrain_detection.formats import shapes
from pipetrain_detection.formats.labels import Box, parse_number

_SCALAR_COLUMNS = ("confidence", "track")


class Line(NamedTuple):
    location: str
    label: int
    values: Sequence[float]


def parse_line(location: str, text: str) -> Line:
    """Raises ValueError unless the line has a class number and at least four more numbers."""
    words = text.replace(";", " ").split()
    # Between spaces, a comma is a decimal mark.
    words = text.split(",") if len(words) == 1 else [word.rstrip(",") for word in words]
    label, *values = map(parse_number, words)
    if not label.is_integer() or label < 0 or len(values) < 4:
        raise ValueError
    return Line(location, int(label), values)


def infer_columns(lines: Sequence[Line], keypoints: int | None, is_stated: bool) -> Sequence[str]:
    """What the numbers mean. With `is_stated`, the export would declare any keypoints."""
    longer = [line for line in lines if len(line.values) > 4]
    counts = {len(line.values) for line in longer}
    if not longer:
        return ["box"]
    if keypoints is not None:
        if counts == {4 + keypoints}:
            return ["box", "keypoints"]
        odd = next(line for line in longer if len(line.values) != 4 + keypoints)
        raise _ambiguity(odd, "box keypoints", "box keypoints confidence")
    if odd_lines := [line for line in longer if len(line.values) % 2]:
        if len(odd_lines[0].values) == 5:
            raise _ambiguity(odd_lines[0], "box confidence", "confidence box", "box track")
        raise _ambiguity(odd_lines[0], "polygon confidence", "polygon track", "box keypoints")
    first = longer[0]
    if len(counts) == 1:
        has_flags = len(first.values) % 3 == 1 and all(
            set(line.values[6::3]) <= {0, 1, 2} for line in longer
        )
        if len(first.values) == 6 and (not is_stated or _end_in_ids(longer)):
            raise _ambiguity(first, "polygon", "box confidence track", "box keypoints")
        if has_flags or not is_stated:
            raise _ambiguity(first, "polygon", "box keypoints")
    if _end_in_ids(longer):
        raise _ambiguity(first, "polygon", "polygon confidence track")
    return ["polygon"]


def _end_in_ids(lines: Sequence[Line]) -> bool:
    return all(line.values[-1] >= 1 and line.values[-1].is_integer() for line in lines)


def _ambiguity(line: Line, *meanings: str) -> InputError:
    lists = " or ".join(str(meaning.split()).replace("'", '"') for meaning in meanings)
    return InputError(
        f"{line.location} has {len(line.values)} numbers after its class, which can mean several "
        f"things; say which, as in yolo_columns = {lists}",
        option="yolo_columns",
    )


def box_of(line: Line, name: str, columns: Sequence[str]) -> Box:
    """Four numbers are always a box. Raises ValueError if more do not fit the `columns`."""
    values = list(line.values)
    if len(values) > 4:
        start = next(index for index, column in enumerate(columns) if column not in _SCALAR_COLUMNS)
        before = columns[:start]
        after = [column for column in columns[start:] if column in _SCALAR_COLUMNS]
        if columns[start:] == ["box", *after]:
            # A tracker gives no id to an object that it has only just found.
            after = after[: len(values) - start - 4]
        end = len(values) - len(after)
        for column, value in zip([*before, *after], values[:start] + values[end:], strict=True):
            if not (value.is_integer() if column == "track" else 0 <= value <= 1):
                raise ValueError
        values = values[start:end]
        min_count, max_count = (6, math.inf) if {"polygon", "keypoints"} & {*columns} else (4, 4)
        if not min_count <= len(values) <= max_count:
            raise ValueError
        if "polygon" in columns:
            return shapes.polygon(name, values, line.location)
    x, y, width, height = values[:4]
    return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), line.location)


def dota_box(location: str, text: str) -> Box:
    """Four corners in pixels, a class's name, and 1 if it is difficult."""
    words = text.split()
    flag = words.pop() if len(words) > 9 and words[-1].isdecimal() else "0"
    if len(words) < 9:
        raise ValueError
    box = shapes.polygon(" ".join(words[8:]), list(map(parse_number, words[:8])), location)
    return box._replace(is_difficult=flag != "0")
