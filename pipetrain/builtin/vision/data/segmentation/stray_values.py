"""Tells the values that stand for classes from smoothed edges and stray pixels.

It goes by each value's share of solid pixels, and not by how rare the value is: a class covers
areas, however small, while a blend lies only on edges and a stray pixel lies alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.shared import first_few
from pipetrain.builtin.vision.data.segmentation.classes import Legend, Meanings, ValueTable
from pipetrain.builtin.vision.data.segmentation.edges import (
    NEAR,
    coordinates,
    distances,
    foreign_colours,
    sharpened,
    without_strays,
)
from pipetrain.builtin.vision.data.segmentation.records import (
    COLOUR,
    GREY,
    PALETTE,
    Mask,
    MaskRecord,
)

_WHITE = 255
_LEAST_BLENDS = 3
_MOST_IN_A_SPECK, _LEAST_LINE = 3, 8
_MOST_STRAY_SHARE = 0.002
_MOST_PURE = 256
_MOST_HALO_SHARE, _LEAST_HALO = 0.1, 100
_IN_PATCHES = "in small patches or lines, as a rare class or as smoothing would"


@dataclass(frozen=True)
class Mending:
    """What is done to every mask's values before they are read as classes."""

    reader: Legend
    pure: tuple[int, ...] = ()
    """If edges are smoothed, the values that they lie between."""
    is_stated: bool = False
    """Whether those are known to be all."""
    hides_blends: bool = False
    """Whether a blend may be one of them, as the 1 between a 0 and a 2 is."""
    strays: tuple[int, ...] = ()

    def __call__(self, mask: Mask) -> Mask:
        pixels, by_colour = self.reader.pixels_of(mask), self.reader.by_colour
        if self.pure:
            if self.hides_blends or not np.isin(pixels, self.pure).all():
                if by_colour and not self.is_stated:
                    self._require_known(pixels, mask.is_lossy)
                pixels = sharpened(pixels, self.pure, by_colour)
        else:
            pixels = without_strays(pixels, self.strays)
        return Mask(COLOUR if by_colour else GREY, pixels, orientation=mask.orientation)

    def _require_known(self, pixels: np.ndarray, is_lossy: bool) -> None:
        if foreign := foreign_colours(pixels, self.pure, is_lossy):
            raise _doubt(self.reader, self.pure, foreign, _IN_PATCHES)

    def describe(self) -> str:
        if self.pure:
            advice = " So do those of a very thin class, unless `classes` gives its value."
            return (
                "The masks have smoothed edges, whose pixels go to the nearest class beside them."
                + advice * (not self.is_stated)
            )
        listed = first_few([self.reader.shown(value) for value in self.strays], 8)
        return (
            f"Only lone pixels have {listed}, and take their neighbours' class. If that is a "
            "class, add it to `classes`."
        )


def choose_mending(masks: Sequence[MaskRecord], meanings: Meanings) -> Mending | None:
    reader = meanings.reader(masks)
    mending = _Survey(masks, reader, meanings).mending()
    if mending and mending.pure and not reader.by_colour and not reader.grey_palettes:
        by_colour = replace(reader, by_colour=True)
        if any(mask.kind == PALETTE for mask in masks):  # Places in a palette do not blend.
            return _Survey(masks, by_colour, meanings).mending()
    return mending


class _Survey:
    """The values of a set of masks, with their counts from `measure` summed over it."""

    def __init__(self, masks: Sequence[MaskRecord], reader: Legend, meanings: Meanings) -> None:
        self._reader, self._masks, self._edges = reader, masks, meanings.edges
        self._each = each = np.concatenate([mask.values for mask in masks])
        read = np.concatenate([reader.values_of(mask) for mask in masks])
        self.values, self._places = np.unique(read, return_inverse=True)
        self.pixels, self.solid, self.joined, self.between = (
            np.bincount(self._places, each[kind])
            for kind in ("pixels", "solid", "joined", "between")
        )
        self._points = coordinates(self.values, reader.by_colour)
        self._is_area = (5 * self.solid >= self.pixels) & (self.solid > 0)
        self._is_blend = ~self._is_area & (4 * self.between >= self.pixels)
        self._is_lossy = any(mask.is_lossy for mask in masks)
        stated = meanings.stated(reader)
        self._is_table = isinstance(stated, ValueTable)
        self._count = len(stated.names if isinstance(stated, ValueTable) else stated or ())
        ignored = set() if reader.by_colour else {meanings.ignore_index}
        self._voids = set(self.values.tolist()) & (meanings.voids(reader) | ignored)
        self._known = _values_in(stated) | self._voids
        """The values that are stated to have a meaning."""
        self._is_known = np.isin(self.values, list(self._known))

    def mending(self) -> Mending | None:
        if not self._is_area.any() and not self._is_lossy:
            return None  # Nothing has edges.
        blends = self._is_blend & ~self._is_known
        if self._are_numbers(self.values[self._is_area]) and self._is_area.sum() > 1:
            # Within a numbering, a value that lies on edges is a class of thin things.
            in_use = self.values[self._is_area & (self.values != _WHITE)]
            is_dense = 2 * len(in_use) > in_use.max()
            blends &= self.values >= max(self._count, in_use.max() * is_dense)
        is_smoothed = self._is_lossy or self._edges == "smoothed" or blends.sum() >= _LEAST_BLENDS
        if is_smoothed or self._has_edge_level(blends):
            hides_blends = self._edges == "smoothed"
            return Mending(self._reader, self._pure(), self._is_table, hides_blends)
        self._require_no_halos()
        strays = self._strays()
        return Mending(self._reader, strays=strays) if strays else None

    def _has_edge_level(self, blends: np.ndarray) -> bool:
        """One or two values that only ever lie between others may be a blend, or a border class."""
        doubtful = blends & (2 * self.between >= self.pixels) & self._in_a_mask("joined", 4)
        if not doubtful.any() or self._are_numbers(self.values[~doubtful]):
            return False
        if not self._count:
            raise self._doubt(
                doubtful, "only on edges, as a class of borders or as smoothing would"
            )
        return self._is_table or self._count < len(self.values) - len(self._voids)

    def _require_no_halos(self) -> None:
        """Blended, class numbers give other class numbers, so only where they lie shows it."""
        on_edges = (self.pixels - self.solid).sum()
        if self.between[self._is_area].sum() > max(_MOST_HALO_SHARE * on_edges, _LEAST_HALO):
            worst = self._reader.shown(int(self.values[(self.between * self._is_area).argmax()]))
            raise InputError(
                f"in the masks, thin lines of values such as {worst} run between other classes, as "
                'they do after resizing with blending; set edges = "smoothed" to give those pixels '
                'to the classes beside them, or "exact" if they were drawn so',
                option="edges",
            )

    def _strays(self) -> tuple[int, ...]:
        # Where dirt is plentiful, some of it touches by chance.
        is_scattered = (self.solid == 0) & (3 * self.joined <= 2 * self.pixels)
        is_speck = is_scattered | ~self._in_a_mask("joined", _MOST_IN_A_SPECK + 1)
        is_speck &= ~self._is_known
        is_speck &= self.pixels <= max(_MOST_STRAY_SHARE * self.pixels.sum(), 1)
        others = self.values[~is_speck]
        if len(others) < 2 and not self._is_table:
            return ()
        last = None
        if self._are_numbers(others) and not self._is_table:
            # The numbering has a place for these already.
            last = max(others[others != _WHITE].max(), self._count - 1)
            is_speck &= self.values > last
        elif not self._is_table and len(others) - len(self._voids) < self._count:
            return ()
        # Points, such as the centres of cells, can be a class too.
        doubtful = is_speck & (np.bincount(self._places) >= max(3, len(self._masks) / 2))
        if last is not None:
            doubtful &= self.values == last + 1
        else:
            doubtful &= self._distances(others, self._points) > NEAR
        if doubtful.any() and not self._count:
            raise self._doubt(doubtful, "in lone pixels, as a class of points or as dirt would")
        return tuple(self.values[is_speck].tolist())

    def _pure(self) -> tuple[int, ...]:
        pure = sorted(self._known)
        is_flat = (2 * self.solid >= self.pixels) & (not self._is_lossy)
        for at in sorted(np.flatnonzero(self._is_area), key=lambda at: -self.solid[at]):
            distance = self._distances(pure, self._points[at : at + 1])[0]
            if distance > NEAR or (distance and is_flat[at] and not self._is_table):
                pure.append(int(self.values[at]))
            if len(pure) > len(self._known) + _MOST_PURE:
                raise InputError(f"the masks have over {_MOST_PURE} values, and blends of them")
        if self._is_table:
            return tuple(sorted(pure))
        if self._are_numbers(np.array(pure)) and (np.diff(sorted(pure)) <= NEAR).any():
            # A class of thin things is near the others here, and yet no blend.
            is_drawn = self._is_area | ~self._is_blend & self._in_a_mask("joined", 4)
            pure += self.values[is_drawn & (self.values <= max({*pure} - {_WHITE}))].tolist()
        elif not self._reader.by_colour:
            pure = self._with_black_and_white(pure)
        self._require_explained(pure := sorted({*pure}))
        return tuple(pure)

    def _with_black_and_white(self, levels: list[int]) -> list[int]:
        """JPEG shifts them a little, and smoothing leaves a thin white line nothing solid."""
        if len(levels) == 1:
            levels = [
                *levels,
                *(end for end in (0, _WHITE) if abs(end - levels[0]) > _WHITE - NEAR),
            ]
            if len(levels) == 1 or np.abs(self.values - levels[-1]).min() > 2 * NEAR:
                raise self._doubt(self._is_blend, "on edges, and no second value fills an area")
        ends = {level: end for level in levels for end in (0, _WHITE) if abs(level - end) <= 4}
        return [ends.get(level, level) for level in levels]

    def _require_explained(self, pure: Sequence[int]) -> None:
        """A small or thin class has too few solid pixels to stand out among the blends."""
        is_far = self._distances(pure, self._points) > 2 * NEAR
        each = self._each
        is_patch = (each["solid"] >= 4) & (5 * each["solid"] >= each["pixels"])
        doubtful = is_far & (np.bincount(self._places, is_patch) > 0)
        if not self._reader.by_colour:
            # No blend lies outside the levels that it joins, though sharpening overshoots a little.
            slack = max(2 * NEAR, (pure[-1] - pure[0]) / 3)
            is_outside = (self.values < pure[0] - slack) | (self.values > pure[-1] + slack)
            owners = np.repeat(range(len(self._masks)), [len(it.values) for it in self._masks])
            in_each_mask = np.bincount(owners, each["pixels"] * is_outside[self._places])
            doubtful |= is_outside & (in_each_mask.max() >= _LEAST_LINE)
        if doubtful.any() or len(pure) < 2:
            raise self._doubt(doubtful if doubtful.any() else is_far, _IN_PATCHES, pure)

    def _distances(self, values: Sequence[int] | np.ndarray, points: np.ndarray) -> np.ndarray:
        return distances(points, coordinates(values, self._reader.by_colour))

    def _in_a_mask(self, kind: str, least: int) -> np.ndarray:
        """For each value, whether some one mask has so many of its pixels of that kind."""
        return np.bincount(self._places, self._each[kind] >= least) > 0

    def _are_numbers(self, values: np.ndarray) -> bool:
        """Whether they count classes, and are not a few levels far apart."""
        small = values[values != _WHITE]
        if self._reader.by_colour or not len(small) or set(values.tolist()) == {0, _WHITE}:
            return False
        return bool(small.max() < max(32, 4 * len(small)))

    def _doubt(self, chosen: np.ndarray, where: str, pure: Sequence[int] = ()) -> InputError:
        doubtful = self.values[chosen][np.argsort(-self.solid[chosen], kind="stable")].tolist()
        return _doubt(self._reader, pure or self.values[self._is_area].tolist(), doubtful, where)


def _doubt(reader: Legend, sure: Sequence[int], others: Sequence[int], where: str) -> InputError:
    areas, rest = ([reader.shown(value) for value in it] for it in (sure, others))
    first = (areas or rest)[0]
    example = f'"{first}"' if reader.by_colour else first
    return InputError(
        f"the masks have {first_few(areas, 40)} in areas, and {first_few(rest, 5)} {where}; give "
        f"each class its value, as in classes = {{ ground = {example}, ... }}",
        option="classes",
    )


def _values_in(stated: Sequence[str] | ValueTable | None) -> set[int]:
    return set(stated.labels) if isinstance(stated, ValueTable) else set()


def jpegs_are_spoilt(masks: Sequence[MaskRecord], meanings: Meanings) -> bool:
    """Whether classes lie so close together that JPEG's changes have mixed them for good."""
    reader = meanings.reader(masks)
    kept = _values_in(meanings.stated(reader))
    for mask in masks:
        own, values = mask.values, np.array(reader.values_of(mask))
        # JPEG leaves flat blocks of a class's value off by one, but few beside its right value.
        areas = values[(2 * own["solid"] >= own["pixels"]) & (own["solid"] >= 64)]
        if not mask.is_lossy:
            kept.update(areas.tolist())
        elif not reader.by_colour and _has_near_pair(areas[areas < _WHITE - NEAR], False):
            return True
    return _has_near_pair(np.array(sorted(kept)), reader.by_colour)


def _has_near_pair(values: np.ndarray, by_colour: bool) -> bool:
    points = coordinates(values, by_colour)
    return bool((distances(points, points, nth=2) <= NEAR).any())
