"""A picture of a replayed batch's worst samples."""

from collections.abc import Sequence

import torch
from PIL.Image import Image
from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.diagnostics.replay.samples import Sample, Scored, each_sample
from pipetrain.toolkit import first_images, image_grid
from pipetrain.training.state import RunState

_MOST_DRAWN = 64


def draw(
    state: RunState, batch: Batch, samples: Sequence[Sample], scores: Sequence[Scored]
) -> Image | None:
    """`samples` are worst first, and `scores` in the batch's order."""
    images = first_images(batch.input)
    if images is None or len(images) != batch.size:
        return None
    worst = samples[:_MOST_DRAWN]
    positions, alone = [each.position for each in worst], each_sample(state, batch)[0]

    def annotate(pixels: Tensor) -> Tensor | None:
        drawn = [
            state.view.task.annotate(image[None], scores[at].output, alone[at].target)
            for at, image in zip(positions, pixels, strict=True)
        ]
        whole = [each for each in drawn if each is not None]
        return torch.cat(whole) if len(whole) == len(drawn) else None

    captions = [_caption(each) for each in worst]
    return image_grid(
        images[positions], state.view.data, like=images, captions=captions, annotate=annotate
    )


def _caption(sample: Sample) -> list[str]:
    parts = {"loss": sample.loss, "is": sample.target, "got": sample.prediction}
    stated = [
        f"{word} {value:.4g}" if isinstance(value, float) else f"{word} {value}"
        for word, value in parts.items()
        if value is not None
    ]
    return [sample.name or f"#{sample.index}", *stated]
