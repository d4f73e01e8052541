"""Generated photos with boxes, written in each of the three formats."""

import json
from pathlib import Path

import numpy as np
from photo_kit import COLOURS, NAMES, save, scene
from pipeline_kit import write
from pipetrain_detection import boxes

SPLITS = {"train": range(12), "val": range(12, 18)}


def photo(number):
    """The pixels and the objects. Photo 3 has no objects."""
    pixels, _, objects = scene(number)
    return (np.full_like(pixels, COLOURS[0]), []) if number == 3 else (pixels, objects)


def as_yolo(root, images="images/{}", labels="labels/{}"):
    write(root / "data.yaml", "names: [unused, red, green]\n")
    for split, numbers in SPLITS.items():
        for number in numbers:
            pixels, objects = photo(number)
            height, width, _ = pixels.shape
            save(root / images.format(split) / f"{number}.png", pixels)
            lines = [
                f"{label} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
                f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
                for label, x1, y1, x2, y2 in objects
            ]
            write(root / labels.format(split) / f"{number}.txt", "".join(lines))
    return root


def coco_document(numbers):
    document = {"images": [], "annotations": []}
    document["categories"] = [
        {"id": 10 * number, "name": name} for number, name in enumerate(NAMES)
    ]
    for number in reversed(numbers):
        pixels, objects = photo(number)
        height, width, _ = pixels.shape
        document["images"].append(
            {"id": number, "file_name": f"{number}.png", "height": height, "width": width}
        )
        document["annotations"] += [
            {"id": 10 * number + label, "image_id": number, "category_id": 10 * label, "iscrowd": 0}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            for label, x1, y1, x2, y2 in reversed(objects)
        ]
    return document


def as_coco(root, images="{}2017", labels="annotations/instances_{}2017.json"):
    for split, numbers in SPLITS.items():
        write(root / labels.format(split), json.dumps(coco_document(numbers), indent=1))
        for number in numbers:
            save(root / images.format(split) / f"{number}.png", photo(number)[0])
    return root


def voc_text(height, width, objects):
    corners = "".join(f"<{key}>{{}}</{key}>" for key in ("xmin", "ymin", "xmax", "ymax"))
    form = f"<object><name>{{}}</name><bndbox>{corners}</bndbox></object>\n"
    lines = [form.format(NAMES[label], *corners) for label, *corners in objects]
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{size}\n{''.join(lines)}</annotation>"


def as_voc(root, images="JPEGImages", labels="Annotations"):
    for split, numbers in SPLITS.items():
        if images == "JPEGImages":
            write(root / f"ImageSets/Main/{split}.txt", "\r\n".join(map(str, numbers)))
        for number in numbers:
            pixels, objects = photo(number)
            save(root / images.format(split) / f"{number}.png", pixels)
            write(
                root / labels.format(split) / f"{number}.xml", voc_text(*pixels.shape[:2], objects)
            )
    return root


def read(root, **options):
    return boxes(root=root, size=(32, 48), cache=Path("cache"), **options)


def objects_of(data, split="train"):
    """For each photo, its boxes as `scene` gives them."""
    found = []
    for _, target in map(getattr(data, split).__getitem__, range(len(getattr(data, split)))):
        corners = (target["boxes"] * target["size"].flip(0).repeat(2)).round(decimals=3).tolist()
        pairs = zip(target["labels"].tolist(), corners, strict=True)
        found.append(
            sorted((NAMES.index(data.classes[label]), *box) for label, box in pairs if label >= 0)
        )
    return found


def pipeline(root, **tables):
    return {
        "run": {"length": "2 epochs", "validate_every": "100 epochs", "device": "cpu"},
        "data": {"use": "detection.boxes", "root": str(root), "size": [32, 48], "cache": "cache"},
        "loader": {
            "batch_size": 4,
            "augment": [{"use": "vision.flip"}, {"use": "vision.resized_crop", "scale": [0.8, 1]}],
        },
        "model": {"use": "detection.centers", "encoder": "test_resnet", "pretrained": False}
        | {"stages": 3, "stride": 4, "width": 16, "max_boxes": 10},
        "loss": {"use": "detection.centers"},
        "optimizer": {"use": "adam", "lr": 0.01},
    } | tables
