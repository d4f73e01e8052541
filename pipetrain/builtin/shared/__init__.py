"""What the `core` and `vision` plugins share. Unlike the toolkit, it is not public."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, TypeVar

from pydantic import Field

from pipetrain import DataInfo, Factories, InputError
from pipetrain.toolkit import escape_controls, first_few

Built = TypeVar("Built")
Pixels = Annotated[int, Field(gt=0, le=16_384)]
ImageSize = Pixels | tuple[Pixels, Pixels]

# The split that each common name of a folder or a file stands for.
SPLIT_OF = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
}


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar for slow loading, shown only on a terminal. Yields the function that advances it."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(escape(escape_controls(title)), total=total)
        yield lambda count: progress.advance(task, count)


def by_name(*factories: Callable[..., Built]) -> Factories[Built]:
    """A hook's result: each factory under its Python name, which is what `use` takes."""
    return {factory.__name__: factory for factory in factories}


def truncated(lines: list[str], limit: int) -> list[str]:
    return lines if len(lines) <= limit else [*lines[:limit], f"and {len(lines) - limit:,} more"]


def similar_names(names: Iterable[str]) -> list[str]:
    """The names that differ from another only in case, Unicode form or a final full stop."""
    loose = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names}
    counts = Counter(loose.values())
    return sorted((name for name, key in loose.items() if counts[key] > 1), key=str.casefold)


def similar_class_notes(classes: Iterable[str]) -> list[str]:
    alike = first_few([f'"{name}"' for name in similar_names(classes)], 8)
    return [f"Some classes are spelt alike but kept apart: {alike}."] if alike else []


def height_and_width(size: ImageSize) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def image_shape(data: DataInfo) -> tuple[int, int, int]:
    if data.input_shape is None or len(data.input_shape) != 3:
        found = "not tensors" if data.input_shape is None else f"of shape {data.input_shape}"
        raise InputError(
            f"this model takes images of shape (channels, height, width); the inputs are {found}"
        )
    channels, height, width = data.input_shape
    return channels, height, width


def output_shape(data: DataInfo, outputs: int | None) -> tuple[int, ...]:
    """The shape of one sample's output: `outputs` numbers, or else what the task needs."""
    if outputs is not None:
        return (outputs,)
    if data.output_shape is not None:
        return data.output_shape
    if data.task == "classification":
        return (data.num_classes,)
    if data.task is None or data.target_shape is None:
        raise InputError(
            "the data has no tensor target to take the number of outputs from; set `outputs`",
            option="outputs",
        )
    return data.target_shape
