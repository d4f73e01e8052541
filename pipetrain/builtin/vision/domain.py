"""What the host asks about images, whichever plugin the data and the task come from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipetrain import AnswerFile, Batch, DataInfo, Domain, Task, hookimpl

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


@hookimpl
def pipetrain_domains() -> dict[str, Domain]:
    return {"images": Images()}


class Images(Domain):
    """The methods import their code when called, so that `pipetrain check` loads no torch."""

    def sample_keys(self, dataset: Any) -> Mapping[str, Any] | None:
        from pipetrain.builtin.vision.data.torchvision_keys import torchvision_keys

        return torchvision_keys(dataset) or None

    def with_target(
        self,
        transform: Any,
        task: Task,
        *,
        example: Tensor | None,
        seeded: Callable[[Any], Callable[[Tensor, int], Tensor]],
        notes: list[str] | None,
    ) -> Any:
        from pipetrain.builtin.vision.transforms.pixel_probe import check_input_only
        from pipetrain.builtin.vision.transforms.torchvision_moves import with_moving_target

        def check(part: Any) -> None:
            if notes is not None:
                notes.extend(check_input_only(part, example, seeded))

        return with_moving_target(transform, task, check)

    def thumbnailer(self, data: DataInfo) -> Callable[[Batch], Sequence[np.ndarray]] | None:
        if len(data.input_shape or ()) != 3:
            return None
        from pipetrain.builtin.vision.reporters.sample_pictures import thumbnails

        return thumbnails

    def draw_samples(
        self,
        data: DataInfo,
        task: Task,
        batch: Batch,
        *,
        captions: Mapping[int, Sequence[str]],
        outputs: Sequence[Any],
        targets: Sequence[Any],
    ) -> bytes | None:
        from pipetrain.builtin.vision.reporters.sample_pictures import captioned_grid

        return captioned_grid(data, task, batch, captions, outputs, targets)

    def answer_file(self, answer: Tensor, source: Path, data: DataInfo) -> AnswerFile | None:
        """A mask is a PNG even if its task, such as a user's own, does not say so."""
        from pipetrain.builtin.shared.mask_files import mask_file

        return mask_file(answer, source, data)
