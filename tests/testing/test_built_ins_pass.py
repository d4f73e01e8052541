"""Every built-in passes the kit. One that is added without a line in a table here fails."""

import numpy as np
import pytest
from PIL import Image
from pipeline_kit import in_empty_folder  # noqa: F401

from pipetrain import testing
from pipetrain.host import Host

HOST = Host()
BUILT_IN = [
    (stage, use)
    for namespace in HOST.builtin_namespaces
    for stage, factories in HOST.plugin(namespace).factories.items()
    for use in factories
]

SIZES = {"train": 14, "valid": 6, "test": 0}
BASE = {
    "data": {"use": "random_images", "size": 8, "channels": 3, "classes": 6, **SIZES},
    "loader": {"batch_size": 4, "workers": 0},
    "models": {"main": {"use": "mlp", "hidden": [4], "dropout": 0.1}},
    "losses": {"main": {"use": "cross_entropy"}},
    "optimizers": {"main": {"use": "sgd", "lr": 0.01, "momentum": 0.5}},
}
REGRESSION = {
    "data": {"use": "random_table", "task": "regression", **SIZES},
    "losses": {"main": {"use": "mse"}},
}
BINARY = {
    "data": {"use": "random_table", "classes": 2, **SIZES},
    "models": {"main": {"use": "mlp", "outputs": 1}},
}

# The options that put each to work within a dozen steps.
OPTIONS = {
    "data": {
        "random_images": {"size": 8, **SIZES},
        "random_table": SIZES,
        "arrays": {"path": "arrays.npz"},
        "table": {"path": "table.csv", "target": "label"},
        "vision.dataset": {"name": "MNIST", "root": "."},
        "vision.folder": {"root": "images", "size": 8, "cache": "cache"},
    },
    "transforms": {
        "vision.random_crop": {"padding": 1},
        "vision.flip": {},
        "vision.cutout": {"size": 2},
        "vision.resized_crop": {},
        "vision.color_jitter": {"brightness": 0.2},
        "vision.mixup": {},
        "vision.cutmix": {},
    },
    "models": {
        "mlp": {"hidden": [4], "batch_norm": True},
        "cnn": {"channels": [2], "hidden": 4},
        "vision.model": {"name": "shufflenet_v2_x0_5", "pretrained": False},
        "vision.timm": {"name": "test_resnet", "pretrained": False},
    },
    "losses": {name: {} for name in ("cross_entropy", "nll", "bce", "mse", "l1", "huber")},
    "optimizers": {
        name: {}
        for name in (
            *("sgd", "adam", "adamw", "adagrad", "rmsprop"),
            *("nadam", "radam", "adadelta", "adamax", "adafactor"),
        )
    },
    "schedules": {
        "one_cycle": {},
        "warmup": {"over": "9 steps"},
        "cosine": {},
        "linear": {},
        "decay": {"every": "1 epoch"},
        "set_rate": {"at": "3 steps", "lr": 0.1},
        "plateau": {"patience": 0, "min_delta": 10.0},
        "early_stop": {"patience": 1, "min_delta": 10.0},
        "converged": {"window": 2, "tolerance": 10.0},
        "freeze": {"patterns": ["*.bias"], "after": "3 steps", "until": "9 steps"},
        "ema": {"decay": 0.5, "warmup": True},
    },
    "steps": {"supervised": {}},
    "metrics": {
        name: {}
        for name in (
            *("accuracy", "top_k", "mae", "mse", "f1"),
            *("precision", "recall", "auroc", "confusion_matrix"),
        )
    },
    "reporters": {"progress": {}, "csv": {}, "jsonl": {}, "vision.grid": {"count": 4}},
    "savers": {"checkpoint": {"monitor": ["loss", "accuracy"]}},
}
# The tables that some need changed around them.
AROUND = {"bce": BINARY} | dict.fromkeys(("mse", "l1", "huber", "mae"), REGRESSION)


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
    (folder / "MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"MNIST/raw/{split}-{name}-ubyte").write_bytes(head + array.tobytes())


def pipeline_with(stage, use):
    table = {"use": use, **OPTIONS[stage][use]}
    places = {
        "data": {"data": table},
        "steps": {"step": table},
        "transforms": {"loader": BASE["loader"] | {"augment": [table]}},
    }
    return BASE | AROUND.get(use, {}) | places.get(stage, {stage: {"main": table}})


@pytest.mark.parametrize("namespace", HOST.builtin_namespaces)
def test_the_hooks_and_options_are_sound(namespace):
    testing.check_hooks(namespace)


@pytest.mark.parametrize(("stage", "use"), BUILT_IN)
def test_state_resume_and_observers(stage, use, tmp_path):
    assert use in OPTIONS[stage], "give this built-in a line in OPTIONS"
    if stage == "data":
        write_data_files(tmp_path)
    pipeline = pipeline_with(stage, use)
    testing.check_state(pipeline)
    testing.check_resume(pipeline)
    testing.check_reporters(pipeline)
