"""Resizes a model's scores to a photo's own size, a band of rows at a time to bound the memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

_MAX_BAND_VALUES = 2**24


def resized(logits: Tensor, size: Sequence[int], in_bands: bool) -> Iterator[tuple[slice, Tensor]]:
    """Resizes one sample's (classes, height, width) bilinearly. Yields rows and their scores."""
    (classes, source_height, _), (height, width) = logits.shape, size
    # A class that is ruled out with minus infinity would make NaN of its neighbours.
    logits = logits[None].clamp(min=torch.finfo(logits.dtype).min / 2)
    band_height = max(_MAX_BAND_VALUES // (classes * width), 1) if in_bands else height
    if band_height >= height:
        yield slice(None), functional.interpolate(logits, (height, width), mode="bilinear")
        return
    centers = torch.arange(height, dtype=torch.float64) + 0.5
    source_rows = (centers * source_height / height - 0.5).clamp(0)
    for start in range(0, height, band_height):
        band = source_rows[start : start + band_height]
        first, last = int(band[0]), min(int(band[-1]) + 1, source_height - 1)
        part = logits[:, :, first : last + 1]
        wide = functional.interpolate(part, (last + 1 - first, width), mode="bilinear")
        above, weight = (
            values.to(logits.device, non_blocking=logits.is_cuda)
            for values in (band.long() - first, band.frac().float()[:, None])
        )
        below = (above + 1).clamp(max=last - first)
        yield slice(start, start + band_height), wide[:, :, above].lerp_(wide[:, :, below], weight)
