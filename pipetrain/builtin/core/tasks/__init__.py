"""What targets and outputs mean. Whatever a pipeline leaves unsaid is worked out."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain import Factories, InputError, RunView, Task, hookimpl
from pipetrain.builtin.shared import by_name

Outputs = Literal["logits", "probabilities", "log_probabilities"] | None
Threshold = Annotated[float, Field(gt=0, lt=1)] | None
ClassAxis = Literal[1, 2, 3, -1] | None
ClassName = bool | int | str | None
Part = int | str | None


@hookimpl
def pipetrain_tasks() -> Factories[Task]:
    return by_name(
        auto, classification, multilabel, regression, segmentation, image_to_image, tokens
    )


def auto(
    run: RunView,
    *,
    outputs: Outputs = None,
    positive: ClassName = None,
    threshold: Threshold = None,
    ignore_index: int | None = None,
    class_axis: ClassAxis = None,
    shift: bool | None = None,
    output: Part = None,
) -> Task:
    """One of the other tasks, chosen from the data, the loss and the first batch.

    Each of the others takes some of these options. What is not stated is worked out.

    Args:
        outputs: What the model's scores are.
        positive: The class that f1, precision, recall, iou, dice, auroc and average_precision are
            about, and that bce's `pos_weight` weights. Without it they average over the classes,
            except that with two classes auroc and average_precision take the second.
        threshold: The probability above which the positive class, or a label, is predicted. The
            default is 0.5.
        ignore_index: The label that is no class, and counts in no score.
        class_axis: The dimension that has the classes, where the output's shape allows several.
        shift: Whether each position's output is about the next position's target.
        output: Which part of a tuple, dict or dataclass answers the target.
    """
    return _task(None, **locals())


def classification(
    run: RunView,
    *,
    outputs: Outputs = None,
    positive: ClassName = None,
    threshold: Threshold = None,
    ignore_index: int | None = None,
    output: Part = None,
) -> Task:
    """One class for each sample."""
    return _task("classification", **locals())


def multilabel(
    run: RunView,
    *,
    outputs: Outputs = None,
    threshold: Threshold = None,
    ignore_index: int | None = None,
    output: Part = None,
) -> Task:
    """Any number of labels for each sample, as a row of zeros and ones."""
    return _task("multilabel", **locals())


def regression(run: RunView, *, output: Part = None) -> Task:
    """Numbers for each sample."""
    return _task("regression", **locals())


def segmentation(
    run: RunView,
    *,
    outputs: Outputs = None,
    positive: ClassName = None,
    threshold: Threshold = None,
    ignore_index: int | None = None,
    class_axis: ClassAxis = None,
    output: Part = None,
) -> Task:
    """A class for each pixel, in a mask that moves with the input."""
    return _task("segmentation", **locals())


def image_to_image(run: RunView, *, output: Part = None) -> Task:
    """An image for each sample, which moves with the input."""
    return _task("image_to_image", **locals())


def tokens(
    run: RunView,
    *,
    outputs: Outputs = None,
    ignore_index: int | None = None,
    class_axis: ClassAxis = None,
    shift: bool | None = None,
    output: Part = None,
) -> Task:
    """A class for each position of a sequence."""
    return _task("tokens", **locals())


def _task(use: str | None, run: RunView, **options: Any) -> Task:
    if use is None and hasattr(run.data.preprocess, "default_task"):
        return _of_the_data(run, {name: it for name, it in options.items() if it is not None})

    from pipetrain.builtin.core.tasks.choose import before_training
    from pipetrain.builtin.core.tasks.options import Options

    return before_training(run, Options(use, **options))


def _of_the_data(run: RunView, options: dict[str, Any]) -> Task:
    factory: Callable[..., Task] = run.data.preprocess.default_task  # type: ignore[union-attr]
    for name in options.keys() - inspect.signature(factory).parameters.keys():
        raise InputError("the task that comes with this data has no such option", option=name)
    return factory(run, **options)
