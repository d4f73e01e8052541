"""The preprocessor of photos with boxes, which also tells a detector how many boxes to give."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipetrain import DataInfo, InputError, RunView, Task
from pipetrain.vision import PhotoPreprocess
from pipetrain_detection import MOST_FOUND_BOXES, task

COCO_MAX_BOXES = 100
"""What pycocotools scores of each class in a photo, unless its `maxDets` is set."""


class BoxPreprocess(PhotoPreprocess):
    """Also gives a pipeline without a [task] the one for boxes."""

    def __init__(self, shape: Sequence[int] = (), most_objects: int = 0) -> None:
        super().__init__(shape)
        self.most_objects = most_objects
        """In one photo. It is saved, since `predict` builds the detector without the data."""

    def state_dict(self) -> dict[str, Any]:
        is_dense = self.most_objects > COCO_MAX_BOXES
        return super().state_dict() | ({"most_objects": self.most_objects} if is_dense else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.most_objects = state.get("most_objects", 0)

    def default_task(self, run: RunView, threshold: float | None = None) -> Task:
        return task(run) if threshold is None else task(run, threshold=threshold)

    def recipe(self) -> dict[str, Any]:
        how = (
            "boxes are x1, y1, x2 and y2, as shares of the upright photo's width and height. "
            "labels are places in classes. Drop those with scores below the task's threshold."
        )
        return super().recipe() | {"output": {"how": how}}


def default_max_boxes(data: DataInfo) -> int:
    """COCO's limit, or for denser photos enough for every object and as many false boxes."""
    most = data.preprocess.most_objects if isinstance(data.preprocess, BoxPreprocess) else 0
    if most > MOST_FOUND_BOXES:
        raise InputError(
            f"a photo has {most:,} objects, and a detector finds at most {MOST_FOUND_BOXES:,}; cut "
            "the photos into tiles, or set max_boxes to accept the misses",
            option="max_boxes",
        )
    return COCO_MAX_BOXES if most <= COCO_MAX_BOXES else min(2 * most, MOST_FOUND_BOXES)
