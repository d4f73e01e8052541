"""Guesses a task's options from the hints: which task it is, and what its labels mean."""

import math
from dataclasses import replace

from pipetrain.builtin.core.tasks.classification_task import positive_by_name
from pipetrain.builtin.core.tasks.hints import TaskHints
from pipetrain.builtin.core.tasks.options import WHITE, Options, is_explicit
from pipetrain.toolkit import Rule

_MAX_MASK_CLASSES = 32


def guess_options(hints: TaskHints, stated: Options) -> Options:
    """The options that need no output to guess. `output_guess.py` adds the rest."""
    name = stated.use or _task_name(hints, stated)
    options = Options(name, ignore_index=hints.ignore_index)
    knows_targets = hints.follows(Rule.TASK_FROM_ALL_TARGETS)
    has_classes = name not in ("none", "regression", "image_to_image")
    if not has_classes or not (knows_targets or hints.is_elementwise):
        return options
    labels, names, counts = hints.labels, hints.class_names, hints.facts.counts
    if labels == {-1, 1} or (labels == {-1} and hints.loss_kind != "classes"):
        options = replace(options, signed=True)
    elif labels != {1} and (hints.is_binary or not hints.facts.whole):
        options = replace(options, signed=False)
    may_decode = hints.has_built_in_loss or (hints.is_binary and hints.loss_kind != "classes")
    if WHITE in labels and hints.is_spatial and may_decode and max(len(names), len(labels)) < WHITE:
        # Beside 0 alone, the label 255 is white. Beside 0, 1 and so on, it marks void pixels.
        if labels <= {0, WHITE}:
            options = replace(options, white=True)
        elif labels == {*range(len(labels) - 1), WHITE} and not is_explicit(hints.ignore_index):
            options = replace(options, ignore_index=WHITE)
    is_pair = len(names) == 2 and name != "multilabel" and knows_targets
    if is_pair and positive_by_name(names) is None:
        options = replace(options, positive=names[0] if 0 < counts[0] < counts[1] else names[1])
    return options


def _task_name(hints: TaskHints, stated: Options) -> str:
    shape, loss_kind = hints.data.target_shape, hints.loss_kind
    states_numbers = stated.outputs in ("values", "logarithms", "log1p")
    if shape is None and not states_numbers:
        return "none"
    if shape is None or states_numbers or not _has_classes(hints):
        return "image_to_image" if hints.is_spatial else "regression"
    if math.prod(shape) == 1:
        return "classification"
    if hints.is_spatial:
        has_channels = len(shape) == len(hints.data.input_shape or ()) and shape[0] > 1
        if not has_channels or loss_kind == "classes" or hints.facts.sums_to_one:
            return "segmentation"
        return "multilabel" if hints.is_binary else "image_to_image"
    if hints.has_integer_targets:
        is_multilabel = hints.is_elementwise
        if is_multilabel is None:
            is_multilabel = loss_kind != "classes" and (hints.is_binary or bool(loss_kind))
        return "multilabel" if is_multilabel else "tokens"
    if loss_kind == "classes" or (hints.facts.sums_to_one and loss_kind != "binary"):
        return "classification" if len(shape) == 1 else "tokens"
    return "multilabel"


def _has_classes(hints: TaskHints) -> bool:
    data, loss_kind = hints.data, hints.loss_kind
    data_has_classes = data.task == "classification"
    if loss_kind == "classes" or hints.has_class_metric:
        return True
    if loss_kind == "binary":
        return data_has_classes or (hints.is_binary and not hints.target_is_input)
    may_be_numbers = hints.follows(Rule.LOSS_DECIDES_TASK) and not hints.is_label_encoded
    if loss_kind == "raw" or (loss_kind == "error" and may_be_numbers):
        return False
    has_one_output = loss_kind == "error" or hints.is_elementwise
    if data_has_classes and hints.has_integer_targets and has_one_output:
        # One number for each target can tell two classes apart, but no more.
        return hints.is_binary and (math.prod(data.target_shape or ()) > 1 or data.num_classes <= 2)
    # Some libraries keep a mask's classes as floats. With one output a pixel, it is an image.
    few_labels = 0 < len(hints.labels) <= _MAX_MASK_CLASSES and not hints.is_elementwise
    is_mask = hints.is_spatial and (hints.is_binary or few_labels) and not hints.target_is_input
    is_multi_hot = hints.is_binary and data.target_shape == (len(hints.class_names),)
    return data_has_classes or ((is_mask or is_multi_hot) and loss_kind is None)
