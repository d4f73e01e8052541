"""Decides which class each value in a set of masks stands for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.vision.data.segmentation.records import (
    GRAY_STEP,
    WHITE,
    Mask,
    MaskKind,
    MaskRecord,
)
from pipetrain.toolkit import Rule, first_few

Value = int | str | Sequence[int]
"""A number, "#rrggbb" or [red, green, blue]."""


@dataclass(frozen=True)
class ValueTable:
    """The class names, and each value's class number or VOID. Values may share a class."""

    names: Sequence[str]
    labels: Mapping[int, int]


@dataclass(frozen=True)
class DeclaredClasses:
    """The classes that an export lists in `file`, for masks of `numbers` and of `colors`."""

    file: str
    numbers: Sequence[str] | ValueTable
    colors: Sequence[tuple[str, int]] = ()


StatedClasses = int | Sequence[str] | Mapping[str, Value] | None

VOID = -1
_MAX_CLASSES, _MAX_LISTED = 32_000, 12
_MIN_SHARP_FRACTION = 0.9


@dataclass(frozen=True)
class ValueReader:
    """Reads the pixels of every mask of a data set as the same kind of value."""

    by_color: bool
    """Whether values are colours, instead of grey levels or palette indices."""
    gray_palettes: bool = False
    """Whether a palette entry's value is its grey level, instead of its index."""

    def values_of(self, mask: MaskRecord) -> list[int]:
        """The mask's distinct values."""
        if self.by_color:
            return list(mask.values["color"].tolist())
        by_level = self._is_gray_palette(mask.kind)
        return list((mask.values["color"] & 255 if by_level else mask.values["number"]).tolist())

    def pixels_of(self, mask: Mask) -> np.ndarray:
        """Each pixel's value."""
        if self.by_color:
            return mask.colors_of(mask.pixels)
        by_level = mask.kind == MaskKind.COLOR or self._is_gray_palette(mask.kind)
        return mask.colors_of(mask.pixels) & 255 if by_level else mask.pixels

    def _is_gray_palette(self, kind: int) -> bool:
        return self.gray_palettes and kind == MaskKind.PALETTE

    def format(self, value: int) -> str:
        return f"#{value:06x}" if self.by_color else str(value)


@dataclass(frozen=True)
class LabelMap:
    """The class names, and the class number (or VOID) of each value that `reader` may find."""

    reader: ValueReader
    names: Sequence[str]
    labels: Mapping[int, int]
    is_thresholded: bool
    """Whether the masks are black and white with blurred edges, and are cut at 128."""
    note: str = ""


@dataclass(frozen=True)
class ClassOptions:
    """What the pipeline and the export say about the masks' values."""

    classes: StatedClasses
    void: Value | None
    ignore_index: int | None
    """The label that the pipeline's task or loss leaves out."""
    edges: Literal["exact", "smoothed"] | None = None
    declared: DeclaredClasses | None = None

    def reader(self, masks: Sequence[MaskRecord]) -> ValueReader:
        stated = self.classes.values() if isinstance(self.classes, Mapping) else ()
        given = [*stated, *([] if self.void is None else [self.void])]
        wants_colors = not all(isinstance(value, int) for value in given)
        if self.classes is None and self.declared and self.declared.colors:
            in_patches = (mask.values["color"][mask.values["joined"] > 3] for mask in masks)
            drawn = {color for colors in in_patches for color in colors}
            wants_colors |= drawn <= {color for _, color in self.declared.colors}
        return _choose_reader(masks, wants_colors)

    def stated(self, reader: ValueReader) -> Sequence[str] | ValueTable | None:
        """The known classes. Bare names belong to the values 0, 1, ..., or to sorted levels."""
        if isinstance(self.classes, Mapping):
            return ValueTable(list(self.classes), _labels_from_table(self.classes, reader))
        if isinstance(self.classes, int):
            return [str(number) for number in range(self.classes)]
        if self.classes is not None or self.declared is None:
            return self.classes
        if not reader.by_color:
            return self.declared.numbers
        if not self.declared.colors:
            raise InputError(
                f"the masks are in colour, and {self.declared.file} gives its classes no colours; "
                'give each its own, as in classes = { road = "#804080" }',
                option="classes",
            )
        return value_table(self.declared.colors, self.declared.file)

    def void_values(self, reader: ValueReader) -> set[int]:
        return set() if self.void is None else {_as_value(self.void, reader, "void")}


def value_table(values: Sequence[tuple[str, int]], file: str) -> ValueTable:
    """From (name, value) pairs. A name such as "void" marks ignored pixels, and is no class."""
    names = list(dict.fromkeys(name for name, _ in values if not is_void_name(name)))
    numbers, named = {name: number for number, name in enumerate(names)}, dict[int, str]()
    for name, value in values:
        if numbers.get(other := named.setdefault(value, name)) != numbers.get(name):
            raise InputError(
                f"in {file}, {other!r:.60} and {name!r:.60} have the same value or colour, so the "
                "masks cannot tell them apart; give each class its own here",
                option="classes",
            )
    return ValueTable(names, {value: numbers.get(name, VOID) for value, name in named.items()})


def is_void_name(name: str) -> bool:
    return name.lower().strip("_") in ("void", "ignore", "ignored")


def choose_label_map(
    masks: Sequence[MaskRecord], train: Sequence[MaskRecord], options: ClassOptions
) -> LabelMap:
    reader, ignore_index = options.reader(masks), options.ignore_index
    pixel_counts: Counter[int] = Counter()
    for mask in masks:
        counts = mask.values["pixels"].tolist()
        pixel_counts.update(dict(zip(reader.values_of(mask), counts, strict=True)))
    train_values = {value for mask in train for value in reader.values_of(mask)}
    voids, stated = options.void_values(reader), options.stated(reader)
    # An ignore_index that is no class number must be a value in the masks.
    ignored = set() if reader.by_color or ignore_index is None else {ignore_index}
    is_thresholded = False

    if isinstance(stated, ValueTable):
        names, labels = list(stated.names), dict(stated.labels)
    elif reader.by_color:
        colors = sorted(train_values - voids)
        names = list(map(reader.format, colors))
        labels = {color: number for number, color in enumerate(colors)}
        if stated is not None:
            raise InputError(
                "the masks are in colour, so give each class its own, as in classes = { road = "
                f'"#804080" }}; they have {first_few(names, 40)}',
                option="classes",
            )
    elif (
        not Rule.MASK_EDGE_REPAIR.applies()  # Otherwise the edges have been repaired already.
        and _are_blurred(pixel_counts)
        and len(stated or "01") == 2
    ):
        names, labels = list(stated or "01"), {level: int(level > 127) for level in range(256)}
        is_thresholded = True
    else:
        # Without names, the largest value is a class only if it is not the ignore_index.
        class_count = max(pixel_counts) if stated is None else len(stated)
        beyond = {value for value in ignored if value == WHITE or value >= class_count}
        values = set(pixel_counts) - voids - beyond
        names, labels = _classes_from_numbers(values, train_values, stated)
        if Rule.VOID_MASK_CHECKS.applies() and WHITE not in {*labels, *voids, *ignored}:
            _require_white_is_void(pixel_counts, [set(reader.values_of(mask)) for mask in masks])
        voids |= {WHITE} - labels.keys()
    voids |= ignored - labels.keys()
    if not 2 <= len(names) <= _MAX_CLASSES:
        raise InputError(
            f"it takes 2 to {_MAX_CLASSES:,} classes, and there are {len(names):,}; the masks "
            f"hold {first_few(list(map(reader.format, sorted(pixel_counts))), _MAX_LISTED)}",
            option="classes",
        )
    label_map = LabelMap(reader, names, labels | dict.fromkeys(voids, VOID), is_thresholded)
    return replace(label_map, note=_describe(label_map, pixel_counts))


def _require_white_is_void(pixels: Counter[int], values_by_mask: Sequence[set[int]]) -> None:
    """Stops if 255 may be the objects, which as void would leave training and every score."""
    rest = pixels.total() - pixels[0] - pixels[WHITE]
    others_are_rare = 20 * rest < min(pixels[0], pixels[WHITE])
    occur_together = any({1, WHITE} <= values for values in values_by_mask)
    alternates_with_one = pixels.keys() == {0, 1, WHITE} and not occur_together
    if others_are_rare or alternates_with_one:
        raise InputError(
            f"255 fills {pixels[WHITE] / pixels.total():.1%} of the masks, and the values from 1 "
            f"to 254 {rest / pixels.total():.2%}, so it may be a class or mark pixels that do not "
            "count; set void = 255, or give each class its value, as in classes = { ground = 0, "
            "thing = 255 }",
            option="classes",
        )


def _choose_reader(masks: Sequence[MaskRecord], wants_colors: bool) -> ValueReader:
    kinds = {mask.kind for mask in masks}
    palettes = (mask.values for mask in masks if mask.kind == MaskKind.PALETTE)
    entries = {entry for palette in palettes for entry in palette[["number", "color"]].tolist()}
    # A PNG optimiser gives each file a different palette, so that the indices mean nothing.
    are_shuffled = len({number for number, _ in entries}) < len(entries)
    are_gray = all(color == (color & 255) * GRAY_STEP for _, color in entries)
    by_color = wants_colors or MaskKind.COLOR in kinds or (are_shuffled and not are_gray)
    return ValueReader(by_color, are_gray and (are_shuffled or MaskKind.GRAY in kinds))


def _as_value(value: Value, reader: ValueReader, option: str) -> int:
    if isinstance(value, str):
        return int(value.removeprefix("#"), 16)
    if not isinstance(value, int):
        return value[0] << 16 | value[1] << 8 | value[2]
    if reader.by_color and not 0 <= value <= WHITE:
        raise InputError(f'the masks are in colour, so give {value} as "#rrggbb"', option=option)
    return value * GRAY_STEP if reader.by_color else value


def _labels_from_table(stated: Mapping[str, Value], reader: ValueReader) -> dict[int, int]:
    labels: dict[int, int] = {}
    for number, (name, value) in enumerate(stated.items()):
        if (first := labels.setdefault(_as_value(value, reader, "classes"), number)) != number:
            other = list(stated)[first]
            raise InputError(f'"{other}" and "{name}" have the same value', option="classes")
    return labels


def _are_blurred(pixels: Mapping[int, int]) -> bool:
    """Whether masks are blurred black and white. No class numbers crowd just below 255."""
    near_white = sum(224 <= value < WHITE for value in pixels)
    at_the_ends = sum(count for value, count in pixels.items() if not 32 <= value < 224)
    is_bytes = min(pixels) >= 0 and max(pixels) <= WHITE
    is_mostly_sharp = at_the_ends >= _MIN_SHARP_FRACTION * sum(pixels.values())
    return is_bytes and near_white >= 4 and is_mostly_sharp


def _classes_from_numbers(
    values: set[int], train_values: set[int], stated: Sequence[str] | None
) -> tuple[list[str], dict[int, int]]:
    """Names and labels. Values are class numbers, unless they are a few distant grey levels."""
    trained = sorted(value for value in values & train_values if value >= 0)
    largest = max((value for value in trained if value != WHITE), default=0)
    is_black_and_white = WHITE in values and values <= {0, WHITE}
    levels = [0, WHITE] if is_black_and_white else trained
    if stated is None:
        are_levels = is_black_and_white or largest >= max(32, 4 * len(trained))
        names = list(map(str, levels if are_levels else range(largest + 1)))
    else:
        is_spread = is_black_and_white or largest >= 2 * len(stated)
        names, are_levels = list(stated), is_spread and len(levels) == len(stated)
    numbers = levels if are_levels else range(len(names))
    return names, {value: label for label, value in enumerate(numbers)}


def _describe(label_map: LabelMap, pixels: Counter[int]) -> str:
    if label_map.is_thresholded:
        return "The masks are black and white with blurred edges, so from 128 up is class 1."
    value_of = {label: label_map.reader.format(value) for value, label in label_map.labels.items()}
    parts = [
        name
        if value_of.get(number) in (name, str(number), None)
        else f"{name} ({value_of[number]})"
        for number, name in enumerate(label_map.names)
    ]
    listed = first_few(parts, _MAX_LISTED)
    note = f"The masks have {len(parts):,} classes, numbered from 0: {listed}."
    if void_values := [value for value in sorted(pixels) if label_map.labels.get(value) == VOID]:
        share = sum(pixels[value] for value in void_values) / pixels.total()
        listed = " and ".join(map(label_map.reader.format, void_values))
        note += (
            f" {listed} marks void pixels, which count in no score; they are {share:.1%} of all."
        )
    return note
