from collections.abc import Sequence
from typing import Any

import torch

import pipetrain
from pipetrain.toolkit import Best, atomic_write


class BestWeights(pipetrain.SaverMethods):
    """Keeps the models' weights at their best by `monitor`, in best-weights.pt."""

    def __init__(
        self, run: pipetrain.RunView, *, monitor: pipetrain.Monitor = pipetrain.Monitor("loss")
    ) -> None:
        self.run, self.best = run, Best(monitor)

    def save(
        self,
        snapshot: pipetrain.Snapshot,
        rows: pipetrain.Rows,
        summaries: Sequence[tuple[str, pipetrain.Summary]],
    ) -> None:
        if self.best.update(summaries):
            with atomic_write(self.run.folder / "best-weights.pt") as file:
                torch.save(snapshot.weights(), file)

    # Without these two, a resumed run would forget its best score.
    def state_dict(self) -> dict[str, Any]:
        return self.best.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best.load_state_dict(state)
