"""The readers of reading versions 1 and 2, which give stored runs their photos and splits.

Their results must never change. New runs do not use them.
"""

from pipetrain_detection.formats.folder import ExportFolder, stem_of
from pipetrain_detection.formats.labels import LabelledPhoto, Labels
from pipetrain_detection.formats.version_2 import coco, voc, yolo

_FORMATS = {"yolo": yolo, "coco": coco, "voc": voc}


def read(folder: ExportFolder) -> Labels | None:
    """None for a folder that these versions refused."""
    tried = [reader for name, reader in _FORMATS.items() if folder.options.format in (None, name)]
    found = [(reader, files) for reader in tried if (files := reader.label_files(folder))]
    if len(found) != 1:
        return None
    labels: Labels = found[0][0].read(folder, found[0][1], folder.options.classes)
    has_train = any(photo.split == "train" for photo in labels.photos)
    kept: dict[str, LabelledPhoto] = {}
    for photo in sorted(
        labels.photos, key=lambda photo: (stem_of(photo.file), photo.file, not photo.split)
    ):
        photo.split = photo.split or (None if has_train else "train")
        if photo.split is None:
            if photo.file not in kept:
                folder.faults.remark(photo.file, "Images that are in no split are not used")
        elif kept.setdefault(photo.file, photo) is not photo:
            other = kept[photo.file].location
            folder.faults.add(photo.location, f"{photo.file} has labels already, in {other}")
    labels.photos = list(kept.values())
    return labels
