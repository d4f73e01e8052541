"""The reporter of image grids."""

from typing import Annotated, Literal

from pydantic import Field

from pipetrain import Factories, InputError, ModelName, Reporter, RunView, Span, hookimpl


@hookimpl
def pipetrain_reporters() -> Factories[Reporter]:
    return {"grid": grid}


def grid(
    run: RunView,
    *,
    show: Literal["inputs", "outputs", "samples"] = "inputs",
    model: ModelName | None = None,
    count: Annotated[int, Field(gt=0, le=1024)] = 64,
    every: Span = Span("1 epoch"),
    split: Literal["train", "valid"] = "train",
) -> Reporter:
    """Draws grids of images as PNG files under the run's images/, and a GIF of them at the end.

    Args:
        show: What to draw, which also names the files. "inputs" and "outputs" are of the latest
            batch. "samples" are what a model makes of one fixed input.
        model: The model to draw samples from. The files are then named samples-MODEL.
        count: The most images in a grid.
        split: With "valid", the last batch of a validation is drawn, and the files' name ends in
            -valid.
    """
    if model is not None and show != "samples":
        raise InputError('it is used only with show = "samples"', option="model")
    if split == "valid" and show == "samples":
        raise InputError('it is used only with show = "inputs" or "outputs"', option="split")
    if split not in run.data.sizes:
        raise InputError("there is no validation data; add [split] valid = 0.1", option="split")

    from pipetrain.builtin.vision.reporters.grids import InputGrid, OutputGrid, SampleGrid

    if show == "samples":
        name = "samples" if model is None else f"samples-{model}"
        return SampleGrid(run, name, count, every, model)
    shape = run.data.input_shape
    if show == "inputs" and shape is not None and (len(shape) != 3 or shape[0] not in (1, 3)):
        raise InputError(
            f"the inputs have shape {shape}, and images have (1 or 3, height, width)", option="show"
        )
    kind = InputGrid if show == "inputs" else OutputGrid
    return kind(run, show if split == "train" else f"{show}-{split}", count, every, split)
