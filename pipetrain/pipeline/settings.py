"""The host's own tables. As with components, the signature is the schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain.api.protocols import Transform
from pipetrain.api.span import Span

Count = Annotated[int, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Share = Count | Annotated[float, Field(gt=0, le=1)]
Position = int | str


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    length: Span = Span("1 epoch")
    validate_every: Span = Span("1 epoch")
    seed: Seed = 0
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    clip_norm: Annotated[float, Field(gt=0)] | None = None
    sync_batch_norm: bool = False
    weights: Path | None = None
    """A run's folder or a checkpoint to take the first weights from."""


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """Shares of the data's own train split: a ratio, or a whole number of samples."""

    train: Share | None = None
    valid: Share | None = None
    test: Share | None = None
    subset: Share | None = None
    """Keep only this much of each of the data's splits, before carving."""
    shuffle: bool = True
    stratify: bool = True
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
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
