"""Small scenes of coloured rectangles, which can be saved with masks or with boxes."""

import csv
import io
import json

import numpy as np
from PIL import ExifTags, Image
from pipeline_kit import command

NAMES = ["ground", "red", "green"]
COLOURS = np.array([(30, 30, 60), (230, 40, 40), (40, 220, 60)], np.uint8)
# What turns upright pixels into those that are stored under each of EXIF's orientations.
_UNDO = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90",
    7: "TRANSVERSE", 8: "ROTATE_270",
}  # fmt: skip


def scene(seed, size=None):
    """The pixels, the mask, and (class, x1, y1, x2, y2) of a red and of a green rectangle."""
    random = np.random.default_rng(seed)
    height, width = size or (int(random.integers(30, 40)), int(random.integers(44, 60)))
    mask, boxes = np.zeros((height, width), np.uint8), []
    for label, left in zip((1, 2), random.permutation([0, width // 2]), strict=True):
        x, y = int(left + random.integers(width // 8)), int(random.integers(height // 3))
        right, bottom = x + width // 4 + int(random.integers(5)), y + height // 2
        mask[y:bottom, x:right] = label
        boxes.append((label, x, y, right, bottom))
    return COLOURS[mask], mask, boxes


def as_stored(pixels, orientation):
    image = Image.fromarray(pixels)
    return image if orientation == 1 else image.transpose(Image.Transpose[_UNDO[orientation]])


def save(path, pixels, orientation=1):
    """Saves a photo that shows as `pixels` once its EXIF orientation is applied."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = as_stored(pixels, orientation) if isinstance(pixels, np.ndarray) else pixels
    image.save(path, **({} if orientation == 1 else {"exif": exif}))


def write_masks(root, counts, draw=lambda mask: mask, suffix=".png"):
    """Gives each split's masks. `draw` turns a mask into the file's pixels, and may change it."""
    masks, seeds = {}, iter(range(1000))
    for split, count in counts.items():
        for number in range(count):
            pixels, mask, _ = scene(next(seeds))
            save(root / split / "images" / f"s{number // 2}_{number}.png", pixels)
            save(root / split / "masks" / f"s{number // 2}_{number}{suffix}", draw(mask))
            masks.setdefault(split, {})[f"s{number // 2}_{number}"] = mask
    return masks


def output_of(capsys, *arguments):
    capsys.readouterr()
    status, out, err = command(capsys, *arguments)
    assert status == 0, err
    return json.loads(out) if "--json" in arguments else out


def predicted(capsys, *arguments):
    return list(csv.DictReader(io.StringIO(output_of(capsys, "predict", *arguments))))
