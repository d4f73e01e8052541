"""Tells the values of classes from those of smoothed edges and stray pixels.

The test is a value's fraction of solid pixels, and not its rarity: a class covers areas, however
small, while a blend lies only on edges and a stray pixel lies alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.vision.data.segmentation import edges
from pipetrain.builtin.vision.data.segmentation.classes import ClassOptions, ValueReader, ValueTable
from pipetrain.builtin.vision.data.segmentation.edges import TOLERANCE, coordinates, distances
from pipetrain.builtin.vision.data.segmentation.records import WHITE, Mask, MaskKind, MaskRecord
from pipetrain.toolkit import first_few

_MIN_BLENDS = 3
_MAX_SPECK_PIXELS, _MIN_LINE_PIXELS = 3, 8
_MAX_STRAY_FRACTION = 0.002
_MAX_CLASSES = 256
_MAX_HALO_FRACTION, _MIN_HALO_PIXELS = 0.1, 100
_IN_PATCHES = "in small patches or lines, as a rare class or as smoothing would"


@dataclass(frozen=True)
class MaskRepair:
    """Removes smoothed edges or stray pixels from a mask, before its values become classes."""

    reader: ValueReader
    class_values: tuple[int, ...] = ()
    """If edges are smoothed, the values that every pixel is snapped to."""
    is_stated: bool = False
    """Whether the pipeline or the export lists the `class_values`, so that none is missing."""
    hides_blends: bool = False
    """Whether a blend may equal a class's value, as the 1 between a 0 and a 2 does."""
    strays: tuple[int, ...] = ()

    def __call__(self, mask: Mask) -> Mask:
        pixels, by_color = self.reader.pixels_of(mask), self.reader.by_color
        if not self.class_values:
            pixels = edges.replace_strays(pixels, self.strays)
        elif self.hides_blends or not np.isin(pixels, self.class_values).all():
            if by_color and not self.is_stated:
                self._require_known(pixels, mask.is_lossy)
            pixels = edges.snap_to_classes(pixels, self.class_values, by_color)
        kind = MaskKind.COLOR if by_color else MaskKind.GRAY
        return Mask(kind, pixels, orientation=mask.orientation)

    def _require_known(self, pixels: np.ndarray, is_lossy: bool) -> None:
        if unknown := edges.unexplained_colors(pixels, self.class_values, is_lossy):
            raise _ambiguity(self.reader, self.class_values, unknown, _IN_PATCHES)

    def describe(self) -> str:
        if self.class_values:
            advice = " So do those of a very thin class, unless `classes` gives its value."
            return (
                "The masks have smoothed edges, whose pixels go to the nearest class beside them."
                + advice * (not self.is_stated)
            )
        listed = first_few([self.reader.format(value) for value in self.strays], 8)
        return (
            f"Only lone pixels have {listed}, and take their neighbours' class. If that is a "
            "class, add it to `classes`."
        )


def choose_repair(masks: Sequence[MaskRecord], options: ClassOptions) -> MaskRepair | None:
    reader = options.reader(masks)
    repair = _ValueStatistics(masks, reader, options).repair()
    if repair and repair.class_values and not reader.by_color and not reader.gray_palettes:
        by_color = replace(reader, by_color=True)
        if any(mask.kind == MaskKind.PALETTE for mask in masks):  # Palette indices do not blend.
            return _ValueStatistics(masks, by_color, options).repair()
    return repair


class _ValueStatistics:
    """Each distinct value's counts from `count_pixel_kinds`, summed over a set of masks."""

    def __init__(
        self, masks: Sequence[MaskRecord], reader: ValueReader, options: ClassOptions
    ) -> None:
        self._reader, self._masks, self._edges = reader, masks, options.edges
        self._per_mask = per_mask = np.concatenate([mask.values for mask in masks])
        values = np.concatenate([reader.values_of(mask) for mask in masks])
        self.values, self._indices = np.unique(values, return_inverse=True)
        self.pixels, self.solid, self.joined, self.between = (
            np.bincount(self._indices, per_mask[kind])
            for kind in ("pixels", "solid", "joined", "between")
        )
        self._points = coordinates(self.values, reader.by_color)
        self._is_area = (5 * self.solid >= self.pixels) & (self.solid > 0)
        self._is_blend = ~self._is_area & (4 * self.between >= self.pixels)
        self._is_lossy = any(mask.is_lossy for mask in masks)
        stated = options.stated(reader)
        self._has_table = isinstance(stated, ValueTable)
        self._class_count = len(stated.names if isinstance(stated, ValueTable) else stated or ())
        ignored = set() if reader.by_color else {options.ignore_index}
        self._voids = set(self.values.tolist()) & (options.void_values(reader) | ignored)
        self._known = _stated_values(stated) | self._voids
        """The values that are stated to have a meaning."""
        self._is_known = np.isin(self.values, list(self._known))

    def repair(self) -> MaskRepair | None:
        if not self._is_area.any() and not self._is_lossy:
            return None  # Nothing has edges.
        blends = self._is_blend & ~self._is_known
        if self._are_class_numbers(self.values[self._is_area]) and self._is_area.sum() > 1:
            # Among class numbers, a value that lies only on edges is a class of thin objects.
            in_use = self.values[self._is_area & (self.values != WHITE)]
            is_dense = 2 * len(in_use) > in_use.max()
            blends &= self.values >= max(self._class_count, in_use.max() * is_dense)
        is_smoothed = self._is_lossy or self._edges == "smoothed" or blends.sum() >= _MIN_BLENDS
        if is_smoothed or self._has_edge_level(blends):
            hides_blends = self._edges == "smoothed"
            return MaskRepair(self._reader, self._class_values(), self._has_table, hides_blends)
        self._require_no_halos()
        strays = self._strays()
        return MaskRepair(self._reader, strays=strays) if strays else None

    def _has_edge_level(self, blends: np.ndarray) -> bool:
        """Whether one or two values that lie only between others are blends, and not borders."""
        ambiguous = blends & (2 * self.between >= self.pixels) & self._any_mask_has("joined", 4)
        if not ambiguous.any() or self._are_class_numbers(self.values[~ambiguous]):
            return False
        if not self._class_count:
            where = "only on edges, as a class of borders or as smoothing would"
            raise self._ambiguity(ambiguous, where)
        return self._has_table or self._class_count < len(self.values) - len(self._voids)

    def _require_no_halos(self) -> None:
        """Stops at blended class numbers, which show only as thin lines between other classes."""
        on_edges = (self.pixels - self.solid).sum()
        if self.between[self._is_area].sum() > max(_MAX_HALO_FRACTION * on_edges, _MIN_HALO_PIXELS):
            worst = self._reader.format(int(self.values[(self.between * self._is_area).argmax()]))
            raise InputError(
                f"in the masks, thin lines of values such as {worst} run between other classes, as "
                'they do after resizing with blending; set edges = "smoothed" to give those pixels '
                'to the classes beside them, or "exact" if they were drawn so',
                option="edges",
            )

    def _strays(self) -> tuple[int, ...]:
        # Where stray pixels are many, some of them touch by chance.
        is_scattered = (self.solid == 0) & (3 * self.joined <= 2 * self.pixels)
        is_speck = is_scattered | ~self._any_mask_has("joined", _MAX_SPECK_PIXELS + 1)
        is_speck &= ~self._is_known
        is_speck &= self.pixels <= max(_MAX_STRAY_FRACTION * self.pixels.sum(), 1)
        others = self.values[~is_speck]
        if len(others) < 2 and not self._has_table:
            return ()
        last = None
        if self._are_class_numbers(others) and not self._has_table:
            # A rare value below the last class number is a class.
            last = max(others[others != WHITE].max(), self._class_count - 1)
            is_speck &= self.values > last
        elif not self._has_table and len(others) - len(self._voids) < self._class_count:
            return ()
        # Points, such as the centres of cells, can be a class too.
        ambiguous = is_speck & (np.bincount(self._indices) >= max(3, len(self._masks) / 2))
        if last is not None:
            ambiguous &= self.values == last + 1
        else:
            ambiguous &= self._distances(others, self._points) > TOLERANCE
        if ambiguous.any() and not self._class_count:
            where = "in lone pixels, as a class of points or as dirt would"
            raise self._ambiguity(ambiguous, where)
        return tuple(self.values[is_speck].tolist())

    def _class_values(self) -> tuple[int, ...]:
        """The stated values and those that fill areas, without near copies of either."""
        classes = sorted(self._known)
        is_flat = (2 * self.solid >= self.pixels) & (not self._is_lossy)
        for index in sorted(np.flatnonzero(self._is_area), key=lambda index: -self.solid[index]):
            distance = self._distances(classes, self._points[index : index + 1])[0]
            if distance > TOLERANCE or (distance and is_flat[index] and not self._has_table):
                classes.append(int(self.values[index]))
            if len(classes) > len(self._known) + _MAX_CLASSES:
                raise InputError(f"the masks have over {_MAX_CLASSES} values, and blends of them")
        if self._has_table:
            return tuple(sorted(classes))
        are_close = (np.diff(sorted(classes)) <= TOLERANCE).any()
        if are_close and self._are_class_numbers(np.array(classes)):
            # Between close class numbers, a thin class would be taken for a blend.
            is_drawn = self._is_area | ~self._is_blend & self._any_mask_has("joined", 4)
            classes += self.values[is_drawn & (self.values <= max({*classes} - {WHITE}))].tolist()
        elif not self._reader.by_color:
            classes = self._with_black_and_white(classes)
        self._require_explained(classes := sorted({*classes}))
        return tuple(classes)

    def _with_black_and_white(self, levels: list[int]) -> list[int]:
        """Restores 0 and 255, which JPEG shifts, and which smoothing takes from a thin line."""
        if len(levels) == 1:
            opposite = (end for end in (0, WHITE) if abs(end - levels[0]) > WHITE - TOLERANCE)
            levels = [*levels, *opposite]
            if len(levels) == 1 or np.abs(self.values - levels[-1]).min() > 2 * TOLERANCE:
                raise self._ambiguity(self._is_blend, "on edges, and no second value fills an area")
        ends = {level: end for level in levels for end in (0, WHITE) if abs(level - end) <= 4}
        return [ends.get(level, level) for level in levels]

    def _require_explained(self, classes: Sequence[int]) -> None:
        """Stops at a value that may be a class too small or thin to stand out among the blends."""
        is_far = self._distances(classes, self._points) > 2 * TOLERANCE
        per_mask = self._per_mask
        is_patch = (per_mask["solid"] >= 4) & (5 * per_mask["solid"] >= per_mask["pixels"])
        ambiguous = is_far & (np.bincount(self._indices, is_patch) > 0)
        if not self._reader.by_color:
            # No blend lies outside the levels that it joins, though sharpening overshoots a little.
            slack = max(2 * TOLERANCE, (classes[-1] - classes[0]) / 3)
            is_outside = (self.values < classes[0] - slack) | (self.values > classes[-1] + slack)
            owners = np.repeat(range(len(self._masks)), [len(mask.values) for mask in self._masks])
            in_each_mask = np.bincount(owners, per_mask["pixels"] * is_outside[self._indices])
            ambiguous |= is_outside & (in_each_mask.max() >= _MIN_LINE_PIXELS)
        if ambiguous.any() or len(classes) < 2:
            raise self._ambiguity(ambiguous if ambiguous.any() else is_far, _IN_PATCHES, classes)

    def _distances(self, values: Sequence[int] | np.ndarray, points: np.ndarray) -> np.ndarray:
        return distances(points, coordinates(values, self._reader.by_color))

    def _any_mask_has(self, kind: str, count: int) -> np.ndarray:
        """For each value, whether any single mask has at least `count` pixels of this kind."""
        return np.bincount(self._indices, self._per_mask[kind] >= count) > 0

    def _are_class_numbers(self, values: np.ndarray) -> bool:
        """Whether the values number the classes, instead of being a few distant grey levels."""
        not_white = values[values != WHITE]
        if self._reader.by_color or not len(not_white) or set(values.tolist()) == {0, WHITE}:
            return False
        return bool(not_white.max() < max(32, 4 * len(not_white)))

    def _ambiguity(self, chosen: np.ndarray, where: str, classes: Sequence[int] = ()) -> InputError:
        ambiguous = self.values[chosen][np.argsort(-self.solid[chosen], kind="stable")].tolist()
        certain = classes or self.values[self._is_area].tolist()
        return _ambiguity(self._reader, certain, ambiguous, where)


def _ambiguity(
    reader: ValueReader, certain: Sequence[int], others: Sequence[int], where: str
) -> InputError:
    areas, rest = ([reader.format(value) for value in values] for values in (certain, others))
    first = (areas or rest)[0]
    example = f'"{first}"' if reader.by_color else first
    return InputError(
        f"the masks have {first_few(areas, 40)} in areas, and {first_few(rest, 5)} {where}; give "
        f"each class its value, as in classes = {{ ground = {example}, ... }}",
        option="classes",
    )


def _stated_values(stated: Sequence[str] | ValueTable | None) -> set[int]:
    return set(stated.labels) if isinstance(stated, ValueTable) else set()


def jpeg_has_merged_classes(masks: Sequence[MaskRecord], options: ClassOptions) -> bool:
    """Whether class values lie so close together that JPEG's errors cannot be undone."""
    reader = options.reader(masks)
    known = _stated_values(options.stated(reader))
    for mask in masks:
        counts, values = mask.values, np.array(reader.values_of(mask))
        # JPEG can shift a whole flat block by one, but rarely next to the unshifted value.
        areas = values[(2 * counts["solid"] >= counts["pixels"]) & (counts["solid"] >= 64)]
        if not mask.is_lossy:
            known.update(areas.tolist())
        elif not reader.by_color and _has_near_pair(areas[areas < WHITE - TOLERANCE], False):
            return True
    return _has_near_pair(np.array(sorted(known)), reader.by_color)


def _has_near_pair(values: np.ndarray, by_color: bool) -> bool:
    points = coordinates(values, by_color)
    return bool((distances(points, points, nth=2) <= TOLERANCE).any())
