"""Where runs branched from their parents."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipetrain.analysis.curves import Axis
from pipetrain.records.record import Record


@dataclass(frozen=True)
class Fork:
    """`run` has the rows and state of `parent` up to `step`."""

    run: str
    parent: str
    step: int

    def sentence(self) -> str:
        return f"{self.run} branched from {self.parent} after step {self.step}."


def forks(records: Mapping[str, Record]) -> list[Fork]:
    """A parent that is among the runs goes by its label there, and any other by its folder."""
    labels = {record.attributes.get("run_id"): label for label, record in records.items()}
    return [
        Fork(label, labels.get(origin["run_id"], origin["path"]), origin["step"])
        for label, record in records.items()
        if (origin := record.attributes.get("forked_from"))
    ]


def branch_point(record: Record, axis: Axis) -> float | None:
    """The place on the axis of the last step that a fork shares with its parent."""
    if not (origin := record.attributes.get("forked_from")):
        return None
    return float(record.tables["train"][axis][origin["step"] - 1]) if origin["step"] else 0.0
