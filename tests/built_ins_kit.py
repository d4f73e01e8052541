"""Pipelines that between them use every built-in, for the plugin kit's checks and the GPU tests.

A run costs far more than a component, so each pipeline holds as many as go together.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

SIZES = {"train": 14, "valid": 6, "test": 0}
IMAGES = {"use": "random_images", "size": 8, "channels": 3, "classes": 6, **SIZES}
BASE = {
    "drop": ["reporters.progress", "savers.checkpoint"],
    "run": {"length": "5 steps"},
    "data": IMAGES,
    "task": {"use": "auto"},
    "loader": {"batch_size": 4, "workers": 0},
    "models": {"main": {"use": "mlp", "hidden": [4], "batch_norm": True}},
    "losses": {"main": {"use": "cross_entropy"}},
    "optimizers": {"main": {"use": "sgd", "lr": 0.01, "momentum": 0.5}},
}


def tables_for(*names, **options):
    """A table for each `use`, given by position, or by keyword with its options."""
    tables = dict.fromkeys(names, {}) | options  # noqa: RUF024
    return {f"the_{use}": {"use": use, **table} for use, table in tables.items()}


def augmented(*names, **options):
    tables = tables_for(*names, **options).values()
    return BASE["loader"] | {
        "augment": [table | {"use": f"vision.{table['use']}"} for table in tables]
    }


def optimizing(*names):
    """Each optimizer has a layer of its own."""
    layers = {name: {"params": f"body.{2 * number}"} for number, name in enumerate(names)}
    model = {"use": "mlp", "hidden": [4] * len(names), "activation": "tanh"}
    return {"models": {"main": model}, "optimizers": tables_for(**layers)}


def samples(inputs, targets):
    return {"train": TensorDataset(inputs, targets), "valid": TensorDataset(inputs, targets)}


def pixels(outputs, stride=1):
    layers = lambda: nn.Sequential(nn.Conv2d(3, outputs, stride, stride))  # noqa: E731
    return {"main": {"use": layers}}


DRAWS = {"generator": torch.Generator().manual_seed(0)}
PHOTOS, WORDS = torch.rand(14, 3, 8, 8, **DRAWS), torch.randint(7, (14, 5), **DRAWS)
MASKS = torch.randint(3, (14, 8, 8), **DRAWS).masked_fill(PHOTOS[:, 0] < 0.2, 255)
COUNTED = ("accuracy", "f1", "precision", "recall", "iou", "dice", "confusion_matrix")
RANKED = ("auroc", "average_precision")
ONE_OF_EACH_KIND = ("f1", "confusion_matrix", "auroc")
ERRORS = ("mae", "mse", "rmse", "r2")
MOVES = ("flip", "resized_crop", "cutmix")
CASES = {
    "classes": {
        "task": {"use": "classification"},
        "run": BASE["run"] | {"clip_norm": 1.0},
        "loader": BASE["loader"] | {"micro_batch_size": 3, "balance": True},
        "losses": tables_for(cross_entropy={"weight": "balanced", "label_smoothing": 0.1}),
        "metrics": tables_for(*COUNTED, *RANKED, "perplexity", top_k={"k": 2}),
        "schedules": tables_for(
            *("one_cycle", "cosine", "linear"),
            warmup={"over": "9 steps"},
            decay={"every": "1 epoch"},
            set_rate={"at": "3 steps", "lr": 0.1},
            plateau={"patience": 0, "min_delta": 10.0},
            early_stop={"patience": 9},
            converged={"window": 2, "tolerance": 1e-9},
            freeze={"patterns": ["*.bias"], "after": "3 steps", "until": "9 steps"},
            ema={"decay": 0.5, "warmup": True},
        ),
        "savers": {"best": {"use": "checkpoint", "monitor": ["loss", "the_f1"]}},
    },
    "augmented": {
        "models": {"main": {"use": "cnn", "channels": [2, 2], "hidden": 4, "dropout": 0.0}},
        "loader": augmented(*MOVES, "color_jitter", "mixup", random_crop={}, cutout={"size": 2}),
        "drop": [],
        "reporters": tables_for("csv", "jsonl") | {"grid": {"use": "vision.grid", "count": 4}},
    },
    "optimizers": {
        "data": {"use": "arrays", "path": "arrays.npz"},
        **optimizing(
            *("sgd", "adam", "adamw", "adagrad", "rmsprop", "nadam", "radam", "adadelta", "adamax")
        ),
    },
    "optimizers that wait": optimizing("adafactor"),
    "binary table": {
        "data": {"use": "table", "path": "table.csv", "target": "label"},
        "split": {"valid": 6},
        "models": {"main": {"use": "mlp", "hidden": [4], "outputs": 1}},
        "losses": tables_for(bce={"pos_weight": 2.0}),
        "metrics": tables_for(*ONE_OF_EACH_KIND),
    },
    "ensemble": {
        "data": {"use": "table", "path": "table.csv", "target": "label"},
        "split": {"valid": 6},
        "models": {"main": {"use": "tabm", "members": 2, "hidden": [4, 4], "embedding": 2}},
    },
    "numbers": {
        "data": {"use": "random_table", "task": "regression", **SIZES},
        "task": {"use": "regression"},
        "losses": tables_for("mse", "l1", "huber"),
        "metrics": tables_for(*ERRORS),
    },
    "torchvision": {
        "data": {"use": "vision.dataset", "name": "MNIST", "root": "."},
        # BatchNorm over four values would magnify the kernels' rounding past the tolerance.
        "loader": {"batch_size": 14, "workers": 0},
        "models": {
            "main": {"use": "vision.model", "name": "shufflenet_v2_x0_5", "pretrained": False}
        },
        "run": {"length": "1 step"},
    },
    "fast": {
        "models": {"main": {"use": "vision.fast_cnn", "blocks": [[4, 4]]}},
        "optimizers": {"main": {"use": "muon"}},
        "run": {"length": "2 steps"},
    },
    "timm": {
        "data": {"use": "vision.folder", "root": "images", "size": 8, "cache": "cache"},
        "models": {"main": {"use": "vision.timm", "name": "test_resnet", "pretrained": False}},
        "run": {"length": "1 step"},
    },
    "measured photos": {
        "data": {"use": "vision.labelled", "root": "images", "labels": "labels.csv", "file": "file"}
        | {"target": "age", "size": 8, "cache": "cache"},
        "split": {"valid": 6},
        "losses": tables_for("mse"),
        "metrics": tables_for("rmse"),
    },
    "masked photos": {
        "data": {"use": "vision.masks", "root": ".", "size": 6, "cache": "cache"},
        "split": {"valid": 6},
        "models": {
            "main": {"use": "vision.segmenter", "encoder": "test_resnet", "pretrained": False}
            | {"options": {"encoder_depth": 2, "decoder_channels": [4, 4]}}
        },
        "loader": augmented("flip", random_crop={"padding": 2}),
        "losses": tables_for("dice", "cross_entropy"),
        "metrics": tables_for("iou"),
        "reporters": {"grid": {"use": "vision.grid", "show": "outputs", "split": "valid"}},
        "run": {"length": "2 steps"},
    },
    "labels": {
        "data": samples(PHOTOS, WORDS % 2),
        "task": {"use": "multilabel"},
        "losses": tables_for("bce"),
        "metrics": tables_for(*ONE_OF_EACH_KIND),
    },
    "masks": {
        "data": samples(PHOTOS, MASKS[:, ::2, ::2]),
        "task": {"use": "segmentation", "ignore_index": 255},
        "loader": augmented(*MOVES, random_crop={"padding": 2}),
        "models": pixels(3, stride=2),
        "metrics": tables_for(*ONE_OF_EACH_KIND),
    },
    "pictures": {
        "data": samples(PHOTOS, 1 - PHOTOS),
        "task": {"use": "image_to_image"},
        "loader": augmented(*MOVES, "mixup", random_crop={"padding_mode": "reflect"}),
        "models": pixels(3),
        "losses": tables_for("l1"),
        "metrics": tables_for(*ERRORS),
        "reporters": {"grid": {"use": "vision.grid", "show": "outputs"}},
    },
    "words": {
        "data": samples(WORDS, WORDS.masked_fill(WORDS == 0, -100)),
        "task": {"use": "tokens", "shift": True},
        "models": {"main": {"use": lambda: nn.Sequential(nn.Embedding(7, 7), nn.LogSoftmax(-1))}},
        "losses": tables_for("nll"),
        "metrics": tables_for("perplexity", "accuracy", "top_k"),
    },
}
