"""The reporter: which of TensorBoard's runs gets what, and when."""

import math
import shutil
import time
from collections.abc import Callable, Iterable

from tensorboard.compat.proto.summary_pb2 import Summary as Values
from torch.utils.tensorboard import SummaryWriter

import pipetrain
from pipetrain import ReporterMethods, Rows, RunView, Span, Summary
from pipetrain_tensorboard import figures
from pipetrain_tensorboard.embeddings import RecentSamples

_SPLITS = ("train", "valid", "test")
_COUNTERS = ("step", "batch", "size", "samples", "time")


class Board(ReporterMethods):
    """Writes TensorBoard runs. `batches` has a point for each step, and is purged on a resume.

    The other runs are small, and are written afresh: a purge goes by step, and so would keep the
    closing validation and test of a run that has since been made longer.
    """

    def __init__(
        self,
        run: RunView,
        every: Span,
        histograms: Span,
        images: Span,
        embeddings: int,
        graph: bool,
    ) -> None:
        self.every = every
        self._run, self._folder = run, run.folder / "tensorboard"
        self._spans = {"histograms": histograms, "images": images}
        self._passed = dict.fromkeys(self._spans, 0)
        self._recent = RecentSamples(embeddings)
        self._wants_graph = graph
        self._failed: set[str] = set()
        self._writers: dict[str, SummaryWriter] = {}

    def start(self, step: int) -> None:
        self._passed = {what: int(self._run.passed(span)) for what, span in self._spans.items()}
        for name in (*_SPLITS, "model"):
            if (self._folder / name).exists():
                shutil.rmtree(self._folder / name)
        record = pipetrain.open_run(self._run.folder)
        batches = self._folder / "batches"
        is_resumed = batches.exists()
        if is_resumed:
            time.sleep(1 - time.time() % 1)  # Event files are ordered by their second of creation.
        self._writers["batches"] = _open(str(batches), purge_step=step + 1)
        if not is_resumed:  # The reporter may have been added on this resume.
            self._add_rows(record.train.to_records(index=False))
        for split in _SPLITS:
            for summary in record.summary[split].to_dict("records"):
                self.summary(split, {str(name): value for name, value in summary.items()})
        self._try("parameter counts", figures.add_parameter_counts)
        self._flush()

    def report(self, split: str, rows: Rows) -> None:
        if split != "train":
            return
        self._add_rows(rows)
        self._try("embeddings of samples", lambda _, run: self._recent.add(run))
        for what, add in (("histograms", figures.add_histograms), ("images", figures.add_images)):
            if (passed := int(self._run.passed(self._spans[what]))) > self._passed[what]:
                self._passed[what] = passed
                self._try(what, add, "batches")
        if self._wants_graph:
            self._wants_graph = False
            self._try("graph", figures.add_graph)
        # A checkpoint may come next, and a resume counts on the rows before it being on disk.
        self._flush()

    def summary(self, split: str, summary: Summary) -> None:
        _add_scalars(self._writer(split), int(summary["step"]), summary.items())
        self._writer(split).flush()

    def end(self, status: str) -> None:
        if status != "failed":
            self._try("embedding tables", self._recent.write_tables)
            self._try("embeddings of samples", self._recent.write)
        for writer in self._writers.values():
            writer.close()

    def _add_rows(self, rows: Rows) -> None:
        names, writer = rows.dtype.names or (), self._writer("batches")
        for step, row in zip(rows["step"].tolist(), rows.tolist(), strict=True):
            _add_scalars(writer, step, zip(names, row, strict=True))

    def _try(
        self, what: str, add: Callable[[SummaryWriter, RunView], None], into: str = "model"
    ) -> None:
        """Many models cannot be traced or drawn, and that should not cost the curves."""
        if what in self._failed:
            return
        try:
            add(self._writer(into), self._run)
        except Exception as error:
            self._failed.add(what)
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            self._run.warn(f"TensorBoard gets no {what}. {cause}")

    def _writer(self, name: str) -> SummaryWriter:
        if name not in self._writers:
            self._writers[name] = _open(str(self._folder / name))
        return self._writers[name]

    def _flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()


def _open(folder: str, purge_step: int | None = None) -> SummaryWriter:
    return SummaryWriter(folder, purge_step=purge_step, max_queue=1000)


def _add_scalars(writer: SummaryWriter, step: int, values: Iterable[tuple[str, float]]) -> None:
    """One event for the whole row, which costs a fraction of one for each value."""
    event = Values()
    for name, value in values:
        # Outside the losses, NaN only means that the batch had no such value.
        if name not in _COUNTERS and (name.startswith("loss") or not math.isnan(value)):
            event.value.add(tag=name, simple_value=value)
    assert writer.file_writer is not None
    writer.file_writer.add_summary(event, step)
