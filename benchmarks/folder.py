"""Compare `vision.folder` with torchvision's ImageFolder and DataLoader, on made-up photos.

Usage: python benchmarks/folder.py [PHOTOS]

Both deliver normalised float batches after a resized crop and a flip. pipetrain is timed over a
whole epoch of a real run, after the first, with a model that costs next to nothing. DataLoader is
timed with its workers already running and no model, and its best worker count is kept.
"""

import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import pipetrain

BATCH = 64
CLASSES = 10
ROUNDS = 3
CORES = os.cpu_count() or 1
WORKER_COUNTS = (0, CORES, 2 * CORES)
BATCHES_A_WORKER = 4
PHOTO, THUMBNAIL = (500, 375), (80, 64)


class Glance(torch.nn.Linear):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images[:, :, 0, 0])


def write_photos(root: Path, count: int, size: tuple[int, int]) -> Path:
    """Crops of one scene with detail at every scale, which compress about as photos do."""
    random, side = np.random.default_rng(0), 1536
    layers = (
        Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        for cells in (6, 24, 96, 384, 768)
    )
    mixed = np.mean([layer.resize((side, side)) for layer in layers], axis=0)
    scene = Image.fromarray(mixed.astype(np.uint8))
    for number in range(count):
        left, top = random.integers(side - max(size), size=2)
        file = root / f"class{number % CLASSES}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        scene.crop((left, top, left + size[0], top + size[1])).save(file, quality=90)
    return root


def train(root: Path, size: int) -> tuple[float, float]:
    """The samples a second of the second epoch, and the seconds spent outside the loop."""
    pipeline = {
        "drop": ["reporters.progress"],
        "run": {"length": "2 epochs", "device": "cpu"},
        "data": {
            "use": "vision.folder",
            "root": root,
            "size": size,
            "cache": root.parent / "cache",
        },
        "loader": {
            "batch_size": BATCH,
            "augment": [{"use": "vision.resized_crop"}, {"use": "vision.flip"}],
        },
        "model": Glance(3, CLASSES),
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.01},
    }
    start = perf_counter()
    rows = pipetrain.train(pipeline, out=Path(tempfile.mkdtemp(dir=root.parent), "run")).train
    outside = perf_counter() - start - rows["time"].iloc[-1]
    epochs = rows.groupby("epoch").agg({"time": "max", "size": "sum"})
    return epochs["size"][2] / (epochs["time"][2] - epochs["time"][1]), outside


def loaders(root: Path, size: int) -> dict[int, DataLoader]:
    steps = [
        v2.RandomResizedCrop(size, scale=(0.35, 1.0)),
        v2.RandomHorizontalFlip(),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5] * 3, [0.25] * 3, inplace=True),
    ]
    photos = ImageFolder(root, v2.Compose(steps))
    return {
        workers: DataLoader(
            photos,
            BATCH,
            sampler=RandomSampler(photos, num_samples=BATCH * BATCHES_A_WORKER * max(workers, 1)),
            num_workers=workers,
            persistent_workers=workers > 0,
        )
        for workers in WORKER_COUNTS
    }


def rate(loader: DataLoader) -> float:
    start = perf_counter()
    return sum(len(images) for images, _ in loader) / (perf_counter() - start)


def compare(root: Path, size: int) -> str:
    """Rounds alternate between the two, so that a busy machine slows both."""
    torch_loaders = loaders(root, size)
    for loader in torch_loaders.values():
        rate(loader)
    rounds = [
        (*train(root, size), *max((rate(loader), count) for count, loader in torch_loaders.items()))
        for _ in range(ROUNDS)
    ]
    pipetrain_rates, starts, best, workers = zip(*rounds, strict=True)
    ratios = sorted(
        rate_of_pipetrain / rate_of_torch
        for rate_of_pipetrain, rate_of_torch in zip(pipetrain_rates, best, strict=True)
    )
    return (
        f"{size:>6} {median(pipetrain_rates):>12,.0f} {median(best):>14,.0f} {median(workers):>8} "
        f"{median(ratios):>6.1f} {ratios[0]:>6.1f} to {ratios[-1]:<5.1f}"
        f"{starts[0]:>10.1f} s {median(starts[1:]):>10.1f} s"
    )


def peak_memory(root: Path) -> float:
    """The most megabytes, mapped files aside, of a process that fills the cache and trains."""
    child = multiprocessing.get_context("spawn").Process(target=train, args=(root, 64))
    child.start()
    process, peak = psutil.Process(child.pid), 0
    while child.is_alive():
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        sleep(0.02)
    if child.exitcode:
        sys.exit("the run failed")
    return peak / 1e6


def main(photos: int) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as scratch:
        root = write_photos(Path(scratch, "photos"), photos, PHOTO)
        kilobytes = sum(file.stat().st_size for file in root.glob("*/*")) / photos / 1000
        speeds = [compare(root, size) for size in (64, 224)]
        memory = {
            count: peak_memory(write_photos(Path(scratch, str(count)), count, THUMBNAIL))
            for count in (photos, 10 * photos)
        }
    print(f"\n{photos:,} JPEGs of {PHOTO[0]}x{PHOTO[1]}, {kilobytes:.0f} kB each; {CORES} cores")
    print(
        "pixels  pipetrain/s  ImageFolder/s  workers  ratio    its range   first start  later start"
    )
    print(*speeds, sep="\n")
    for count, megabytes in memory.items():
        print(f"memory held with {count:>7,} small JPEGs: {megabytes:,.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
