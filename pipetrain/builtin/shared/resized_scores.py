"""Resizes a model's scores to a photo's own size, a band of rows at a time to bound the memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

_MOST_SCORES_AT_ONCE = 2**24


def resized(logits: Tensor, size: Sequence[int], in_bands: bool) -> Iterator[tuple[slice, Tensor]]:
    """Bands of rows of one sample's (classes, height, width), resized bilinearly."""
    (classes, own_height, _), (height, width) = logits.shape, size
    # A class that is ruled out with minus infinity would make NaN of its neighbours.
    logits = logits[None].clamp(min=torch.finfo(logits.dtype).min / 2)
    step = max(_MOST_SCORES_AT_ONCE // (classes * width), 1) if in_bands else height
    if step >= height:
        yield slice(None), functional.interpolate(logits, (height, width), mode="bilinear")
        return
    places = ((torch.arange(height, dtype=torch.float64) + 0.5) * own_height / height - 0.5).clamp(
        0
    )
    for start in range(0, height, step):
        some = places[start : start + step]
        first, last = int(some[0]), min(int(some[-1]) + 1, own_height - 1)
        part = logits[:, :, first : last + 1]
        wide = functional.interpolate(part, (last + 1 - first, width), mode="bilinear")
        above, share = (
            each.to(logits.device, non_blocking=logits.is_cuda)
            for each in (some.long() - first, some.frac().float()[:, None])
        )
        below = (above + 1).clamp(max=last - first)
        yield slice(start, start + step), wide[:, :, above].lerp_(wide[:, :, below], share)
