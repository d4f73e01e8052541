"""A tiny data set in the files of each built-in source."""

import numpy as np
from PIL import Image


def write_data_files(folder):
    random = np.random.default_rng(0)
    images = random.integers(256, size=(14, 8, 8), dtype=np.uint8)
    labels = np.arange(14, dtype=np.uint8) % 2
    np.savez(folder / "arrays.npz", x=images, y=labels)
    rows = [f"{random.random()},{'ab'[label]}\n" for label in labels]
    (folder / "table.csv").write_text("x,label\n" + "".join(rows))
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"images/{label}/{number}.png")
        (folder / f"masks/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image // 100).save(folder / f"masks/{label}/{number}.png")
    (folder / "labels.csv").write_text("file,age\n" + "".join(f"{n},{n / 3}\n" for n in range(14)))
    (folder / "MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"MNIST/raw/{split}-{name}-ubyte").write_bytes(head + array.tobytes())
