"""The task: what a target and an output mean, for scores, pictures, `predict` and augmentation.

A target has "boxes" (photos, most, 4) in shares of the sides, "labels" with -1 for padding,
"is_crowd", and each photo's own "size". Augmentation adds each photo's count of boxes that are
"cropped_out". An output has "boxes", "scores" and "labels", best first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import DataInfo, InputError, Metric, MetricMethods, Move, Task, members_of
from pipetrain_detection import pictures
from pipetrain_detection.center_model import decode
from pipetrain_detection.geometry import STEPS_IN_A_PIXEL, area, in_pixels
from pipetrain_detection.preprocess import COCO_MAX_BOXES
from pipetrain_detection.rules import DetectionRule
from pipetrain_detection.scores import (
    CroppedOut,
    MeanAveragePrecision,
    Objects,
    count_matches,
    each_photo,
)

# Pictures and `errors` go by the boxes that the model is fairly sure of.
_SURE = 0.3
_LEAST_VISIBLE_SHARE = 0.25
_DRAWN_IN_TRAINING, _GAP = 100, 2


class Detection(Task):
    """Any number of boxes for each photo, each with a class."""

    name = "detection.boxes"
    moves_target = True

    def __init__(
        self, classes: Sequence[str], threshold: float, log: Callable[[str], None]
    ) -> None:
        self._classes, self.threshold, self._log = list(classes), threshold, log
        self._said: set[str] = set()
        self._scores_cropping = DetectionRule.CROPPED_OUT_METRIC.applies()

    def describe(self) -> str:
        return f"boxes of {len(self._classes):,} classes, from a confidence of {self.threshold:g}"

    def adapt(self, data: DataInfo) -> DataInfo:
        if data.target_shape is not None or not self._classes:
            raise InputError('this task needs boxes, as the data "detection.boxes" gives them')
        return data

    def state_dict(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    def class_names(self) -> Sequence[str]:
        return self._classes

    def default_metrics(self) -> dict[str, Metric]:
        scores = {"map50": MeanAveragePrecision(0.5), "map": MeanAveragePrecision(None)}
        # A stored run keeps the columns that it began with.
        return {**scores, **({"cropped_out": CroppedOut()} if self._scores_cropping else {})}

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        if isinstance(metric, CroppedOut):
            return None, target.get("cropped_out")
        if isinstance(metric, MeanAveragePrecision):
            # In training a detector gives no boxes, which spares it most of the scoring's cost.
            if isinstance(output, Mapping) and output.keys() == {"maps"}:
                return None, None
            found, true = self._in_pixels(output, target, self.threshold)
            self._report_limits(found["labels"].shape[1], true["labels"].shape[1])
            return found, true
        if members_of(metric, MetricMethods).takes is not None:
            raise InputError('that metric is not for boxes; "detection.map" is')
        found, true = self._in_pixels(output, target, self.threshold)
        return each_photo(found), each_photo(true)

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        if training:
            return {}
        pair = self._in_pixels(output, target, max(self.threshold, _SURE))
        support, predicted, matched = count_matches(*pair, len(self._classes))
        mistakes = (support + predicted - 2 * matched).sum(1).float()
        return {"support": support, "predicted": predicted, "matched": matched, "loss": mistakes}

    def full_size_predictions(
        self, output: Any, sizes: Sequence[tuple[int, int]]
    ) -> Iterator[Mapping[str, Sequence[Any]]]:
        found = {key: each.cpu() for key, each in _found(output, self.threshold).items()}
        self._report_full_photos(found["scores"])
        found["boxes"] = in_pixels(found["boxes"], torch.tensor(list(map(tuple, sizes))))
        for photo in each_photo(found):
            corners = zip(
                ("x1", "y1", "x2", "y2"), map(list, photo["boxes"].numpy().T), strict=True
            )
            names = [self._classes[label] for label in photo["labels"].tolist()]
            yield {
                "prediction": names,
                "confidence": list(photo["scores"].numpy()),
                **dict(corners),
            }

    def annotate(self, images: Tensor, output: Any, target: Any) -> Tensor:
        """The true boxes, and to their right those that the model has found."""
        panels = [{key: target[key] for key in ("boxes", "labels")}]
        if output is not None:
            panels.append(_found(output, max(self.threshold, _SURE)))
        drawn = [pictures.with_boxes(images, each_photo(each), self._classes) for each in panels]
        return torch.cat([functional.pad(it, (0, _GAP), value=255) for it in drawn], dim=3)

    def move_target(self, target: Any, move: Move) -> Any:
        moved = move.boxes(target["boxes"])
        inside = moved.clamp(0, 1)
        # A sliver at the edge no longer shows its object.
        is_seen = area(inside) > _LEAST_VISIBLE_SHARE * area(moved)
        labels = target["labels"].where(is_seen, -1)
        lost = target.get("cropped_out", 0) + (labels != target["labels"]).sum(1)
        return {**target, "boxes": inside, "labels": labels, "cropped_out": lost}

    def _report_limits(self, most_found: int, most_true: int) -> None:
        """Both come from a batch's shapes, so nothing waits for the device."""
        if most_true > most_found:
            self._say_once(
                f"A photo has more objects than the {most_found:,} boxes that the model can give, "
                "which lowers mAP. Raise model.max_boxes."
            )
        if most_found > COCO_MAX_BOXES:
            self._say_once(
                f"mAP counts up to {most_found:,} boxes in a photo. pycocotools counts "
                f"{COCO_MAX_BOXES} of each class, and agrees if its maxDets is raised to that."
            )

    def _report_full_photos(self, scores: Tensor) -> None:
        # Some places go to duplicates, which are dropped, so a full photo has fewer sure boxes.
        most = scores.shape[1]
        if (scores[:, most * 9 // 10 :] >= max(self.threshold, _SURE)).any():
            self._say_once(
                f"A photo uses about all of the {most:,} boxes that the model can give, so objects "
                "may be missing. Raise its limit, as with --set model.max_boxes=N."
            )

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._log(message)

    def _in_pixels(self, output: Any, target: Any, threshold: float) -> tuple[Objects, Objects]:
        found, sizes = _found(output, threshold), target["size"]
        true = (in_pixels(target["boxes"], sizes) * STEPS_IN_A_PIXEL).round() / STEPS_IN_A_PIXEL
        return (
            {**found, "boxes": in_pixels(found["boxes"], sizes)},
            {"boxes": true, "labels": target["labels"], "iscrowd": target["is_crowd"]},
        )


def _found(output: Any, threshold: float) -> Objects:
    """The output's boxes, with the label -1 for those that do not count."""
    if isinstance(output, Mapping) and output.keys() == {"maps"}:
        output = decode(output["maps"], _DRAWN_IN_TRAINING)
    if not (isinstance(output, Mapping) and {"boxes", "scores", "labels"} <= output.keys()):
        raise InputError('a detector must give a dict with "boxes", "scores" and "labels"')
    boxes, scores = output["boxes"].float().clamp(0, 1), output["scores"].float()
    counts = (scores >= threshold) & (area(boxes) > 0)
    return {"boxes": boxes, "scores": scores, "labels": output["labels"].long().where(counts, -1)}
