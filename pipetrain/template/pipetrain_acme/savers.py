from collections.abc import Sequence
from typing import Any

import torch

import pipetrain


class BestWeights:
    """Keeps the models' weights at their best by `monitor`, in best-weights.pt."""

    def __init__(
        self, run: pipetrain.RunView, *, monitor: pipetrain.Monitor = pipetrain.Monitor("loss")
    ) -> None:
        self.run, self.monitor = run, monitor
        self.best: float | None = None

    def save(
        self,
        snapshot: pipetrain.Snapshot,
        rows: pipetrain.Rows,
        summaries: Sequence[tuple[str, pipetrain.Summary]],
    ) -> None:
        for split, summary in summaries:
            value = self.monitor.read(split, summary)
            if value is not None and self.monitor.improves(value, self.best):
                self.best = value
                # Renamed into place, so that a kill never leaves half a file.
                unfinished = self.run.folder / "best-weights.tmp"
                torch.save(snapshot.weights(), unfinished)
                unfinished.replace(unfinished.with_suffix(".pt"))

    # Without these two, a resumed run would forget its best score.
    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
