"""Draws masks over their photos, in a colour for each class and with the classes' names."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import Tensor

from pipetrain.toolkit import class_color, label_font

_OPACITY = 0.7
_MIN_NAMED_FRACTION = 0.01


def side_by_side(images: Tensor, masks: Sequence[Tensor], names: Sequence[str]) -> Tensor:
    """Each photo, followed by copies overlaid with each of its masks. Void pixels are black."""
    colors = np.array([*map(class_color, range(len(names))), (0, 0, 0)], np.uint8)
    pictures = []
    for index, image in enumerate(images.permute(0, 2, 3, 1).numpy()):
        photo = Image.fromarray(image)
        panels = [photo, *(_painted(photo, batch[index].numpy(), colors, names) for batch in masks)]
        pictures.append(np.hstack([np.asarray(panel) for panel in panels]))
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


def _painted(
    photo: Image.Image, mask: np.ndarray, colors: np.ndarray, names: Sequence[str]
) -> Image.Image:
    mask = np.asarray(
        Image.fromarray(mask.astype(np.int32)).resize(photo.size, Image.Resampling.NEAREST)
    )
    picture = Image.blend(photo, Image.fromarray(colors[mask]), _OPACITY)
    pen, font = ImageDraw.Draw(picture), label_font()
    labels, counts = np.unique(mask[mask >= 0], return_counts=True)
    for label in labels[counts >= _MIN_NAMED_FRACTION * mask.size]:
        # The name goes at the point that lies deepest inside the class.
        depth = ndimage.distance_transform_cdt(np.pad(mask == label, 1))[1:-1, 1:-1]
        y, x = divmod(int(depth.argmax()), mask.shape[1])
        name = " ".join(names[label][:30].split())
        half = font.getlength(name) / 2
        origin = (min(max(x, half), picture.width - half), y)
        pen.text(origin, name, "white", font, anchor="mm", stroke_width=1, stroke_fill="black")
    return picture
