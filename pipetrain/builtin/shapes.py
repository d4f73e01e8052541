"""The shapes that built-in models fit themselves to."""

from pipetrain import DataInfo, InputError


def image_shape(data: DataInfo) -> tuple[int, int, int]:
    if data.input_shape is None or len(data.input_shape) != 3:
        found = "not tensors" if data.input_shape is None else f"of shape {data.input_shape}"
        raise InputError(
            f"this model takes images of shape (channels, height, width); the inputs are {found}"
        )
    channels, height, width = data.input_shape
    return channels, height, width


def output_shape(data: DataInfo, outputs: int | None) -> tuple[int, ...]:
    """Of one sample: `outputs` numbers, a score for each class, or the target's own shape."""
    if outputs is not None:
        return (outputs,)
    if data.task == "classification":
        return (data.num_classes,)
    if data.task is None or data.target_shape is None:
        raise InputError(
            "the data has no tensor target to take the number of outputs from; set `outputs`",
            option="outputs",
        )
    return data.target_shape
