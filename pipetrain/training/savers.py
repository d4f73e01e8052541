"""Offers savers a snapshot. They choose when and where; what it holds is decided here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from types import MappingProxyType
from typing import Any, Literal

from torch import Tensor
from torch.nn.parameter import is_lazy

from pipetrain.api.errors import RunFailed
from pipetrain.api.protocols import Rows, Summary
from pipetrain.api.span import Span
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.records import Records
from pipetrain.training.reporters import Observer, Reporters, observing
from pipetrain.training.resuming import checkpoints, state
from pipetrain.training.resuming.starting import Start

Reason = Literal["interval", "summary", "request", "end"]


class Savers:
    def __init__(self, run: Assembly, records: Records, reporters: Reporters, start: Start) -> None:
        # The default saver comes first in a pipeline. Called last, it saves the others' new state.
        self.active = Observer.all_of(run, "savers", Span("never"))[::-1]
        self.rows_before_end = start.rows_before_end
        """Row counts before the closing rows, which a longer run would not have had."""
        self._run, self._records, self._reporters = run, records, reporters
        self._attributes = start.record.attributes
        self._points: dict[str, int] = start.record.attributes.get("resume_points", {})
        self._summaries: list[tuple[str, Summary]] = []
        self._resume_point: Path | None = None

    def queue(self, rows: Rows) -> None:
        for saver in self.active:
            saver.waiting.append(rows)

    def summary(self, split: str, summary: Summary) -> None:
        self._summaries.append((split, MappingProxyType(summary)))

    def offer(self, due: Collection[str]) -> None:
        """Call those whose interval has come round, and all of them if a pass has ended."""
        self._call(
            {
                saver: "interval" if saver.key in due else "summary"
                for saver in self.active
                if saver.key in due or self._summaries
            }
        )

    def finish(self) -> None:
        self._resume_point = None
        self._call(dict.fromkeys(self.active, "end"))
        # One that a stop left behind would be taken for the trained model.
        if self._resume_point is None and (self._run.facts.folder / checkpoints.LAST).exists():
            self.write_last()

    def insist(self, ambient: Mapping[str, Any] | None = None) -> Path:
        """Leave a resume point, even if no saver does."""
        self._resume_point = None
        self._call(dict.fromkeys(self.active, "request"), ambient)
        return self._resume_point or self.write_last(ambient)

    def write_last(self, ambient: Mapping[str, Any] | None = None) -> Path:
        path = self._run.facts.folder / checkpoints.LAST
        if self._run.facts.world.leads:
            self.write(path, "request", ambient or state.ambient(self._run), resume_point=True)
        return path

    def _call(
        self, reasons: Mapping[Observer, Reason], ambient: Mapping[str, Any] | None = None
    ) -> None:
        summaries, self._summaries = self._summaries, []
        for saver, reason in reasons.items():
            snapshot = _Snapshot(reason, self, self._run, ambient or state.ambient(self._run))
            with observing(self._run):
                getattr(saver.component, "save", saver.component)(snapshot, saver.take(), summaries)

    def write(
        self, path: Path, reason: Reason, ambient: Mapping[str, Any], resume_point: bool
    ) -> None:
        run, writer, started = self._run, self._records.writer, perf_counter()
        folder = run.facts.folder
        _refuse_non_finite(run)
        # A resume goes back to this point, so nothing up to it may still be on its way.
        self._reporters.deliver()
        path = folder / path
        name = (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
        if resume_point:
            self._points = {
                each: at for each, at in self._points.items() if (folder / each).exists()
            }
            self._points[name] = run.facts.progress.step
            writer.set(resume_points=self._points)
        writer.sync()
        extras = {
            "rows": self._records.row_counts(),
            "rows_before_end": self.rows_before_end,
            "pipeline": self._attributes["pipeline"],
            "run_id": self._attributes["run_id"],
        }
        checkpoints.write(path, state.capture(run, ambient) | extras)
        if resume_point:
            self._resume_point = path
        self._records.event(
            "checkpoint", path=name, reason=reason, seconds=perf_counter() - started
        )


@dataclass(frozen=True)
class _Snapshot:
    reason: Reason
    _savers: Savers
    _run: Assembly
    _ambient: Mapping[str, Any]

    def write(self, path: Path, *, resume_point: bool = True) -> None:
        self._savers.write(path, self.reason, self._ambient, resume_point)

    def weights(self) -> Mapping[str, Mapping[str, Tensor]]:
        _refuse_non_finite(self._run)
        trained = {name: model.state_dict() for name, model in self._run.facts.models.items()}
        return {**trained, **self._run.schedules.evaluation_weights()}


def _refuse_non_finite(run: Assembly) -> None:
    """The step that ruins the weights may itself have had a finite loss."""
    for model_name, model in run.facts.models.items():
        # A buffer may be a mask of -inf.
        broken = [
            n for n, p in model.named_parameters() if not is_lazy(p) and not p.isfinite().all()
        ]
        broken += [n for n, b in model.named_buffers() if not is_lazy(b) and b.isnan().any()]
        if broken:
            raise RunFailed(
                f"after step {run.facts.progress.step}, {broken[0]} of models.{model_name} is not "
                "finite, so it was not saved. Earlier checkpoints are untouched; try a lower rate "
                "or run.clip_norm."
            )
