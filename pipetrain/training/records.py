"""The run's side of `stats.h5`: rows, summaries and events, stamped with its progress."""

from typing import Any

from pipetrain.api.protocols import Summary
from pipetrain.stats.record import make_rows
from pipetrain.stats.writer import Writer
from pipetrain.training.recorder import Recorder
from pipetrain.training.view import Facts


class NoWriter:
    """Stands where the writer would, in the processes that do not lead."""

    @property
    def counts(self) -> dict[str, int]:
        return {}

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    append = event = set = put_array = flush = sync = close = _ignore


class Records:
    def __init__(self, writer: Writer | NoWriter, facts: Facts) -> None:
        self.writer = writer
        self._progress, self._log = facts.progress, facts.log

    def event(self, kind: str, **detail: Any) -> None:
        self.writer.event(kind, self._progress.step, self._progress.seconds, **detail)
        self._log.note(kind, step=self._progress.step, **detail)

    def row_counts(self) -> dict[str, int]:
        """Of the tables that a resume cuts back."""
        return {table: rows for table, rows in self.writer.counts.items() if table != "system"}

    def summarise(self, recorder: Recorder) -> Summary:
        progress, split = self._progress, recorder.split
        numbers, arrays = recorder.summary()
        summary = {
            "step": progress.step,
            "epoch": progress.epoch,
            "time": progress.seconds,
            **numbers,
        }
        self.writer.append(f"summary/{split}", make_rows({k: [v] for k, v in summary.items()}))
        for name, array in arrays.items():
            self.writer.put_array(f"{split}/{name}", progress.step, array)
        self._log.note("summary", split=split, **summary)
        return summary
