"""Encodes a predicted mask as a PNG of class numbers, at the size of its image."""

import io
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from pipetrain import AnswerFile, DataInfo

_CROPPED = (
    "The model sees only the middle of an image whose shape is not that of its input. The rest of "
    "the mask has the PNG's largest value, such as 255."
)


def mask_file(answer: Tensor, source: Path, data: DataInfo) -> AnswerFile | None:
    """None unless the answer is a mask, which has whole numbers and two dimensions."""
    if answer.ndim != 2 or answer.is_floating_point():
        return None
    classes = answer.to_dense().cpu().numpy()
    needs_16_bits = max(data.num_classes - 1, classes.max()) > 254
    mask = Image.fromarray(classes.astype(np.uint16 if needs_16_bits else np.uint8))
    note, placement = None, data.preprocess_methods.placement
    if placement is not None and (placed := placement(source)) is not None:
        size, (left, top, right, bottom) = placed
        seen = mask.resize((right - left, bottom - top), Image.Resampling.NEAREST)
        mask = Image.new(mask.mode, size, 65_535 if needs_16_bits else 255)
        mask.paste(seen, (left, top))
        note = None if seen.size == size else _CROPPED
    mask.save(file := io.BytesIO(), "PNG")
    return AnswerFile(".png", file.getvalue(), note)
