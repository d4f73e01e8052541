"""Decides which class each value in a set of masks stands for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.shared import first_few
from pipetrain.builtin.vision.data.segmentation.records import (
    COLOUR,
    GREY,
    ONE_GREY,
    PALETTE,
    Mask,
    MaskRecord,
)
from pipetrain.toolkit import Rule

Value = int | str | Sequence[int]
"""A number, "#rrggbb" or [red, green, blue]."""


@dataclass(frozen=True)
class ValueTable:
    """The classes, and the class number (or VOID) of each value. Values may share a class."""

    names: Sequence[str]
    labels: Mapping[int, int]


@dataclass(frozen=True)
class Declared:
    """The classes that an export lists in its `file`, for masks of numbers and of colours."""

    file: str
    numbers: Sequence[str] | ValueTable
    colours: Sequence[tuple[str, int]] = ()


Stated = int | Sequence[str] | Mapping[str, Value] | None

VOID = -1
_WHITE = 255
_MOST_CLASSES, _MOST_LISTED = 32_000, 12
_LEAST_UNBLURRED_SHARE = 0.9


@dataclass(frozen=True)
class Legend:
    """The classes, and the class number (or VOID) of each value that has one."""

    names: Sequence[str]
    labels: Mapping[int, int]
    by_colour: bool
    """Whether the values are colours, and not grey levels or places in a palette."""
    grey_palettes: bool = False
    """Whether a palette's entries count by their grey levels, and not by their places."""
    is_blurred: bool = False
    """Whether the masks are black and white with soft edges, and are cut at the middle grey."""
    note: str = ""

    def values_of(self, mask: MaskRecord) -> list[int]:
        if self.by_colour:
            return list(mask.values["colour"].tolist())
        by_level = self.grey_palettes and mask.kind == PALETTE
        return list((mask.values["colour"] & 255 if by_level else mask.values["number"]).tolist())

    def pixels_of(self, mask: Mask) -> np.ndarray:
        """Each pixel's value, as `values_of` reads it."""
        if self.by_colour:
            return mask.colours_of(mask.pixels)
        by_level = mask.kind == COLOUR or (self.grey_palettes and mask.kind == PALETTE)
        return mask.colours_of(mask.pixels) & 255 if by_level else mask.pixels

    def shown(self, value: int) -> str:
        return f"#{value:06x}" if self.by_colour else str(value)


@dataclass(frozen=True)
class Meanings:
    """What the pipeline and the export say about the masks' values."""

    classes: Stated
    void: Value | None
    ignore_index: int | None
    """The label that the pipeline's task or loss leaves out."""
    edges: Literal["exact", "smoothed"] | None = None
    declared: Declared | None = None

    def reader(self, masks: Sequence[MaskRecord]) -> Legend:
        """A legend without classes, which knows whether values are colours or numbers."""
        stated = self.classes.values() if isinstance(self.classes, Mapping) else ()
        given = [*stated, *([] if self.void is None else [self.void])]
        wants_colours = not all(isinstance(value, int) for value in given)
        if self.classes is None and self.declared and self.declared.colours:
            drawn = {
                it for mask in masks for it in mask.values["colour"][mask.values["joined"] > 3]
            }
            wants_colours |= drawn <= {colour for _, colour in self.declared.colours}
        return _how_to_read(masks, wants_colours)

    def stated(self, reader: Legend) -> Sequence[str] | ValueTable | None:
        """Names alone are those of the values from 0 up, or of levels from dark to light."""
        if isinstance(self.classes, Mapping):
            return ValueTable(list(self.classes), _from_table(self.classes, reader))
        if isinstance(self.classes, int):
            return [str(number) for number in range(self.classes)]
        if self.classes is not None or self.declared is None:
            return self.classes
        if not reader.by_colour:
            return self.declared.numbers
        if not self.declared.colours:
            raise InputError(
                f"the masks are in colour, and {self.declared.file} gives its classes no colours; "
                'give each its own, as in classes = { road = "#804080" }',
                option="classes",
            )
        return value_table(self.declared.colours, self.declared.file)

    def voids(self, reader: Legend) -> set[int]:
        return set() if self.void is None else {_as_value(self.void, reader, "void")}


def value_table(values: Sequence[tuple[str, int]], file: str) -> ValueTable:
    """Of names and their values. Those that tools give to pixels that do not count are no class."""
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


def choose_legend(
    masks: Sequence[MaskRecord], train: Sequence[MaskRecord], meanings: Meanings
) -> Legend:
    reader, ignored = meanings.reader(masks), meanings.ignore_index
    pixels: Counter[int] = Counter()
    for mask in masks:
        pixels.update(
            dict(zip(reader.values_of(mask), mask.values["pixels"].tolist(), strict=True))
        )
    voids, stated = meanings.voids(reader), meanings.stated(reader)
    # A label to ignore that is no class must be a value of the masks.
    ignored_value = set() if reader.by_colour or ignored is None else {ignored}

    if isinstance(stated, ValueTable):
        names, labels = list(stated.names), dict(stated.labels)
    elif reader.by_colour:
        found = sorted({it for mask in train for it in reader.values_of(mask)} - voids)
        if stated is not None:
            raise InputError(
                "the masks are in colour, so give each class its own, as in classes = { road = "
                f'"#804080" }}; they have {first_few(list(map(reader.shown, found)), 40)}',
                option="classes",
            )
        names, labels = list(map(reader.shown, found)), {it: at for at, it in enumerate(found)}
    elif not Rule.MASK_EDGE_REPAIR.applies() and _are_blurred(pixels) and len(stated or "01") == 2:
        # For a new run, edges are sharp by now.
        names, labels = list(stated or "01"), {it: int(it > 127) for it in range(256)}
        reader = replace(reader, is_blurred=True)
    else:
        beyond = {it for it in ignored_value if it == _WHITE or it >= _count(stated, pixels)}
        in_train = {it for mask in train for it in reader.values_of(mask)}
        names, labels = _from_numbers(set(pixels) - voids - beyond, in_train, stated)
        if Rule.VOID_MASK_CHECKS.applies() and _WHITE not in {*labels, *voids, *ignored_value}:
            _require_white_is_void(pixels, [set(reader.values_of(mask)) for mask in masks])
        voids |= {_WHITE} - labels.keys()
    voids |= ignored_value - labels.keys()
    if not 2 <= len(names) <= _MOST_CLASSES:
        found = sorted(pixels)
        raise InputError(
            f"it takes 2 to {_MOST_CLASSES:,} classes, and there are {len(names):,}; the masks "
            f"hold {first_few(list(map(reader.shown, found)), _MOST_LISTED)}",
            option="classes",
        )
    legend = replace(reader, names=names, labels=labels | dict.fromkeys(voids, VOID))
    return replace(legend, note=_in_words(legend, pixels))


def _require_white_is_void(pixels: Counter[int], each_mask: Sequence[set[int]]) -> None:
    """Taken for void by mistake, it would leave the objects out of training and of every score."""
    rest = pixels.total() - pixels[0] - pixels[_WHITE]
    are_few = 20 * rest < min(pixels[0], pixels[_WHITE])
    are_mixed = pixels.keys() == {0, 1, _WHITE} and not any({1, _WHITE} <= it for it in each_mask)
    if are_few or are_mixed:
        raise InputError(
            f"255 fills {pixels[_WHITE] / pixels.total():.1%} of the masks, and the values from 1 "
            f"to 254 {rest / pixels.total():.2%}, so it may be a class or mark pixels that do not "
            "count; set void = 255, or give each class its value, as in classes = { ground = 0, "
            "thing = 255 }",
            option="classes",
        )


def _count(stated: Sequence[str] | None, pixels: Mapping[int, int]) -> int:
    """Without names, the largest value is a class only if it is not the one to ignore."""
    return max(pixels) if stated is None else len(stated)


def _how_to_read(masks: Sequence[MaskRecord], wants_colours: bool) -> Legend:
    kinds = {mask.kind for mask in masks}
    entries = {
        entry
        for mask in masks
        if mask.kind == PALETTE
        for entry in mask.values[["number", "colour"]].tolist()
    }
    # A program that shrinks PNG files gives each its own palette, where places mean nothing.
    are_shuffled = len({number for number, _ in entries}) < len(entries)
    are_grey = all(colour == (colour & 255) * ONE_GREY for _, colour in entries)
    by_colour = wants_colours or COLOUR in kinds or (are_shuffled and not are_grey)
    return Legend((), {}, by_colour, are_grey and (are_shuffled or GREY in kinds))


def _as_value(value: Value, reader: Legend, option: str) -> int:
    if isinstance(value, str):
        return int(value.removeprefix("#"), 16)
    if not isinstance(value, int):
        return value[0] << 16 | value[1] << 8 | value[2]
    if reader.by_colour and not 0 <= value <= _WHITE:
        raise InputError(f'the masks are in colour, so give {value} as "#rrggbb"', option=option)
    return value * ONE_GREY if reader.by_colour else value


def _from_table(stated: Mapping[str, Value], reader: Legend) -> dict[int, int]:
    labels: dict[int, int] = {}
    for number, (name, value) in enumerate(stated.items()):
        if (first := labels.setdefault(_as_value(value, reader, "classes"), number)) != number:
            other = list(stated)[first]
            raise InputError(f'"{other}" and "{name}" have the same value', option="classes")
    return labels


def _are_blurred(pixels: Mapping[int, int]) -> bool:
    """No numbering of classes has several just below 255."""
    near_white = sum(224 <= value < _WHITE for value in pixels)
    at_the_ends = sum(count for value, count in pixels.items() if not 32 <= value < 224)
    is_bytes = min(pixels) >= 0 and max(pixels) <= _WHITE
    return (
        is_bytes
        and near_white >= 4
        and at_the_ends >= _LEAST_UNBLURRED_SHARE * sum(pixels.values())
    )


def _from_numbers(
    values: set[int], in_train: set[int], stated: Sequence[str] | None
) -> tuple[list[str], dict[int, int]]:
    """Values are class numbers, unless they are a few grey levels far apart, such as 0 and 255."""
    trained = sorted(it for it in values & in_train if it >= 0)
    largest = max((it for it in trained if it != _WHITE), default=0)
    is_black_and_white = _WHITE in values and values <= {0, _WHITE}
    levels = [0, _WHITE] if is_black_and_white else trained
    if stated is None:
        are_levels = is_black_and_white or largest >= max(32, 4 * len(trained))
        names = list(map(str, levels if are_levels else range(largest + 1)))
    else:
        is_spread = is_black_and_white or largest >= 2 * len(stated)
        names, are_levels = list(stated), is_spread and len(levels) == len(stated)
    numbers = levels if are_levels else range(len(names))
    return names, {value: label for label, value in enumerate(numbers)}


def _in_words(legend: Legend, pixels: Counter[int]) -> str:
    if legend.is_blurred:
        return "The masks are black and white with blurred edges, so from 128 up is class 1."
    shown = {label: legend.shown(value) for value, label in legend.labels.items()}
    parts = [
        name if shown.get(at) in (name, str(at), None) else f"{name} ({shown[at]})"
        for at, name in enumerate(legend.names)
    ]
    note = (
        f"The masks have {len(parts):,} classes, numbered from 0: {first_few(parts, _MOST_LISTED)}."
    )
    if voids := [value for value in sorted(pixels) if legend.labels.get(value) == VOID]:
        share = sum(pixels[value] for value in voids) / pixels.total()
        listed = " and ".join(map(legend.shown, voids))
        note += (
            f" {listed} marks void pixels, which count in no score; they are {share:.1%} of all."
        )
    return note
