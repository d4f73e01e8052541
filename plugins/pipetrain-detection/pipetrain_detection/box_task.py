"""The task: what a target and an output mean, for metrics, pictures, `predict` and augmentation.

A target has "boxes" of shape (photos, boxes, 4) in coordinates from 0 to 1, "labels" with -1 for
padding, "is_crowd", and each photo's original "size". Augmentation adds "cropped_out", each photo's
count of dropped boxes. An output has "boxes", "scores" and "labels", highest score first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from pipetrain import DataInfo, InputError, Metric, MetricMethods, Move, Task, members_of
from pipetrain.toolkit import class_color, label_font
from pipetrain_detection.center_model import decode
from pipetrain_detection.geometry import SUBPIXEL_STEPS, area, in_pixels
from pipetrain_detection.metrics import (
    CroppedOut,
    MeanAveragePrecision,
    Objects,
    count_matches,
    unpadded,
)
from pipetrain_detection.options import COCO_MAX_BOXES
from pipetrain_detection.rules import DetectionRule

# Pictures and `errors` use only the boxes with at least this score.
_CONFIDENT = 0.3
_MIN_VISIBLE_FRACTION = 0.25
_MAX_BOXES_IN_TRAINING, _PANEL_GAP = 100, 2


class Detection(Task):
    """Any number of boxes for each photo, each with a class."""

    name = "detection.boxes"
    moves_target = True

    def __init__(
        self, classes: Sequence[str], threshold: float, log: Callable[[str], None]
    ) -> None:
        self._classes, self.threshold, self._log = list(classes), threshold, log
        self._logged: set[str] = set()
        self._counts_cropped_boxes = DetectionRule.CROPPED_OUT_METRIC.applies()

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
        return {**scores, **({"cropped_out": CroppedOut()} if self._counts_cropped_boxes else {})}

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        if isinstance(metric, CroppedOut):
            return None, target.get("cropped_out")
        if isinstance(metric, MeanAveragePrecision):
            # In training a detector gives no boxes, which spares it most of the scoring's cost.
            if isinstance(output, Mapping) and output.keys() == {"maps"}:
                return None, None
            predicted, true = self._in_pixels(output, target, self.threshold)
            self._report_limits(predicted["labels"].shape[1], true["labels"].shape[1])
            return predicted, true
        if members_of(metric, MetricMethods).takes is not None:
            raise InputError('that metric is not for boxes; "detection.map" is')
        predicted, true = self._in_pixels(output, target, self.threshold)
        return unpadded(predicted), unpadded(true)

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        if training:
            return {}
        pair = self._in_pixels(output, target, max(self.threshold, _CONFIDENT))
        support, predicted, matched = count_matches(*pair, len(self._classes))
        mistakes = (support + predicted - 2 * matched).sum(1).float()
        return {"support": support, "predicted": predicted, "matched": matched, "loss": mistakes}

    def full_size_predictions(
        self, output: Any, sizes: Sequence[tuple[int, int]]
    ) -> Iterator[Mapping[str, Sequence[Any]]]:
        on_device = _predictions(output, self.threshold)
        predicted = {key: values.cpu() for key, values in on_device.items()}
        self._report_full_photos(predicted["scores"])
        predicted["boxes"] = in_pixels(predicted["boxes"], torch.tensor(list(map(tuple, sizes))))
        for photo in unpadded(predicted):
            names = [self._classes[label] for label in photo["labels"].tolist()]
            x1, y1, x2, y2 = map(list, photo["boxes"].numpy().T)
            corners = {"x1": x1, "y1": y1, "x2": x2, "y2": y2}
            yield {"prediction": names, "confidence": list(photo["scores"].numpy()), **corners}

    def annotate(self, images: Tensor, output: Any, target: Any) -> Tensor:
        """The true boxes, and to their right the predicted ones."""
        panels = [{key: target[key] for key in ("boxes", "labels")}]
        if output is not None:
            panels.append(_predictions(output, max(self.threshold, _CONFIDENT)))
        drawn = [_with_boxes(images, unpadded(panel), self._classes) for panel in panels]
        spaced = [functional.pad(picture, (0, _PANEL_GAP), value=255) for picture in drawn]
        return torch.cat(spaced, dim=3)

    def move_target(self, target: Any, move: Move) -> Any:
        moved = move.boxes(target["boxes"])
        inside = moved.clamp(0, 1)
        # A sliver at the edge no longer shows its object.
        is_visible = area(inside) > _MIN_VISIBLE_FRACTION * area(moved)
        labels = target["labels"].where(is_visible, -1)
        lost = target.get("cropped_out", 0) + (labels != target["labels"]).sum(1)
        return {**target, "boxes": inside, "labels": labels, "cropped_out": lost}

    def _report_limits(self, max_predicted: int, max_true: int) -> None:
        """Both counts come from a batch's shapes, so nothing waits for the device."""
        if max_true > max_predicted:
            self._log_once(
                f"A photo has more objects than the {max_predicted:,} boxes that the model can "
                "give, which lowers mAP. Raise model.max_boxes."
            )
        if max_predicted > COCO_MAX_BOXES:
            self._log_once(
                f"mAP counts up to {max_predicted:,} boxes in a photo. pycocotools counts "
                f"{COCO_MAX_BOXES} of each class, and agrees if its maxDets is raised to that."
            )

    def _report_full_photos(self, scores: Tensor) -> None:
        # Dropped duplicates use up some of the limit, so a full photo may fall a little short.
        limit = scores.shape[1]
        if (scores[:, limit * 9 // 10 :] >= max(self.threshold, _CONFIDENT)).any():
            self._log_once(
                f"A photo uses about all of the {limit:,} boxes that the model can give, so "
                "objects may be missing. Raise its limit, as with --set model.max_boxes=N."
            )

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            self._log(message)

    def _in_pixels(self, output: Any, target: Any, threshold: float) -> tuple[Objects, Objects]:
        predicted, sizes = _predictions(output, threshold), target["size"]
        true = (in_pixels(target["boxes"], sizes) * SUBPIXEL_STEPS).round() / SUBPIXEL_STEPS
        return (
            {**predicted, "boxes": in_pixels(predicted["boxes"], sizes)},
            {"boxes": true, "labels": target["labels"], "iscrowd": target["is_crowd"]},
        )


def _predictions(output: Any, threshold: float) -> Objects:
    """The output's boxes, with the label -1 for empty ones and those below `threshold`."""
    if isinstance(output, Mapping) and output.keys() == {"maps"}:
        output = decode(output["maps"], _MAX_BOXES_IN_TRAINING)
    if not (isinstance(output, Mapping) and {"boxes", "scores", "labels"} <= output.keys()):
        raise InputError('a detector must give a dict with "boxes", "scores" and "labels"')
    boxes, scores = output["boxes"].float().clamp(0, 1), output["scores"].float()
    is_kept = (scores >= threshold) & (area(boxes) > 0)
    return {"boxes": boxes, "scores": scores, "labels": output["labels"].long().where(is_kept, -1)}


def _with_boxes(images: Tensor, photos: Sequence[Objects], classes: Sequence[str]) -> Tensor:
    """`images` are uint8 RGB with channels first. The boxes' coordinates run from 0 to 1."""
    font, drawn = label_font(), []
    for pixels, objects in zip(images.permute(0, 2, 3, 1).numpy(), photos, strict=True):
        picture = Image.fromarray(pixels)
        pen, scale = ImageDraw.Draw(picture), torch.tensor(picture.size * 2) - 1
        # The box with the highest score is drawn last, and so lies on top.
        for row in reversed(range(len(objects["labels"]))):
            label, corners = int(objects["labels"][row]), (objects["boxes"][row] * scale).tolist()
            color, text = class_color(label), " ".join(classes[label][:30].split())
            if "scores" in objects:
                text += f" {objects['scores'][row]:.2f}"
            pen.rectangle(corners, outline=color, width=2)
            # Above the box, where it hides nothing of a small object.
            origin = (corners[0], max(corners[1] - font.size - 1, 0))
            pen.rectangle(pen.textbbox(origin, f" {text} ", font), fill=color)
            pen.text(origin, f" {text} ", "white", font)
        drawn.append(np.asarray(picture))
    return torch.from_numpy(np.stack(drawn)).permute(0, 3, 1, 2)
