"""Pictures of single samples: thumbnails for the record, and the grid that `replay` writes."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipetrain import Batch, DataInfo, Task
from pipetrain.toolkit import as_pixels, first_images, image_grid

_THUMBNAIL_SIZE = (96, 96)


def thumbnails(batch: Batch) -> list[np.ndarray]:
    """Of a batch in stored form. There are none if its input is not one image for each sample."""
    images = first_images(batch.input)
    if images is None or len(images) != batch.size:
        return []
    images = images / 255 if images.dtype == torch.uint8 else images
    pictures = list(map(Image.fromarray, as_pixels(images, DataInfo(), like=images).numpy()))
    for picture in pictures:
        picture.thumbnail(_THUMBNAIL_SIZE)
    return list(map(np.asarray, pictures))


def captioned_grid(
    data: DataInfo,
    task: Task,
    batch: Batch,
    captions: Mapping[int, Sequence[str]],
    outputs: Sequence[Any],
    targets: Sequence[Any],
) -> bytes | None:
    """A PNG, as `Domain.draw_samples` describes it."""
    images = first_images(batch.input)
    if images is None or len(images) != batch.size:
        return None
    positions = list(captions)

    def annotate(pixels: Tensor) -> Tensor | None:
        results = [
            task.annotate(image[None], outputs[position], targets[position])
            for position, image in zip(positions, pixels, strict=True)
        ]
        annotated = [image for image in results if image is not None]
        return torch.cat(annotated) if len(annotated) == len(results) else None

    grid = image_grid(
        images[positions], data, like=images, captions=list(captions.values()), annotate=annotate
    )
    grid.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
