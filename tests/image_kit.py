"""Folders of small images, and pipelines that train on them."""

import zlib

import numpy as np
import torch
from PIL import Image


def write_images(root, *names, size=(12, 10)):
    """Noise that depends on the name alone. A class that begins with "d" is darker."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
        brightest = 100 if path.parent.name.startswith("d") else 256
        Image.fromarray(
            random.integers(brightest, size=(size[1], size[0], 3), dtype=np.uint8)
        ).save(path)
    return root


def pets(root, count=8):
    return write_images(
        root, *(f"{kind}/{number}.png" for kind in ("cat", "dog") for number in range(count))
    )


def everything(dataset):
    return dataset.get_batch(torch.arange(len(dataset)))


def pipeline(root, *, size=8, augment=(), **tables):
    return {
        "run": {"length": "4 steps", "device": "cpu"},
        "data": {
            "use": "vision.folder",
            "root": str(root),
            "size": size,
            "cache": str(root.parent / "cache"),
        },
        "loader": {"batch_size": 8, "augment": list(augment)},
        "model": {"use": "mlp", "hidden": [8]},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam"},
    } | tables
