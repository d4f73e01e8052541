"""Writes rows, summaries and events to the run's record, stamped with its progress."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from pipetrain.api.protocols import Summary
from pipetrain.records.cpu_contention import ContentionWatch
from pipetrain.records.record import Record, make_rows
from pipetrain.records.system import SystemSampler
from pipetrain.records.writer import Writer
from pipetrain.training.recording.recorder import Recorder
from pipetrain.training.reporting.sample_writer import SampleWriter
from pipetrain.training.state import RunState

STATS_IN_USE = (
    "stats.h5 in {folder} is open in another program, so the latest rows are only in "
    "stats.journal, where pipetrain finds them. The next `pipetrain resume` brings it up to date."
)


class NullWriter:
    """Takes the writer's place on every rank but 0, and drops what it is given."""

    counts: Mapping[str, int] = MappingProxyType({})

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    append = event = set = put_array = write_now = flush = sync = close = _ignore


class RecordWriter:
    """Adds to the record once `open` has been called, which only rank 0 does."""

    def __init__(self, state: RunState) -> None:
        self.writer: Writer | NullWriter = NullWriter()
        self.system = SystemSampler(state.device.index if state.device.type == "cuda" else None)
        self.samples: SampleWriter | None = None
        self._state, self._progress, self._log = state, state.progress, state.log
        self._contention = ContentionWatch()

    def _step(self) -> int:
        """The run's last step, also during the test, when the progress is at the best step."""
        return max(self._progress.step, self.writer.counts.get("train", 0))

    def open(self, folder: Path, record: Record) -> None:
        self.writer = Writer(folder, record)
        self.samples = SampleWriter(self._state, self.writer, record)

    def close(self, status: str) -> None:
        try:
            if self.samples is not None:
                self.samples.catch_up(may_be_slow=status in ("finished", "paused"))
        finally:
            self.writer.close(status)
        if isinstance(self.writer, Writer) and not self.writer.is_published:
            self._log.say(STATS_IN_USE.format(folder=self.writer.folder), "warning")

    def sample_system(self) -> None:
        if (samples := self.system.take(self._step(), self._progress.seconds)) is not None:
            self.writer.append("system", samples)
            if news := self._contention.update(samples, torch.get_num_threads()):
                self._log.say(news)

    def flush(self) -> None:
        self.sample_system()
        self.writer.flush()

    def event(self, kind: str, **detail: Any) -> None:
        self.writer.event(kind, self._step(), self._progress.seconds, **detail)
        self._log.note(kind, step=self._step(), **detail)

    def row_counts(self) -> dict[str, int]:
        """The lengths of the tables that a resume truncates."""
        return {table: rows for table, rows in self.writer.counts.items() if table != "system"}

    def summarise(self, recorder: Recorder, step_values: Mapping[str, Any]) -> Summary:
        progress, split = self._progress, recorder.split
        numbers, arrays = recorder.summary()
        summary = {
            "step": progress.step,
            "epoch": progress.epoch,
            "time": progress.seconds,
            **numbers,
            **{name: float(value) for name, value in step_values.items()},
        }
        self.writer.append(
            f"summary/{split}", make_rows({name: [value] for name, value in summary.items()})
        )
        if "loss" not in summary:  # Its column holds NaN, which must not be taken for a divergence.
            self.writer.set(**{f"{split}_has_no_loss": True})
        for name, array in arrays.items():
            self.writer.put_array(f"{split}/{name}", progress.step, array)
        if self.samples is not None:
            self.samples.end_of_pass(split)
        self._log.note("summary", split=split, **summary)
        return summary
