"""A task says what targets and outputs mean. The host and the other components ask it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pipetrain.api.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from pipetrain.api.data import Batch, DataInfo
    from pipetrain.api.protocols import Loss, Metric
    from pipetrain.api.targets import Targets


class Move(Protocol):
    """The flips or crops that a transform has drawn for a batch, to repeat on its targets.

    Images and masks have the shape (count, channels, height, width).
    """

    def images(self, images: Tensor, /) -> Tensor: ...

    def masks(self, masks: Tensor, fill: int, /) -> Tensor:
        """No values are blended, and padding becomes `fill`."""

    def boxes(self, boxes: Tensor, /) -> Tensor:
        """(count, boxes, 4) as x1, y1, x2, y2 in fractions of the image's sides, not clipped."""


@dataclass(frozen=True)
class FirstStep:
    """The first batch, with its output and losses. Its callables change no state of the run."""

    batch: Batch
    output: Any
    losses: Mapping[str, Tensor]
    probes: Mapping[str, Callable[[Tensor, Tensor, Tensor], tuple[float, Tensor] | None]] = field(
        default_factory=dict
    )
    """By loss name, `probe(part, value, target)` puts `value` in place of the output's tensor
    `part`. It gives the loss and its gradient there, or None. A custom step has no probes."""
    eval_output: Any = None
    """The output in evaluation mode, if the model has its own code for that or is compiled."""


class AnswerFile(NamedTuple):
    """One sample's answer as the content of a file."""

    suffix: str
    """The suffix of the file's name, such as ".png"."""
    content: bytes
    note: str | None = None
    """A sentence for the user. `predict` prints it once, with the number of files that have it."""


class Task:
    """The base class of tasks. It knows nothing of the targets: override what you know."""

    name = "custom"
    ignore_index: int | None = None
    """The label of targets that count in no score. It is not one of the classes."""
    positive: int | None = None
    """The positive class of precision, recall and the like, if there is one."""
    moves_target = False
    """Whether geometric transforms have to call `move_target`."""
    assumed: Sequence[str] = ()
    """Sentences for the user: what was assumed or looks wrong, and which key says otherwise."""

    def describe(self) -> str:
        return self.name

    def with_targets(self, targets: Targets) -> Task:
        """Returns the task after it has inspected the targets. It is called before `adapt`."""
        return self

    def adapt(self, data: DataInfo) -> DataInfo:
        """The data as all other components see it, with the `output_shape` that a model needs."""
        return data

    def settle(self, batch: Batch, output: Any, losses: Mapping[str, Tensor]) -> Task:
        """Returns the task for the rest of the run, given the first batch, output and losses.

        After a backward pass, the output's tensors have their `grad`.
        """
        return self

    def examine(self, step: FirstStep) -> Task:
        """Replaces `settle` for a task that needs more. An `InputError` stops every rank."""
        return self.settle(step.batch, step.output, step.losses)

    def unexpected(self, target: Any) -> Tensor | None:
        """A mask of the target values that the task would misread. Any such value stops the run.

        Once it has returned None, it is not called again.
        """
        return None

    def state_dict(self) -> dict[str, Any]:
        """What `settle` found, as values that JSON can hold."""
        return {}

    def restored(self, state: Mapping[str, Any]) -> Task:
        """Returns the task that gave this `state_dict`. It is called in place of `settle`."""
        return self

    def default_metrics(self) -> dict[str, Metric]:
        """New metrics by column name, for the names that the pipeline does not use itself."""
        return {}

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        """The arguments for this metric, in the form that its `takes` asks for, if it has one."""
        return output, target

    def chance_accuracy(self, targets: Iterable[Any]) -> float | None:
        """What the best constant answer scores on these batches of stored targets, for `show`."""
        return None

    def chance_perplexity(self, targets: Iterable[Any]) -> float | None:
        """Like `chance_accuracy`, for a task that is scored by perplexity."""
        return None

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        """For each of `size` samples, the columns that `predict` writes. `prediction` is first."""
        raise InputError(f'the task "{self.name}" does not say how an output becomes a prediction')

    def main_output(self, output: Any) -> Any:
        """The part of an output that `predictions` interprets. `predict` writes the rest as is."""
        return output

    def to_target_units(self) -> Callable[[Tensor], Tensor] | None:
        """A function from the main output to the numbers that `predict` gives, if they differ.

        `load_model` and `export` append it to the model, so torch must be able to trace it.
        """
        return None

    def prediction_arrays(self, output: Any, size: int) -> Tensor | None:
        """For `predict --out FOLDER`: an array for each sample, along the first axis."""
        return None

    def answer_file(self, answer: Tensor, source: Path, data: DataInfo) -> AnswerFile | None:
        """The file for one sample's array. `source` is the file that the sample was read from.

        With None, a `Domain` may choose the format, and otherwise it is a .npy.
        """
        return None

    def name_targets(self, target: Any, size: int) -> list[Any] | None:
        """Each sample's target in the form of its `prediction`, if that fits in a caption."""
        return None

    def draw(self, output: Any, size: int) -> Tensor | None:
        """Images with values from 0 to 1, for outputs that are not images already."""
        return None

    def annotate(self, images: Tensor, output: Any, target: Any) -> Tensor | None:
        """Pictures of the inputs with their targets and, unless `output` is None, the answers.

        Both `images` and the result are RGB bytes on the CPU, (count, 3, height, width).
        """
        return None

    def sample_losses(self, loss: Loss, output: Any, target: Any) -> Tensor | None:
        """Each sample's loss. With None, the host calls `loss` on one sample at a time."""
        return None

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor | Sequence[Any]]:
        """Columns to keep for each of `size` samples, which may be of many batches joined.

        By default the `prediction` and the named `target`, and nothing while `training`.
        """
        if training or type(self).predictions is Task.predictions:
            return {}
        records = {"prediction": [row["prediction"] for row in self.predictions(output, size)]}
        named = self.name_targets(target, size)
        if named is None and getattr(target, "shape", None) in ((size,), (size, 1)):
            named = target.flatten().tolist()
        return records if named is None else {"target": named} | records

    def full_size_inputs(
        self, metric: Metric, output: Any, targets: Sequence[Tensor]
    ) -> Iterable[tuple[Any, Any]] | None:
        """Replaces `metric_inputs` if a held-out dataset has `full_size_targets`.

        Each pair is one sample or, for a metric that accumulates over a pass, part of a sample.
        """
        return None

    def full_size_records(self, output: Any, targets: Sequence[Tensor]) -> Mapping[str, Tensor]:
        """Replaces `sample_records` for such a dataset, unless the result is empty."""
        return {}

    def full_size_predictions(
        self, output: Any, sizes: Sequence[tuple[int, int]]
    ) -> Iterable[Tensor | Mapping[str, Sequence[Any]]] | None:
        """For whole photos of these heights and widths, each one's answer in its own pixels.

        That is an array for `--out FOLDER`, or else columns of any number of rows.
        """
        return None

    def class_names(self) -> Sequence[str]:
        """The names of the class numbers in `sample_records`."""
        return ()

    def count_tokens(self, batch: Batch) -> Tensor | None:
        """Each sample's number of scored tokens, if the targets are tokens.

        Spans may count them.
        """
        return None

    def class_axis(self, output: Tensor) -> int:
        """1 or -1: where the built-in losses find the classes, if the shape allows both."""
        return 1

    def cut(self, batch: Batch, rows: slice) -> Batch | None:
        """These rows of a batch.

        With None, the host finds the samples' axis in each tensor itself.
        """
        return None

    def move_target(self, target: Any, move: Move) -> Any:
        return target

    def mixable(self, target: Any) -> Tensor:
        """The targets as floats whose weighted mean is the target of a blend of the inputs."""
        raise InputError(f'the targets of the task "{self.name}" cannot be mixed')
