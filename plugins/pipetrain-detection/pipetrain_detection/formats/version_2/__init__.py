"""The readers of reading versions 1 and 2, by which stored runs keep their photos and splits.

Nothing here may change, and no new run comes here.
"""

from pipetrain_detection.formats.folder import Folder, stem_of
from pipetrain_detection.formats.labels import Labelled, Labels, shown
from pipetrain_detection.formats.version_2 import coco, voc, yolo

_FORMATS = {"yolo": yolo, "coco": coco, "voc": voc}


def read(folder: Folder) -> Labels | None:
    """None for a folder that these versions refused."""
    tried = [each for name, each in _FORMATS.items() if folder.options.format in (None, name)]
    found = [(each, files) for each in tried if (files := each.label_files(folder))]
    if len(found) != 1:
        return None
    labels: Labels = found[0][0].read(folder, found[0][1], folder.options.classes)
    has_train = any(photo.split == "train" for photo in labels.photos)
    kept: dict[str, Labelled] = {}
    for photo in sorted(labels.photos, key=lambda it: (stem_of(it.file), it.file, not it.split)):
        photo.split = photo.split or (None if has_train else "train")
        if photo.split is None:
            if photo.file not in kept:
                folder.faults.remark(photo.file, "Images that are in no split are not used")
        elif kept.setdefault(photo.file, photo) is not photo:
            other = shown(kept[photo.file].place)
            folder.faults.add(shown(photo.place), f"{photo.file} has labels already, in {other}")
    labels.photos = list(kept.values())
    return labels
