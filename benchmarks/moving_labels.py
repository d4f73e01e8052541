"""Compare how fast batches with masks and with boxes arrive: pipetrain, and v2 with DataLoader.

Usage: python benchmarks/moving_labels.py CAMVID BCCD

Both deliver normalised floats of 288 by 384 pixels after a resized crop and a flip, with the labels
moved. pipetrain is timed over a real run's second epoch, with a step that does nothing. DataLoader
is timed over its second epoch too, and its best worker count is kept. The two take turns.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from xml.etree import ElementTree

import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

import pipetrain

SIZE, BATCH, ROUNDS = [288, 384], 8, 3
MOVES = v2.Compose(
    [
        v2.RandomResizedCrop(SIZE, scale=(0.35, 1.0), ratio=(1.0, 16 / 9)),
        v2.RandomHorizontalFlip(),
        v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        v2.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


class Masks:
    def __init__(self, root: Path) -> None:
        self.files = sorted((root / "train" / "images").iterdir())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple:
        file = self.files[index]
        mask = tv_tensors.Mask(decode_image(file.parents[1] / "masks" / f"{file.stem}.png"))
        image, mask = MOVES(tv_tensors.Image(decode_image(file)), mask)
        return image, mask[0].long()


class Boxes:
    def __init__(self, root: Path) -> None:
        self.root, self.stems = root, (root / "ImageSets/Main/train.txt").read_text().split()
        trees = (ElementTree.parse(root / "Annotations" / f"{stem}.xml") for stem in self.stems)
        self.boxes = [
            [[float(corner.text) for corner in box] for box in tree.iter("bndbox")]
            for tree in trees
        ]

    def __len__(self) -> int:
        return len(self.stems)

    def __getitem__(self, index: int) -> tuple:
        image = tv_tensors.Image(
            decode_image(self.root / "JPEGImages" / f"{self.stems[index]}.jpg")
        )
        boxes = tv_tensors.BoundingBoxes(
            self.boxes[index], format="XYXY", canvas_size=image.shape[1:]
        )
        return MOVES(image, boxes)


def with_box_lists(items: list) -> tuple:
    images, boxes = zip(*items, strict=True)
    return torch.stack(images), boxes


def dataloader_rate(dataset: Masks | Boxes, workers: int) -> float:
    collate = with_box_lists if isinstance(dataset, Boxes) else None
    loader = DataLoader(
        dataset,
        BATCH,
        shuffle=True,
        num_workers=workers,
        collate_fn=collate,
        persistent_workers=workers > 0,
    )
    for _ in range(2):
        start = perf_counter()
        for _ in loader:
            pass
    return len(dataset) / (perf_counter() - start)


def pipetrain_rate(use: str, root: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = {
            "run": {"length": "2 epochs", "validate_every": "never", "device": "cpu"},
            "data": {"use": use, "root": str(root), "size": SIZE, "cache": scratch},
            "loader": {
                "batch_size": BATCH,
                "augment": [{"use": "vision.resized_crop"}, {"use": "vision.flip"}],
            },
            "model": torch.nn.Linear(1, 1),
            "step": {"use": lambda: lambda batch, update: None},
            "optimizer": {"use": "sgd", "lr": 0.0},
        }
        epoch = pipetrain.train(pipeline, out=Path(scratch, "run")).summary["train"].iloc[-1]
    return epoch["size"] / epoch["t_batch"]


def main(camvid: str, bccd: str) -> None:
    lines = []
    for use, kind, root in (("vision.masks", Masks, camvid), ("detection.boxes", Boxes, bccd)):
        rounds = [
            (
                pipetrain_rate(use, Path(root)),
                max(dataloader_rate(kind(Path(root)), workers) for workers in (0, 2)),
            )
            for _ in range(ROUNDS)
        ]
        own, peer = map(median, zip(*rounds, strict=True))
        ratios = [own_rate / peer_rate for own_rate, peer_rate in rounds]
        lines.append(
            f"{use}: {own:,.0f} photos/s, against {peer:,.0f}: {median(ratios):.1f} times "
            f"({min(ratios):.1f} to {max(ratios):.1f})"
        )
    print("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
