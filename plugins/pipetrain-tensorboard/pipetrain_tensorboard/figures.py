"""What is drawn from the models and the latest batch."""

import contextlib
import io
import math
import warnings
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.tensorboard import SummaryWriter
from torchvision.utils import make_grid

from pipetrain import ModelMethods, RunView, members_of

_MAX_IMAGES = 64


def add_histograms(writer: SummaryWriter, run: RunView) -> None:
    for model_name, model in run.models.items():
        for name, parameter in model.named_parameters():
            for kind, values in (("weights", parameter), ("gradients", parameter.grad)):
                if values is None or is_lazy(values):
                    continue
                values = values.detach().to_dense().float()
                if (finite := values[values.isfinite()]).numel():
                    writer.add_histogram(f"{kind}/{model_name}/{name}", finite, run.step)


def add_images(writer: SummaryWriter, run: RunView) -> None:
    assert run.batch is not None
    for tag, value in (("inputs", run.batch.input), ("outputs", run.output)):
        if are_images(value):
            images = in_unit_range(value[:_MAX_IMAGES])
            grid = make_grid(images, nrow=math.ceil(math.sqrt(len(images))), pad_value=1)
            writer.add_image(tag, grid, run.step)


def add_parameter_counts(writer: SummaryWriter, run: RunView) -> None:
    lines = ["| model | parameters | trainable |", "|---|--:|--:|"]
    for name, model in run.models.items():
        parameters = [parameter for parameter in model.parameters() if not is_lazy(parameter)]
        trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        lines.append(
            f"| `{name}` | {sum(parameter.numel() for parameter in parameters):,} | {trainable:,} |"
        )
    writer.add_text("parameters", "\n".join(lines), run.step)


def add_graph(writer: SummaryWriter, run: RunView) -> None:
    assert run.batch is not None
    model = model_fed_by_data(run)
    # Tracing warns of much that does not matter to a picture, and prints its errors.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        writer.add_graph(model, run.batch.input, use_strict_trace=False)


def model_fed_by_data(run: RunView) -> nn.Module:
    """The first model that has no `example_input`, which a generator has."""
    models = list(run.models.values())
    fed_by_data = (model for model in models if not members_of(model, ModelMethods).example_input)
    return next(fed_by_data, models[0])


def are_images(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] in (1, 3)


def in_unit_range(images: Tensor) -> Tensor:
    images = images.float().cpu().nan_to_num(0, 0, 0)
    low, high = images.aminmax()
    return (images - low) / (high - low).clamp(min=1e-12)
