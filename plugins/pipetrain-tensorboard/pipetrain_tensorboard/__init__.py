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

    Args:
        every: How often rows are written. Every step gets its point, whatever this is.
        histograms: How often to draw each parameter's weights and gradients.
        images: How often to draw the latest batch's inputs and outputs, where they are images.
        embeddings: How many recent training samples to project when the run ends.
        graph: Whether to write the graph of the first model that the data feeds.
    """
    # Imported here, so that checking a pipeline does not wait for torch.
    from pipetrain_tensorboard.board import Board

    return Board(run, every, histograms, images, embeddings, graph)


@pipetrain.hookimpl
def pipetrain_reporters() -> dict[str, Callable[..., Any]]:
    return {"writer": writer}
