"""What `pipetrain init` writes for labelled objects. A starter's docstring heads the file."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipetrain import InputError

if TYPE_CHECKING:
    from pipetrain_detection.formats.labels import Labels

_Options = Mapping[str, Any]


class Starters:
    """The starters for one `init`. Both need the folder's labels, which are read only once."""

    def __init__(self) -> None:
        self._read: dict[tuple[Path, str], Labels | InputError | None] = {}

    def boxes(
        self, path: Path | None, target: str | None, options: _Options | None = None
    ) -> dict[str, Any] | None:
        """Finds objects in photos, from the labels of YOLO, COCO, Pascal VOC, CVAT or Label Studio.

        It fetches the encoder's weights once. Under [data], set `size` to about the photos' shape.
        """
        path, options = _root_and_options(path, options, (".yaml", ".yml", ".data"))
        data = {"use": "detection.boxes", "root": path or Path("photos"), "size": [288, 384]}
        # A folder of photos with boxes may also look like one of classes, or have a table in it.
        priority, has_valid = 1, False
        if path is not None:
            if (labels := self._labels(path, options)) is None:
                return None
            from pipetrain_detection.upright import require_known_orientations

            require_known_orientations(labels)
            priority, has_valid = -2 if labels.are_painted() else 1, labels.has_valid_split()
        return _box_pipeline(data | options, has_valid) | {"priority": priority}

    def masks(
        self, path: Path | None, target: str | None, options: _Options | None = None
    ) -> dict[str, Any] | None:
        """Segments photos, from polygons or brush strokes of COCO, YOLO, CVAT or Label Studio.

        It needs pipetrain's `timm` extra, and fetches the encoder's weights once. Under [data], set
        `size` to about the photos' own shape.
        """
        path, options = _root_and_options(path, options, (".yaml", ".yml"))
        has_valid = False
        if path is not None:
            if (labels := self._labels(path, options)) is None:
                return None
            if not labels.has_outlines() and "plain_boxes" not in options:
                return None
            from pipetrain_detection.upright import require_known_orientations

            require_known_orientations(labels)
            has_valid = labels.has_valid_split()

        from pipetrain.vision import mask_starter

        data = {"use": "detection.masks", "root": path or Path("photos"), **options}
        # Polygons give good boxes too, and masks that are pictures already need no drawing.
        return mask_starter(data, has_valid) | {"priority": -1}

    def _labels(self, root: Path, options: _Options) -> "Labels | None":
        if not root.is_dir():  # Checked before the import, which loads torch.
            return None

        from pipetrain_detection.formats import preview_labels

        key = root, repr(sorted(options.items()))
        if key not in self._read:
            try:
                self._read[key] = preview_labels(root, options)
            except InputError as error:
                self._read[key] = error
        if isinstance(labels := self._read[key], InputError):
            raise labels
        return labels


def _root_and_options(
    path: Path | None, options: _Options | None, settings_suffixes: tuple[str, ...]
) -> tuple[Path | None, dict[str, Any]]:
    """A settings file such as data.yaml stands for its folder, with the option `labels` set."""
    if path is not None and path.is_file() and path.suffix.lower() in settings_suffixes:
        return path.parent, {"labels": path.name, **(options or {})}
    return path, dict(options or {})


def _box_pipeline(data: _Options, has_valid: bool) -> dict[str, Any]:
    return {
        "run": {"length": "24 epochs", "validate_every": "4 epochs"},
        "data": data,
        **({} if has_valid else {"split": {"valid": 0.2}}),
        "loader": {
            "#": "A crop drops a box of which less than a quarter stays in view.",
            "batch_size": 8,
            "augment": [
                {"use": "vision.resized_crop", "scale": [0.6, 1.0]},
                {"use": "vision.flip"},
            ],
        },
        "model": {"use": "detection.centers", "encoder": "mobilenetv4_conv_small.e2400_r224_in1k"},
        "loss": {"use": "detection.centers"},
        "optimizer": {"use": "muon", "lr": 0.005},
        "schedule": {"use": "one_cycle"},
        "metrics": {"map50": {"use": "detection.map", "iou": 0.5}},
        "savers": {"checkpoint": {"monitor": "map50"}},
        "reporters": {"pictures": {"use": "vision.grid", "show": "outputs", "split": "valid"}},
    }
