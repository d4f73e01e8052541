"""What the host asks about images, whichever plugin the data and the task come from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pipetrain import Domain, Task, hookimpl

if TYPE_CHECKING:
    from torch import Tensor


@hookimpl
def pipetrain_domains() -> dict[str, Domain]:
    return {"images": Images()}


class Images(Domain):
    """Each method imports its code only once the data may be images."""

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
