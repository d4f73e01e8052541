"""The host's own tables. As with components, the signature is the schema."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain.api.protocols import Transform
from pipetrain.api.span import Span
from pipetrain.toolkit import Count, Seed

SplitSize = Count | Annotated[float, Field(gt=0, le=1)]
Position = int | str


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How long, where and in what precision to train.

    Args:
        length: How long to train.
        validate_every: How often to evaluate the split `valid`.
        seed: Seeds the weights, the order of the samples and the augmentation.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        threads: The CPU threads in each process. The default is torch's, but no more than the
            usable cores.
        precision: With "bf16" or "fp16", models run under autocast, and losses in float32. "fp16"
            also scales the loss.
        tf32: Whether CUDA may round float32 to TF32 in products. By default, torch's settings stay
            as they are.
        deterministic: Whether to use only kernels that give the same bits every time.
        cudnn_benchmark: Whether cuDNN may time its algorithms and take the fastest, so that a
            resumed run may part from an unbroken one. By default it may not, whatever a script set.
        compile: Whether to compile the models.
        clip_norm: The largest norm that an update's gradients may have.
        sync_batch_norm: Whether BatchNorm sees the whole batch when there are several processes.
        sample_records: Whether to keep a row for each sample. By default they are kept wherever
            that is cheap and safe.
        weights: A run's folder or a checkpoint to take the first weights from.
    """

    length: Span = Span("1 epoch")
    validate_every: Span = Span("1 epoch")
    seed: Seed = 0
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    tf32: bool | None = None
    deterministic: bool = False
    cudnn_benchmark: bool | None = None
    compile: bool = False
    clip_norm: Annotated[float, Field(gt=0)] | None = None
    sync_batch_norm: bool = False
    sample_records: bool | None = None
    weights: Path | None = None


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """How to hold samples out of the data's own train split.

    A share is a ratio such as 0.1, or a number of samples such as 5000.

    Args:
        train: How much to keep for training. The default is all that is not held out.
        valid: How much to hold out for validation.
        test: How much to hold out for the test.
        subset: Keeps only this much of each of the data's splits, before any are held out.
        shuffle: With false, samples that have no `time` are split in the data's own order.
        stratify: Whether each split keeps the classes' proportions. A split by time does not.
        seed: Seeds the split.
        group: Samples that share a value of this column or field stay in one split. The default
            is an id that repeats, and false says that no id matters.
        time: The latest samples by this column or field are held out, and folds are backtests. The
            default is the data's date, and false says that no date matters.
        folds: The number of folds for cross-validation.
        fold: The fold that is `valid`, counted from 1. The default is the first.
    """

    train: SplitSize | None = None
    valid: SplitSize | None = None
    test: SplitSize | None = None
    subset: SplitSize | None = None
    shuffle: bool = True
    stratify: bool = True
    seed: Seed = 0
    group: Position | Literal[False] | None = None
    time: str | Literal[False] | None = None
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    fold: Count | None = None

    @property
    def group_by(self) -> Position | None:
        """The field that `group` names, if it names one. Position 0 is not false."""
        return None if self.group is False else self.group

    def count_parts(self, own: Collection[str]) -> int:
        """How many parts train is divided into, or 0. `own` names the data's own splits."""
        test = self.test is not None and "test" not in own
        valid = self.valid is not None and "valid" not in own
        parts = (self.folds or 1 + valid) + test
        return parts if parts > 1 else 0


def conflicts(table: str, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Keys that are valid alone but not together, each with its problem."""
    if table == "run" and given.get("cudnn_benchmark") and given.get("deterministic"):
        yield "cudnn_benchmark", "it gives other bits from run to run; remove it, or deterministic"
    if table == "split" and (fold := given.get("fold")):
        if "folds" not in given:
            yield "fold", "needs the number of folds; add folds = 5"
        elif fold > (folds := given["folds"] or fold):
            yield "fold", f"there are only {folds} folds, counted from 1"


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """How samples become batches.

    Args:
        batch_size: The samples in one step.
        micro_batch_size: The samples that go through the model at once. The default is the whole
            batch.
        shuffle: Whether each epoch has a new order.
        balance: Whether to draw each class equally often.
        drop_last: Whether to leave out a short last training batch.
        workers: The processes that load the data, from 0 to 256.
        keep_on_gpu: Whether a split of tensors in memory may stay on a CUDA device after its first
            pass, if there is room.
        input: The position or key of the input in a sample, or an array of them.
        target: The position or key of the target, or false for none.
        augment: The transforms of training batches, in order.
        collate: A component that makes a batch from a list of samples.
        adapter: A component that makes (input, target) from a batch.
    """

    batch_size: Count = 128
    micro_batch_size: Count | None = None
    shuffle: bool = True
    balance: bool = False
    drop_last: bool = False
    workers: Annotated[int, Field(ge=0, le=256)] | Literal["auto"] = "auto"
    keep_on_gpu: bool = True
    input: Position | list[Position] | None = None
    target: Position | Literal[False] | None = None
    augment: Sequence[Transform] = ()
    collate: Callable[[list[Any]], Any] | None = None
    adapter: Callable[[Any], tuple[Any, Any]] | None = None
