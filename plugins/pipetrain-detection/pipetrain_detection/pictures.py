"""Draws boxes on photos, in a colour for each class."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from pipetrain.toolkit import class_color, label_font
from pipetrain_detection.metrics import Objects


def with_boxes(images: Tensor, photos: Sequence[Objects], classes: Sequence[str]) -> Tensor:
    """`images` are uint8 RGB with channels first. The boxes' coordinates run from 0 to 1."""
    font, drawn = label_font(), []
    for pixels, objects in zip(images.permute(0, 2, 3, 1).numpy(), photos, strict=True):
        picture = Image.fromarray(pixels)
        pen, scale = ImageDraw.Draw(picture), torch.tensor(picture.size * 2) - 1
        # The box with the highest score is drawn last, and so lies on top.
        for row in reversed(range(len(objects["labels"]))):
            label, corners = int(objects["labels"][row]), (objects["boxes"][row] * scale).tolist()
            color, text = class_color(label), " ".join(classes[label][:30].split())
            if "scores" in objects:
                text += f" {objects['scores'][row]:.2f}"
            pen.rectangle(corners, outline=color, width=2)
            # Above the box, where it hides nothing of a small object.
            origin = (corners[0], max(corners[1] - font.size - 1, 0))
            pen.rectangle(pen.textbbox(origin, f" {text} ", font), fill=color)
            pen.text(origin, f" {text} ", "white", font)
        drawn.append(np.asarray(picture))
    return torch.from_numpy(np.stack(drawn)).permute(0, 3, 1, 2)
