"""Tasks, which say what targets and outputs mean. Options that a pipeline omits are guessed.

`chooser.py` builds one of the `*_task.py` classes from the guesses in `guess.py` and, after the
first batch, in `output_guess.py`. The task classes import none of those three.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain import Factories, InputError, RunView, Task, hookimpl
from pipetrain.builtin.shared import by_name

Outputs = Literal["logits", "probabilities", "log_probabilities", "values", "logarithms", "log1p"]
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
    outputs: Outputs | None = None,
    positive: ClassName = None,
    threshold: Threshold = None,
    ignore_index: int | None = None,
    class_axis: ClassAxis = None,
    shift: bool | None = None,
    output: Part = None,
    strict: bool | None = None,
) -> Task:
    """One of the other tasks, chosen from the targets, the loss and the first output.

    Each of the others takes some of these options. What is not stated is worked out.

    Args:
        outputs: What the model gives. In a regression, "values" are in the target's form, and
            "logits", "logarithms" and "log1p" get a sigmoid, `exp` or `expm1` first.
        positive: The class that f1, precision, recall, iou, dice, auroc and average_precision are
            about, and that bce's `pos_weight` weights. Of two classes it is by default 1, or the
            one with a name such as "yes", or else the rarer. More classes are averaged over.
        threshold: The probability above which the positive class, or a label, is predicted. The
            default is 0.5.
        ignore_index: The label that is no class, and counts in no score.
        class_axis: The dimension that has the classes, where the output's shape allows several.
        shift: Whether each position's output is about the next position's target.
        output: Which part of a tuple, dict or dataclass predicts the target.
        strict: With false, a run goes on although its loss, outputs and targets do not agree.
    """
    return _task(None, **locals())


def _factory(use: str, summary: str, *options: str) -> Callable[..., Task]:
    """The factory of one task, which takes some of `auto`'s options."""

    def factory(run: RunView, **stated: Any) -> Task:
        return _task(use, run, **stated)

    signature, names = inspect.signature(auto), {"run", "outputs", "output", "strict", *options}
    kept = [parameter for name, parameter in signature.parameters.items() if name in names]
    factory.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    factory.__name__, factory.__qualname__, factory.__doc__ = use, use, summary
    return factory


_LABEL_KEYS = ("threshold", "ignore_index")
classification = _factory("classification", "One class for each sample.", "positive", *_LABEL_KEYS)
multilabel = _factory("multilabel", "A row of zeros and ones for each sample.", *_LABEL_KEYS)
regression = _factory("regression", "Numbers for each sample.")
segmentation = _factory(
    "segmentation", "A class for each pixel.", "positive", "class_axis", *_LABEL_KEYS
)
image_to_image = _factory("image_to_image", "An image for each sample, which moves with the input.")
tokens = _factory("tokens", "A class for each position.", "ignore_index", "class_axis", "shift")
multilabel.class_form, regression.class_form = "columns", "amounts"  # type: ignore[attr-defined]


def _task(use: str | None, run: RunView, **options: Any) -> Task:
    if use is None and (of_data := run.data.preprocess_methods.default_task) is not None:
        stated = {name: value for name, value in options.items() if value is not None}
        for name in stated.keys() - inspect.signature(of_data).parameters.keys():
            raise InputError("the task that comes with this data has no such option", option=name)
        return of_data(run, **stated)  # type: ignore[no-any-return]

    from pipetrain.builtin.core.tasks.chooser import initial_task
    from pipetrain.builtin.core.tasks.options import Options

    return initial_task(run, Options(use, **options))
