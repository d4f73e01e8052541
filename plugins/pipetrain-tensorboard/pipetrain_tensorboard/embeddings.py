"""Points for TensorBoard's projector."""

import re
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d
from torch.utils.tensorboard import SummaryWriter

from pipetrain import RunView
from pipetrain_tensorboard.figures import are_images, in_unit_range, model_fed_by_data

_THUMBNAIL_SIDE = 32
_MAX_TABLE_ROWS = 10_000


class RecentSamples:
    """Keeps samples from the batches that the reporter happens to see."""

    def __init__(self, count: int) -> None:
        self._samples: deque[tuple[Tensor, str]] = deque(maxlen=count)
        self._batch_size = 1

    def add(self, run: RunView) -> None:
        batch = run.batch
        if not self._samples.maxlen or batch is None or not isinstance(batch.input, Tensor):
            return
        if self._samples and self._samples[0][0].shape != batch.input.shape[1:]:
            self._samples.clear()
        self._batch_size = max(self._batch_size, batch.size)
        labels = _labels(run.task.name_targets(batch.target, batch.size), batch.size)
        self._samples.extend(zip(batch.input.to("cpu", copy=True), labels, strict=False))

    def write_tables(self, writer: SummaryWriter, run: RunView) -> None:
        if not self._samples.maxlen:
            return
        for model_name, model in run.models.items():
            for name, layer in model.named_modules(prefix=model_name):
                if isinstance(layer, nn.Embedding):
                    table = layer.weight[:_MAX_TABLE_ROWS].detach().float()
                    writer.add_embedding(table, global_step=run.step, tag=_as_tag(name))

    def write(self, writer: SummaryWriter, run: RunView) -> None:
        if self._samples:
            inputs = torch.stack([sample for sample, _ in self._samples])
            model = model_fed_by_data(run)
            parts = inputs.split(self._batch_size)
            writer.add_embedding(
                torch.cat([_features(model, part.to(run.device)) for part in parts]),
                metadata=[label for _, label in self._samples],
                label_img=_thumbnails(inputs),
                global_step=run.step,
                tag="samples",
            )


def _as_tag(name: str) -> str:
    """A tag names a folder, and stands unescaped between quotes in the projector's file."""
    cleaned = re.sub(r"[^\w. -]", "_", name)[:60]
    return name if cleaned == name else f"{cleaned}-{zlib.crc32(ascii(name).encode()):08x}"


def _features(model: nn.Module, inputs: Tensor) -> Tensor:
    """What goes into the last linear layer to be called, or else the model's output."""
    seen: deque[Tensor] = deque(maxlen=1)
    hooks = [
        layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        output = model(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return (seen[0] if seen else output).reshape(len(inputs), -1).float().cpu()


def _thumbnails(inputs: Tensor) -> Tensor | None:
    if not are_images(inputs):
        return None
    side = min(_THUMBNAIL_SIDE, *inputs.shape[2:])
    return in_unit_range(adaptive_avg_pool2d(inputs.float(), side))


def _labels(targets: Sequence[Any] | None, size: int) -> list[str]:
    names = (
        f"{target:g}" if isinstance(target, float) else str(target or "")
        for target in targets or [""] * size
    )
    # The labels' file has one line a sample, and tabs would start new columns.
    return [" ".join(name.split()) or "-" for name in names]
