"""Writes the per-sample tables to the record, with thumbnails of the worst samples.

The thumbnails are stored so that a run can be looked at without its data or its code.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from time import monotonic
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.domain import first_answer
from pipetrain.api.protocols import Rows
from pipetrain.data.samples import IndexedSplit, has_stateful_reader
from pipetrain.pipeline.plugins import domains_of
from pipetrain.records.record import SPLITS, Record
from pipetrain.records.samples import ATTRIBUTE, THUMBNAILS, table_key, worst_first
from pipetrain.records.writer import Writer
from pipetrain.training.recording.samples import SampleRecorder
from pipetrain.training.state import RunState

Thumbnailer = Callable[[Batch], Sequence[NDArray[np.uint8]]]

_PICTURES_A_TABLE = 16
_LEAST_SECONDS_BETWEEN, _SHARE_OF_TIME, _BYTES_A_SECOND = 10.0, 0.004, 200_000


class SampleWriter:
    """Writes an evaluation's table after each pass. Training's is large, so less often."""

    def __init__(self, state: RunState, writer: Writer, record: Record) -> None:
        self._state, self._writer = state, writer
        self._tables = {key: table for key, table in record.samples.items() if key != THUMBNAILS}
        self._description = record.attributes.get(ATTRIBUTE)
        self._pictures: dict[tuple[str, int], NDArray[np.uint8]] = {}
        self._thumbnailer = first_answer(
            domain.thumbnailer(state.view.data) for domain in domains_of(state.plan)
        )
        self._due = monotonic() + _LEAST_SECONDS_BETWEEN

    def end_of_pass(self, split: str) -> None:
        if not self._state.recorders[split].training:
            self._put_table(split)
        if (started := monotonic()) >= self._due:
            self.catch_up(may_be_slow=False)
            size = self._tables["train"][1].nbytes if "train" in self._tables else 0
            cost = (monotonic() - started) / _SHARE_OF_TIME
            self._due = monotonic() + max(_LEAST_SECONDS_BETWEEN, cost, size / _BYTES_A_SECOND)

    def keep_for(self, paths: Sequence[str]) -> None:
        """A best checkpoint keeps the table of the validation that chose it."""
        step, rows = self._tables.get("valid", (None, None))
        for name in (PurePosixPath(path).stem for path in paths):
            if name.startswith("best") and rows is not None and step == self._state.progress.step:
                self._put(table_key("valid", name), rows)

    def catch_up(self, may_be_slow: bool) -> None:
        """Reads thumbnails from a user's own dataset only if the call `may_be_slow`."""
        if self._state.recorders["train"].training:
            self._put_table("train")
        if self._thumbnailer is not None:
            with suppress(Exception):  # A sample that cannot be drawn must not stop the run.
                self._put_pictures(self._thumbnailer, may_be_slow)

    def _put_table(self, split: str) -> None:
        samples = self._state.recorders[split].samples
        if isinstance(samples, SampleRecorder) and (rows := samples.rows()) is not None:
            self._put(split, rows)
        if (description := self._describe()) != self._description:
            self._description = description
            self._writer.set(**{ATTRIBUTE: description})

    def _put(self, key: str, rows: Rows) -> None:
        self._tables[key] = self._state.progress.step, rows
        self._writer.put_samples(key, *self._tables[key])

    def _describe(self) -> Mapping[str, Any]:
        task, with_pipeline_loss, missing = self._state.task.task, [], {}
        for split, recorder in self._state.recorders.items():
            samples = recorder.samples
            if disabled_reason := samples if isinstance(samples, str) else samples.disabled_reason:
                missing[split] = disabled_reason
            elif isinstance(samples, SampleRecorder) and samples.has_pipeline_loss:
                with_pipeline_loss.append(split)
        names = list(map(str, task.class_names()))
        description: dict[str, Any] = {"classes": names, "positive": task.positive}
        if self._state.view.data.preprocess_methods.restore is not None:
            description["scaled_loss"] = True
        return description | {"own_loss": with_pipeline_loss, "missing": missing}

    def _put_pictures(self, thumbnailer: Thumbnailer, may_be_slow: bool) -> None:
        kept: dict[tuple[str, int], NDArray[np.uint8]] = {}
        for key, (_, rows) in self._tables.items():
            split = key.rpartition("/")[2]
            samples = self._state.data.splits.get(split)
            if isinstance(samples, IndexedSplit) and (may_be_slow or samples.reads_whole_batches):
                indices = rows["index"][worst_first(rows, _PICTURES_A_TABLE)].tolist()
                if new := [index for index in indices if (split, index) not in self._pictures]:
                    pairs = zip(new, _thumbnails(thumbnailer, samples, new), strict=False)
                    self._pictures |= {(split, index): picture for index, picture in pairs}
                wanted = ((split, index) for index in indices)
                kept |= {
                    sample: self._pictures[sample] for sample in wanted if sample in self._pictures
                }
        self._pictures = kept
        if kept:
            size = next(iter(kept.values())).shape
            kind = [("split", "i1"), ("index", "<i8"), ("pixels", "u1", size)]
            entries = [
                (SPLITS.index(split), index, pixels) for (split, index), pixels in kept.items()
            ]
            self._writer.put_samples(THUMBNAILS, self._state.progress.step, np.array(entries, kind))


def _thumbnails(
    thumbnailer: Thumbnailer, samples: IndexedSplit, indices: list[int]
) -> Sequence[NDArray[np.uint8]]:
    if has_stateful_reader(samples):
        return []
    with columns.collecting(None):
        return thumbnailer(samples.peek(torch.tensor(indices)))
