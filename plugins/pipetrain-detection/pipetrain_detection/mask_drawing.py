"""Rasterises an object's outline. A damaged outline raises ValueError with the cause."""

from collections.abc import Sequence

import numpy as np
from faster_coco_eval.core import mask as coco  # type: ignore[import-untyped]

from pipetrain_detection.formats.outlines import BrushRle, CocoRle, CvatRle, Outline, Polygons

_MAX_PIXELS = 2**28
_MAX_POLYGON_LENGTH = 2**22


def rasterize(outline: Outline, height: int, width: int) -> np.ndarray:
    """A boolean array of the pixels that the outline covers, in a photo of this size."""
    if isinstance(outline, Polygons):
        return _polygon_pixels(outline, height, width)
    if isinstance(outline, CvatRle):
        return _window_pixels(outline, height, width)
    if (outline.height, outline.width) != (height, width):
        raise ValueError(
            f"it is for {outline.width}x{outline.height} pixels, and not {width}x{height}"
        )
    return _brush_pixels(outline) if isinstance(outline, BrushRle) else _coco_pixels(outline)


def _polygon_pixels(outline: Polygons, height: int, width: int) -> np.ndarray:
    # With fewer than three points, a part has no area, and COCO's code would take it for a box.
    parts = [np.array(part, np.float64) for part in outline.parts if len(part) >= 6]
    if any(len(part) % 2 or not np.isfinite(part).all() for part in parts):
        raise ValueError("its polygon is not pairs of numbers")
    # COCO's code stores every pixel along the edges, so their length bounds its memory.
    length = sum(np.abs(np.diff(part.reshape(-1, 2), axis=0, prepend=0)).sum() for part in parts)
    if length > _MAX_POLYGON_LENGTH:
        raise ValueError(f"its polygon's edges are over {_MAX_POLYGON_LENGTH:,} pixels long")
    if not parts:
        return np.zeros((height, width), bool)
    encoded = coco.frPyObjects([part.tolist() for part in parts], height, width)
    return np.asarray(coco.decode(coco.merge(encoded))).view(bool)


def _coco_pixels(outline: CocoRle) -> np.ndarray:
    counts, height, width = outline
    runs = _decompress_counts(counts) if isinstance(counts, str) else counts
    return _from_runs(runs, width, height).T


def _decompress_counts(text: str) -> list[int]:
    """COCO's own decoder does not say if the runs fall short of the photo, or exceed it."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(letter) - 48 for letter in text):
        if not 0 <= code < 64 or shift > 40:
            raise ValueError("its counts are not in COCO's coding")
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            # Numbers are signed, and from the fourth on are changes from the run two before.
            value -= 1 << shift if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _window_pixels(outline: CvatRle, height: int, width: int) -> np.ndarray:
    window = _from_runs(outline.counts, outline.height, outline.width)
    # CVAT lets a stroke overhang the photo.
    top, left = max(outline.top, 0), max(outline.left, 0)
    window = window[top - outline.top :, left - outline.left :]
    pixels = np.zeros((height, width), bool)
    destination = pixels[top:, left:][: window.shape[0], : window.shape[1]]
    destination[:] = window[: destination.shape[0], : destination.shape[1]]
    return pixels


def _from_runs(counts: Sequence[int], rows: int, columns: int) -> np.ndarray:
    """The runs alternate between background and object."""
    _require_size(rows, columns)
    are_lengths = all(isinstance(run, int) and run >= 0 for run in counts)
    if not are_lengths or sum(counts) != rows * columns:
        raise ValueError(f"its run lengths do not add up to its {rows * columns:,} pixels")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(rows, columns)


def _require_size(rows: int, columns: int) -> None:
    if min(rows, columns) < 1 or rows * columns > _MAX_PIXELS:
        raise ValueError(f"it must have 1 to {_MAX_PIXELS:,} pixels")


def _brush_pixels(outline: BrushRle) -> np.ndarray:
    """Label Studio packs RGBA bytes as @thi.ng/rle-pack does. The alpha says what is painted."""
    _require_size(outline.height, outline.width)
    try:
        values, lengths = _brush_runs(bytes(list(outline.data)), 4 * outline.height * outline.width)
        levels = np.array(values, np.uint8)
    except (TypeError, ValueError, OverflowError):
        size = f"{outline.width}x{outline.height}"
        raise ValueError(f"its rle is not a brush's picture of {size} pixels") from None
    alphas = np.repeat(levels, np.diff(np.cumsum([0, *lengths]) // 4))
    # A stroke has soft edges, and may be translucent throughout.
    return np.asarray(alphas > alphas.max() // 2).reshape(outline.height, outline.width)


def _brush_runs(packed: bytes, expected_bytes: int) -> tuple[list[int], list[int]]:
    bits, position = f"{int.from_bytes(packed):0{8 * len(packed)}b}", 0

    def read(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    total, word = read(32), read(5) + 1
    widths = [read(4) + 1 for _ in range(4)]
    values: list[int] = []
    lengths: list[int] = []
    remaining = total
    while remaining > 0:
        is_repeated, length = read(1), read(widths[read(2)]) + 1
        # Label Studio's own decoder lets the last run overhang.
        length, remaining = min(length, remaining), remaining - length
        values += [read(word) for _ in range(1 if is_repeated else length)]
        lengths += [length] if is_repeated else [1] * length
    if total != expected_bytes:
        raise ValueError(total)
    return values, lengths
