"""What `pipetrain init` writes for photos. A starter's docstring becomes the file's header."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pipetrain
from pipetrain import Factories, InputError, hookimpl
from pipetrain.builtin.shared import by_name
from pipetrain.builtin.shared.image_files import DamagedImage, images_under, read_image_bytes
from pipetrain.builtin.shared.starter_tables import Tables, is_table, needs_target, supervised
from pipetrain.builtin.vision.data.class_folders.layout import find_layout
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.label_table.separator import find_separator
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import MASK_ENDING
from pipetrain.toolkit import first_few, list_data, starter_split

if TYPE_CHECKING:
    from pipetrain.builtin.vision.data.segmentation.layouts.splits import MaskFolder

_AUGMENT = [{"use": "vision.resized_crop", "scale": [0.6, 1.0]}, {"use": "vision.flip"}]
_SAMPLED_ROWS, _MAX_MASK_COLORS = 20, 32
_READ_OPTIONS = ("sheet", "encoding", "multiline", "decimal", "date_format")
_LEFT_OR_RIGHT = re.compile(r"(?<![a-z])(left|right)(?![a-z])", re.IGNORECASE)


@hookimpl
def pipetrain_starters() -> Factories[Tables | None]:
    starters = _FolderStarters()
    return by_name(starters.folder, labelled, starters.masks)


class _FolderStarters:
    """For one `init`. Both starters look for masks in the folder, which is searched only once."""

    def __init__(self) -> None:
        self._mask_folder = cache(_find_mask_folder)

    def folder(self, path: Path | None, target: str | None) -> Tables | None:
        """Classifies photos that lie in a folder for each class.

        With few photos, a pretrained model does far better. For that, set size = 224, and under
        [model] use = "vision.timm" and name = "resnet18.a1_in1k". It needs the `timm` extra.
        """
        classes = {} if path is None else self._classes(path)
        if classes is None:
            return None
        if path is not None:
            _require_no_masks(path, classes)
        data = {"use": "vision.folder", "root": path or Path("photos"), "size": 64}
        return supervised(data, {"use": "cnn"}, **_augmentation(_AUGMENT, list(classes)))

    def _classes(self, root: Path) -> dict[str, list[str]] | None:
        """Each class's images, or None if the subfolders are not classes."""
        with suppress(InputError):
            classes = find_layout(root).splits["train"]
            # train2017/ and val2017/ are splits, and images/ and masks/ are no classes either.
            are_splits = all(name.lower().startswith(("train", "val", "test")) for name in classes)
            if len(classes) > 1 and not are_splits and self._mask_folder(root) is None:
                return classes
        return None

    def masks(
        self, path: Path | None, target: str | None, options: Mapping[str, Any] | None = None
    ) -> Tables | None:
        """Segments photos, from images/ beside masks/, or a labelling tool's export of masks.

        It needs the `timm` extra, and fetches the encoder's weights once. Under [data], set `size`
        to about the photos' shape, and name the `classes` and the `void` value if the files do not.
        """
        data, has_valid = {"use": "vision.masks", "root": Path("photos"), **(options or {})}, False
        if path is not None:
            from pipetrain.builtin.vision.data.segmentation.layouts.read import layout_of

            is_yaml = path.suffix.lower() in (".yaml", ".yml") and path.is_file()
            data["root"] = root = path.parent if is_yaml else path
            if (folder := self._mask_folder(root)) is None:
                return None
            # Ambiguous splits raise an error here, while faults are left for the run to report.
            layout = layout_of(folder, data.get("splits"), "classes" in data)
            has_valid = any(pair.split == "valid" for pair in layout.pairs)
        # Label Studio's brushes may look like arrays, and masks may have a table beside them.
        return mask_starter(data, has_valid) | {"priority": 1}


def _find_mask_folder(root: Path) -> "MaskFolder | None":
    from pipetrain.builtin.vision.data.segmentation.layouts.read import find_mask_folder

    return find_mask_folder(root) if root.is_dir() else None


def labelled(
    path: Path | None, target: str | None, options: Mapping[str, Any] | None = None
) -> Tables | None:
    """Predicts a column of a table for photos, from a folder that holds both.

    If a cell holds several labels, [data] must have their `separator`, and the loss must be "bce".
    """
    data = {"use": "vision.labelled", "root": Path("photos"), "labels": Path("labels.csv")}
    data |= {"file": "file", "target": target or "label", "size": 64, **(options or {})}
    if path is None:
        return supervised(data, {"use": "cnn"})
    tables = sorted(filter(is_table, list_data(path))) if path.is_dir() else []
    if not tables or not any(images_under(path, skipped=[])):
        return None
    # With a --target, this is as likely as the masks or the boxes that the folder may have too.
    return _from_table(path, _training_table(tables), target, data, options or {}) | {"priority": 1}


def _from_table(
    path: Path, labels: Path, target: str | None, data: Tables, options: Mapping[str, Any]
) -> Tables:
    if target is None:
        raise needs_target(labels)
    from pipetrain.builtin.shared.table_targets import TargetColumn

    reading = {key: options[key] for key in _READ_OPTIONS if key in options}
    file = _file_column(labels, target, ImageIndex(path), reading)
    data |= {"root": path, "labels": labels, "file": file, **options}
    # An empty cell among numbers or classes is a fault, which the run names.
    table = pipetrain.read_table(labels, {file: "text", target: "auto"}, **reading)
    cells = table[target].dropna()
    fields = pipetrain.table_fields(table, labels, [file, target], **reading)
    written = [] if cells.dtype.kind in "fM" else list(cells.unique())
    if separator := find_separator(written):
        data.setdefault("separator", separator)
        augment = _augmentation(_AUGMENT[1:], written)
        return supervised(data, {"use": "cnn"}, "f1", starter_split(fields), **augment)
    if (classes := TargetColumn.of(cells, labels).classes) is None:
        return supervised(data, {"use": "cnn"}, "mae", starter_split(fields))
    split = starter_split(fields, table[target])
    return supervised(
        data, {"use": "cnn"}, "accuracy", split, **_augmentation(_AUGMENT[1:], classes)
    )


def mask_starter(data: Mapping[str, Any], has_valid: bool) -> Tables:
    """The pipeline that `init` writes around a [data] table whose targets are masks."""
    data = {**data, "size": data.get("size", [192, 256])}
    tables = supervised(data, {"use": "vision.segmenter"}, "iou", batch_size=8, augment=_AUGMENT)
    if has_valid:
        del tables["split"]
    pictures = {"use": "vision.grid", "show": "outputs", "split": "valid"}
    return tables | {"reporters": {"pictures": pictures}}


def _augmentation(augment: list[Any], classes: Sequence[str]) -> Tables:
    """No augmentation if a label may say where something is, or which way it faces."""
    are_numbers = classes and all(re.fullmatch(r"[-+]?[0-9.]+", name) for name in classes)
    return {} if are_numbers or any(map(_LEFT_OR_RIGHT.search, classes)) else {"augment": augment}


def _require_no_masks(root: Path, classes: Mapping[str, Sequence[str]]) -> None:
    """Refuses a "class" whose files have the names of another's, and only a few colours."""
    from pipetrain.builtin.shared.image_decoding import open_image

    names = {
        frozenset(MASK_ENDING.sub("", Path(file).stem) for file in files)
        for files in classes.values()
    }
    if len(names) > 1:
        return
    has_few_colors = {}
    for name, files in classes.items():
        with suppress(DamagedImage), open_image(read_image_bytes(root / files[0])) as image:
            has_few_colors[name] = image.convert("RGB").getcolors(_MAX_MASK_COLORS) is not None
    if len(set(has_few_colors.values())) > 1:
        masks = max(has_few_colors, key=has_few_colors.__getitem__)
        photos = min(has_few_colors, key=has_few_colors.__getitem__)
        raise InputError(
            f"in {root}, {masks}/ seems to hold the masks of the photos in {photos}/; name those "
            "folders masks/ and images/. If they are classes, use --kind vision.folder without "
            "--data"
        )


def _training_table(tables: list[Path]) -> Path:
    named = [table for table in tables if table.stem.lower().startswith("train")] or tables
    if len(named) > 1:
        listed = first_few([table.name for table in named], 4)
        raise InputError(
            f"{named[0].parent} has several tables, {listed}; use --kind vision.labelled without "
            "--data, and name one in the pipeline"
        )
    return named[0]


def _file_column(labels: Path, target: str, index: ImageIndex, reading: Mapping[str, Any]) -> str:
    table = pipetrain.read_table(labels, {target: "auto"}, others="text", **reading)
    found = {
        name: sum(_names_a_photo(cell, index) for cell in cells.dropna()[:_SAMPLED_ROWS])
        for name, cells in table.drop(columns=target).items()
    }
    if not any(found.values()):
        raise InputError(f"{labels} has no column that names the photos beside it")
    return str(max(found, key=lambda name: (found[name], table[name].nunique())))


def _names_a_photo(cell: str, index: ImageIndex) -> bool:
    with suppress(LookupError):
        return bool(index.find(cell))
    return False
