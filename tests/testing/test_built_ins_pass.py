"""Every built-in passes the kit. One that is added without a line in a table here fails."""

import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from sources_kit import write_data_files
from torch.utils.data import TensorDataset

from pipetrain import testing
from pipetrain.host import Host

HOST = Host()
BUILT_IN = [
    (stage, use)
    for namespace in HOST.builtin_namespaces
    for stage, factories in HOST.plugin(namespace).factories.items()
    for use in factories
]
# A run costs far more than these components do, so all those of a stage share one run.
TOGETHER = ("metrics", "optimizers", "transforms")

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


def of_same_shape(shape, layer, loss, target):
    """Tables for a model that gives as many values as it takes."""
    inputs = torch.randn(14, *shape, generator=torch.Generator().manual_seed(0))
    samples = TensorDataset(inputs, target(inputs))
    return {
        "data": {"train": samples, "valid": samples},
        "models": {"main": {"use": lambda: getattr(torch.nn, layer)(3, 3, 1)}},
        "losses": {"main": {"use": loss}},
    }


# The options that put each built-in to work within a dozen steps.
OPTIONS = {
    "data": {
        "random_images": {"size": 8, **SIZES},
        "random_table": SIZES,
        "arrays": {"path": "arrays.npz"},
        "table": {"path": "table.csv", "target": "label"},
        "vision.dataset": {"name": "MNIST", "root": "."},
        "vision.folder": {"root": "images", "size": 8, "cache": "cache"},
        "vision.labelled": {"root": "images", "labels": "labels.csv", "file": "file"}
        | {"target": "age", "size": 8, "cache": "cache"},
        "vision.masks": {"root": ".", "size": 4, "cache": "cache"},
    },
    "tasks": {
        name: {}
        for name in (
            *("auto", "classification", "multilabel", "regression"),
            *("segmentation", "image_to_image", "tokens"),
        )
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
        "tabm": {"members": 2, "hidden": [4, 4], "embedding": 2, "dropout": 0.1},
        "cnn": {"channels": [2], "hidden": 4},
        "vision.fast_cnn": {"blocks": [[4, 4]]},
        "vision.model": {"name": "shufflenet_v2_x0_5", "pretrained": False},
        "vision.timm": {"name": "test_resnet", "pretrained": False},
        "vision.segmenter": {"encoder": "test_resnet", "pretrained": False}
        | {"options": {"encoder_depth": 2, "decoder_channels": [4, 4]}},
    },
    "losses": {name: {} for name in ("cross_entropy", "nll", "bce", "dice", "mse", "l1", "huber")},
    "optimizers": {
        name: {}
        for name in (
            *("sgd", "adam", "adamw", "adagrad", "rmsprop"),
            *("nadam", "radam", "adadelta", "adamax", "adafactor", "muon"),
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
            *("average_precision", "iou", "dice", "perplexity", "rmse", "r2"),
        )
    },
    "reporters": {"progress": {}, "csv": {}, "jsonl": {}, "vision.grid": {"count": 4}},
    "savers": {"checkpoint": {"monitor": ["loss", "accuracy"]}},
}
# The tables of BASE that a built-in needs replaced.
OTHER_TABLES = {
    "nll": {"task": {"outputs": "logits"}},
    "bce": BINARY,
    "multilabel": of_same_shape((3,), "Linear", "bce", lambda x: x > 0),
    "tokens": of_same_shape((3, 5), "Conv1d", "cross_entropy", lambda x: x.argmax(1)),
    "segmentation": of_same_shape((3, 4, 4), "Conv2d", "cross_entropy", lambda x: x.argmax(1)),
    "image_to_image": of_same_shape((3, 4, 4), "Conv2d", "mse", lambda x: -x),
    "vision.segmenter": of_same_shape((3, 4, 4), "Conv2d", "cross_entropy", lambda x: x.argmax(1)),
    "vision.masks": of_same_shape((3, 4, 4), "Conv2d", "dice", lambda x: x.argmax(1)),
    "vision.labelled": REGRESSION,
} | dict.fromkeys(("mse", "l1", "huber", "mae", "rmse", "r2", "regression"), REGRESSION)


def pipeline_with(stage, use):
    table = {"use": use, **OPTIONS[stage][use]}
    places = {
        "data": {"data": table},
        "tasks": {"task": table},
        "steps": {"step": table},
    }
    return BASE | OTHER_TABLES.get(use, {}) | places.get(stage, {stage: {"main": table}})


@pytest.mark.parametrize("namespace", HOST.builtin_namespaces)
def test_the_hooks_and_options_pass(namespace):
    testing.check_hooks(namespace)


def check(pipeline):
    testing.check_state(pipeline)
    testing.check_resume(pipeline)
    testing.check_reporters(pipeline)


def test_no_built_in_is_left_out():
    assert [(stage, use) for stage, use in BUILT_IN if use not in OPTIONS[stage]] == []


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "use"), [pair for pair in BUILT_IN if pair[0] not in TOGETHER])
def test_state_resume_and_observers(stage, use, tmp_path):
    if stage == "data":
        write_data_files(tmp_path)
    check(pipeline_with(stage, use))


@pytest.mark.slow
@pytest.mark.parametrize("other_tables", [{}, REGRESSION], ids=["classes", "numbers"])
def test_the_metrics_side_by_side(other_tables):
    uses = [use for use in OPTIONS["metrics"] if OTHER_TABLES.get(use, {}) == other_tables]
    check(BASE | other_tables | {"metrics": {f"the_{use}": {"use": use} for use in uses}})


@pytest.mark.slow
def test_the_optimizers_with_a_layer_each():
    uses = list(OPTIONS["optimizers"])
    model = {"use": "mlp", "hidden": [4] * len(uses), "activation": "tanh"}
    tables = {use: {"use": use, "params": f"body.{2 * layer}"} for layer, use in enumerate(uses)}
    check(BASE | {"models": {"main": model}, "optimizers": tables})


@pytest.mark.slow
def test_the_transforms_in_a_row():
    augment = [{"use": use, **options} for use, options in OPTIONS["transforms"].items()]
    check(BASE | {"loader": BASE["loader"] | {"augment": augment}})
