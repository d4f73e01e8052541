"""The host's own tables. As with components, the signature is the schema."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """The table [run]: how long, where and in what precision to train."""

    length: Span = Span("1 epoch")
    validate_every: Span = Span("1 epoch")
    seed: Seed = 0
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads in each process. By default torch's, but no more than the usable cores."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    tf32: bool | None = None
    """Whether CUDA may multiply float32 with 10 bits of mantissa. By default, as torch has it."""
    deterministic: bool = False
    """Use only kernels that give the same bits every time."""
    compile: bool = False
    clip_norm: Annotated[float, Field(gt=0)] | None = None
    sync_batch_norm: bool = False
    sample_records: bool | None = None
    """Whether to keep a row for each sample. By default, wherever that is cheap and safe."""
    weights: Path | None = None
    """A run's folder or a checkpoint to take the first weights from."""


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """Shares of the data's own train split: a ratio, or a whole number of samples."""

    train: SplitSize | None = None
    valid: SplitSize | None = None
    test: SplitSize | None = None
    subset: SplitSize | None = None
    """Keep only this much of each of the data's splits, before carving."""
    shuffle: bool = True
    stratify: bool = True
    seed: Seed = 0
    group: Position | None = None
    """Samples that share a value of this column or field stay in one split."""
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    fold: Count | None = None
    """The fold that is `valid`, counted from 1. By default, the first."""


def conflicts(table: str, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Keys that are sound by themselves but not together, each with its problem."""
    if table == "split" and (fold := given.get("fold")):
        if "folds" not in given:
            yield "fold", "needs the number of folds; add folds = 5"
        elif fold > (folds := given["folds"] or fold):
            yield "fold", f"there are only {folds} folds, counted from 1"


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """The table [loader]: how samples become batches."""

    batch_size: Count = 128
    micro_batch_size: Count | None = None
    shuffle: bool = True
    balance: bool = False
    drop_last: bool = False
    workers: Annotated[int, Field(ge=0, le=256)] | Literal["auto"] = "auto"
    input: Position | list[Position] | None = None
    target: Position | Literal[False] | None = None
    augment: Sequence[Transform] = ()
    collate: Callable[[list[Any]], Any] | None = None
    adapter: Callable[[Any], tuple[Any, Any]] | None = None
