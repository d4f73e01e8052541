"""The task with a class for each pixel. It scores and predicts at each photo's original size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import AnswerFile, DataInfo, Metric, MetricMethods, members_of
from pipetrain.builtin.core.tasks import mask_pictures
from pipetrain.builtin.core.tasks.classification_task import Tokens
from pipetrain.builtin.core.tasks.sample_records import class_counts, for_counts
from pipetrain.builtin.shared.mask_files import mask_file

_MAX_BAND_VALUES = 2**24


class Segmentation(Tokens):
    """A class for each pixel, in a mask that moves with the input."""

    name = "segmentation"

    @property
    def _position_axes(self) -> int:  # type: ignore[override]
        """Two for images, and three for volumes."""
        return max(2, len(self.data.input_shape or ()) - 1)

    def prediction_arrays(self, output: Any, size: int) -> Tensor:
        return self._predicted_classes(output, size)

    def answer_file(self, answer: Tensor, source: Path, data: DataInfo) -> AnswerFile | None:
        return mask_file(answer, source, data)

    def full_size_inputs(
        self, metric: Metric, output: Any, targets: Sequence[Tensor]
    ) -> Iterable[tuple[Any, Any]] | None:
        if not self._is_class_metric(metric):
            return None
        methods = members_of(metric, MetricMethods)
        pools_pixels = bool(methods.tally or methods.compute)
        samples = zip(self._prediction_logits(output, len(targets)), targets, strict=True)
        return (
            self._class_metric_inputs(metric, *pair)
            for logits, target in samples
            for pair in self._at_full_size(logits, target, in_bands=pools_pixels)
        )

    def full_size_records(self, output: Any, targets: Sequence[Tensor]) -> Mapping[str, Tensor]:
        samples = zip(self._prediction_logits(output, len(targets)), targets, strict=True)
        counts = [
            sum(
                class_counts(self._apply_threshold(band).max(1)[1], labels, len(logits))
                for band, labels in self._at_full_size(logits, target, in_bands=True)
            )
            for logits, target in samples
        ]
        return for_counts(torch.cat(counts))  # type: ignore[arg-type]

    def full_size_predictions(
        self, output: Any, sizes: Sequence[tuple[int, int]]
    ) -> Iterator[Tensor]:
        for logits, size in zip(self._prediction_logits(output, len(sizes)), sizes, strict=True):
            bands = _resized(logits, size, in_bands=True)
            yield torch.cat([self._apply_threshold(band).max(1)[1][0].int() for _, band in bands])

    def _at_full_size(
        self, logits: Tensor, target: Tensor, in_bands: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """One sample's logits at its target's size, and the labels, each with a batch axis."""
        target = target.to(logits.device, non_blocking=logits.is_cuda)
        for rows, band in _resized(logits, target.shape, in_bands):
            yield band, self._labels(target[None, rows], binary=False)

    def draw(self, output: Any, size: int) -> Tensor | None:
        """One level of grey for each class."""
        masks = self._predicted_classes(output, size)
        return masks[:, None] / max((self.options.width or 2) - 1, 1) if masks.ndim == 3 else None

    def annotate(self, images: Tensor, output: Any, target: Any) -> Tensor | None:
        """The photo, the true mask and the predicted mask, side by side."""
        if not isinstance(target, Tensor) or target[0].squeeze().ndim != 2:
            return None
        count, size = len(images), (images.shape[2], images.shape[3])
        truth = target[:count].reshape(count, *target[0].squeeze().shape)
        masks = [self._labels(truth, binary=self.options.width == 1).cpu()]
        if output is not None:
            masks.append(torch.stack([*self.full_size_predictions(output, [size] * count)]).cpu())
        highest = max(int(mask.max()) for mask in masks)
        return mask_pictures.side_by_side(images, masks, self._names(highest + 1))


def _resized(logits: Tensor, size: Sequence[int], in_bands: bool) -> Iterator[tuple[slice, Tensor]]:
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
