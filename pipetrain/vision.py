"""What the built-in `vision` plugin offers to other plugins for photos. See docs/toolkit.md.

It imports torch, so import it inside a factory.
"""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipetrain import DataInfo
from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.label_files.splits import Subset, assign_splits, splits_in
from pipetrain.builtin.vision.data.label_files.yolo_settings import YoloSettings, read_yolo_settings
from pipetrain.builtin.vision.data.photos import PhotoPreprocess, Photos, PhotoSizes
from pipetrain.builtin.vision.data.segmentation.load import MaskPreprocess
from pipetrain.builtin.vision.data.segmentation.painting import BACKGROUND, paint_regions
from pipetrain.builtin.vision.data.segmentation.records import turn_upright
from pipetrain.builtin.vision.data.segmentation.targets import DrawnMasks
from pipetrain.builtin.vision.starters import mask_starter

__all__ = [
    "BACKGROUND",
    "DrawnMasks",
    "Faults",
    "ImageIndex",
    "LabelFolder",
    "MaskPreprocess",
    "PhotoPreprocess",
    "PhotoSizes",
    "Photos",
    "Subset",
    "YoloSettings",
    "assign_splits",
    "mask_starter",
    "paint_regions",
    "read_yolo_settings",
    "split_named",
    "splits_in",
    "timm_encoder",
    "torchvision_weights",
    "turn_upright",
]


def split_named(name: str) -> str | None:
    """The split that a folder's name stands for, such as "valid" for "Val"."""
    return SPLIT_OF.get(name.lower())


def timm_encoder(
    data: DataInfo, name: str, pretrained: bool = True, weights: Path | None = None, **options: Any
) -> nn.Module:
    """timm's `features_only` form of a model, for the data's channels and with its normalisation.

    `weights` is a local file of the whole classifier's. `options` go to `timm.create_model`.
    """
    from pipetrain.builtin.vision.models.timm_models import build_encoder

    return build_encoder(data, name, pretrained, weights, **options)


def torchvision_weights(name: str, file: Path | None = None) -> dict[str, Tensor]:
    """The state dict in a local file, or else torchvision's best for the model `name`."""
    from torchvision.models import get_model_weights

    from pipetrain.builtin.vision.models.pretrained_weights import torchvision_state

    return torchvision_state(get_model_weights(name).DEFAULT, file)
