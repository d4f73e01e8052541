"""The preprocessor of photos with boxes, which also tells a detector how many boxes to give."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipetrain import DataInfo, InputError, RunView, Task
from pipetrain.vision import PhotoPreprocess
from pipetrain_detection.box_task import Detection
from pipetrain_detection.options import COCO_MAX_BOXES, DEFAULT_THRESHOLD, MAX_DETECTIONS


class BoxPreprocess(PhotoPreprocess):
    """Also supplies the detection task to a pipeline that has no [task]."""

    def __init__(self, shape: Sequence[int] = (), max_objects: int = 0) -> None:
        super().__init__(shape)
        self.max_objects = max_objects
        """The most objects in one photo. Saved, as `predict` builds the model without the data."""

    def state_dict(self) -> dict[str, Any]:
        is_dense = self.max_objects > COCO_MAX_BOXES
        return super().state_dict() | ({"most_objects": self.max_objects} if is_dense else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.max_objects = state.get("most_objects", 0)

    def default_task(self, run: RunView, threshold: float | None = None) -> Task:
        threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        return Detection(run.data.classes, threshold, run.log)

    def recipe(self) -> dict[str, Any]:
        how = (
            "boxes are x1, y1, x2 and y2, as shares of the upright photo's width and height. "
            "labels are places in classes. Drop those with scores below the task's threshold."
        )
        return super().recipe() | {"output": {"how": how}}


def default_max_boxes(data: DataInfo) -> int:
    """COCO's limit, or for denser photos enough for every object and as many false boxes."""
    count = data.preprocess.max_objects if isinstance(data.preprocess, BoxPreprocess) else 0
    if count > MAX_DETECTIONS:
        raise InputError(
            f"a photo has {count:,} objects, and a detector finds at most {MAX_DETECTIONS:,}; cut "
            "the photos into tiles, or set max_boxes to accept the misses",
            option="max_boxes",
        )
    return COCO_MAX_BOXES if count <= COCO_MAX_BOXES else min(2 * count, MAX_DETECTIONS)
