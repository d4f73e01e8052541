"""A reporter that writes a pipetrain run for TensorBoard."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

import pipetrain
from pipetrain import Reporter, RunView, Span


def writer(
    run: RunView,
    *,
    every: Span = Span("5 seconds"),
    histograms: Span = Span("1 epoch"),
    images: Span = Span("1 epoch"),
    embeddings: Annotated[int, Field(ge=0, le=10_000)] = 256,
    graph: bool = True,
) -> Reporter:
    """Writes scalars, histograms, images, embeddings and the graph under the run's tensorboard/.

    `embeddings` is how many recent samples to project at the end.
    """
    # Imported here, so that checking a pipeline does not wait for torch.
    from pipetrain_tensorboard.board import Board

    return Board(run, every, histograms, images, embeddings, graph)


@pipetrain.hookimpl
def pipetrain_reporters() -> dict[str, Callable[..., Any]]:
    return {"writer": writer}
