import pipetrain


class Spread(pipetrain.ReporterMethods):
    """Says how far apart the losses of the latest training batches are."""

    def __init__(
        self, run: pipetrain.RunView, *, every: pipetrain.Span = pipetrain.Span("1 epoch")
    ) -> None:
        self.run, self.every = run, every

    def report(self, split: str, rows: pipetrain.Rows) -> None:
        if split == "train":
            first, last, losses = rows["step"][0], rows["step"][-1], rows["loss"]
            self.run.log(f"steps {first} to {last}: loss {losses.min():.3f} to {losses.max():.3f}")
