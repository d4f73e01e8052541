"""All saving. Savers choose when and where; what a checkpoint holds is decided here."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from types import MappingProxyType
from typing import Any, Literal, Protocol, runtime_checkable

from torch import Tensor
from torch.nn.parameter import is_lazy

from pipetrain.api.errors import RunFailed
from pipetrain.api.members import members_of
from pipetrain.api.protocols import ReporterMethods, Rows, Summary
from pipetrain.api.span import Span
from pipetrain.records import weights
from pipetrain.records.paths import BEST_CHECKPOINT, LAST_CHECKPOINT
from pipetrain.torch_utils.nested import stored_values
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.reporting.reporters import Observer, Reporters, observing
from pipetrain.training.saving import contents
from pipetrain.training.saving.final_weights import at_the_best, take_averages
from pipetrain.training.saving.loss_code import loss_digests
from pipetrain.training.saving.pending import Pending
from pipetrain.training.saving.resume import StartingPoint
from pipetrain.training.saving.writer import CheckpointWriter
from pipetrain.training.state import RunState

Reason = Literal["interval", "summary", "request", "end"]
Weights = Mapping[str, Mapping[str, Tensor]]


@runtime_checkable
class _SavesWeights(Protocol):
    def save_weights(self, weights: Weights, /) -> None: ...


class Checkpointer:
    """Offers the savers a snapshot, and writes it for those that ask."""

    def __init__(
        self, state: RunState, record: RecordWriter, reporters: Reporters, start: StartingPoint
    ) -> None:
        # The default saver comes first in a pipeline. Called last, it saves the others' new state.
        self.active = Observer.all_of(state, "savers", Span("never"))[::-1]
        self.rows_before_end = start.rows_before_end
        """Row counts before `Loop._finish` added any. A run that is made longer is cut to these."""
        self._state, self._record, self._reporters = state, record, reporters
        self._attributes = start.record.attributes
        self.writer = CheckpointWriter(state, record, self._attributes.get("resume_points", {}))
        self._summaries: list[tuple[str, Summary]] = []
        self._resume_point: Path | None = None
        self._loss_code = loss_digests(state) if state.strategy.is_rank0 else {}
        self._is_throwaway = start.in_scratch or state.view.is_rehearsal
        self._best: dict[str, Any] | None = self._attributes.get(weights.ATTRIBUTE)
        """None in a run from before version 3, which tests its last weights."""
        self.holds_best = False
        """Whether the models have left the trained weights, so that nothing may be saved."""

    def queue(self, rows: Rows) -> None:
        for saver in self.active:
            saver.waiting.append(rows)

    def summary(self, split: str, summary: Summary) -> None:
        """Call it before the reporters and schedules hear of the summary."""
        self._summaries.append((split, MappingProxyType(summary)))
        if any(map(_may_read_checkpoints, self._state.parts.components.values())):
            self.writer.finish()

    def save_if_due(self, due: Collection[str]) -> None:
        """Call the savers whose interval has come round, and all of them if a pass has ended."""
        self._call(
            {
                saver: "interval" if saver.key in due else "summary"
                for saver in self.active
                if saver.key in due or self._summaries
            }
        )

    def save_at_end(self) -> None:
        self._resume_point = None
        self._call(dict.fromkeys(self.active, "end"))
        # A last.pt from an earlier stop would be taken for the trained model, so it is replaced.
        if self._resume_point is None and (
            self._best or (self._state.folder / LAST_CHECKPOINT).exists()
        ):
            self.write_last()
        self.writer.finish()

    @contextmanager
    def final_weights(self) -> Iterator[None]:
        """After `save_at_end`, for the test. The models are left with the weights it scores."""
        state = self._state
        is_unused = self._best and not weights.uses_its_best(state.pipeline)
        own = ({} if is_unused else self._best, self._attributes["run_id"])
        best, run_id = state.strategy.all_gather(own)[0]  # Only rank 0 has savers.
        if self._is_throwaway:  # Its caller compares the trained weights.
            best = None
        if best and best["step"] != state.progress.step:
            score = f", by {best['monitor']} {best['value']:,.6g}" if best["monitor"] else ""
            state.log.say(f"The run's weights are its best, of step {best['step']}{score}.")
            self.holds_best = True
            with at_the_best(state, best, run_id):
                self._export(lambda: {name: it.state_dict() for name, it in state.models.items()})
                yield
            return
        self._export(lambda: _evaluated_weights(state))
        yield
        if best is not None:
            take_averages(state)

    def _export(self, final: Callable[[], Weights]) -> None:
        for saver in self.active:
            if isinstance(saver.component, _SavesWeights):
                with self._state.in_stage("save"), observing(self._state):
                    saver.component.save_weights(final())

    def force_checkpoint(self, before: Mapping[str, Any] | None = None) -> Path:
        """Leave a resume point, even if no saver does.

        A caller that is inside `observing` passes `before`, the `rng_and_modes` from outside it.
        """
        if self.holds_best:  # A resume starts the test again, from the checkpoint of the end.
            return self._resume_point or self._state.folder / LAST_CHECKPOINT
        self._resume_point = None
        self._call(dict.fromkeys(self.active, "request"), before)
        self.writer.finish()
        return self._resume_point or self.write_last(before)

    def write_last(self, before: Mapping[str, Any] | None = None) -> Path:
        path = self._state.folder / LAST_CHECKPOINT
        if self._state.strategy.is_rank0:
            with self._state.in_stage("save"):
                before = before or contents.rng_and_modes(self._state)
                _Snapshot("request", self, self._state, before).write(path)
        return path

    def _call(
        self, reasons: Mapping[Observer, Reason], before: Mapping[str, Any] | None = None
    ) -> None:
        summaries, self._summaries = self._summaries, []
        for saver, reason in reasons.items():
            in_background = getattr(saver.component, "writes_in_background", False)
            if not in_background:  # It may count on the files of the other savers, too.
                self.writer.finish()
            # A run that stops or ends would wait for the write at once, so a copy would be wasted.
            in_background = in_background and reason in ("interval", "summary")
            modes = before or contents.rng_and_modes(self._state)
            snapshot = _Snapshot(reason, self, self._state, modes, in_background, saver.key)
            with self._state.in_stage("save"), observing(self._state):
                getattr(saver.component, "save", saver.component)(snapshot, saver.take(), summaries)
        if reasons:
            self.writer.put_in_place()

    def write(
        self,
        snapshot: "_Snapshot",
        paths: Sequence[Path],
        resume_point: Path | None,
        then: Callable[[], object] | None,
        score: tuple[str, float] | None,
    ) -> None:
        self.writer.finish()
        state, progress, started = self._state, self._state.progress, perf_counter()
        names = list(dict.fromkeys(map(self._name, paths)))
        point = None if resume_point is None else self._name(resume_point)
        if not names or point not in (*names, None):
            raise ValueError("write_as needs one or more paths, and resume_point to be among them")
        _refuse_non_finite(state)
        # A resume goes back to this point, so nothing up to it may still be on its way.
        self._reporters.deliver()
        if self._record.samples is not None:
            self._record.samples.keep_for(names)
        saved = contents.capture(state, snapshot.before) | {
            "rows": self._record.row_counts(),
            "rows_before_end": self.rows_before_end,
            "pipeline": self._attributes["pipeline"],
            "run_id": self._attributes["run_id"],
            "loss_code": self._loss_code,
        }
        if self._best is not None:
            if BEST_CHECKPOINT in names:
                monitor, value = score or (None, None)
                self._best = {"step": progress.step, "monitor": monitor, "value": value}
                self._best["saver"] = snapshot.saver.partition(".")[2]
            saved["best"] = self._best
        pending = Pending(progress.step, progress.seconds, snapshot.reason, names, point)
        self.writer.write(saved, pending, then, snapshot.in_background, paused_at=started)
        if point is not None:
            self._resume_point = state.folder / point

    def _name(self, path: Path) -> str:
        folder = self._state.folder
        path = folder / path
        return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


@dataclass(frozen=True)
class _Snapshot:
    """The host's `pipetrain.Snapshot`."""

    reason: Reason
    _checkpointer: Checkpointer
    _state: RunState
    before: Mapping[str, Any]
    in_background: bool = False
    saver: str = ""

    def write(self, path: Path, *, resume_point: bool = True) -> None:
        self.write_as([path], resume_point=path if resume_point else None)

    def write_as(
        self,
        paths: Sequence[Path],
        *,
        resume_point: Path | None,
        then: Callable[[], object] | None = None,
        score: tuple[str, float] | None = None,
    ) -> None:
        self._checkpointer.write(self, paths, resume_point, then, score)

    def weights(self) -> Weights:
        return _evaluated_weights(self._state)


def _evaluated_weights(state: RunState) -> Weights:
    _refuse_non_finite(state)
    trained = {name: model.state_dict() for name, model in state.models.items()}
    return {**trained, **state.schedules.evaluation_weights()}


def _may_read_checkpoints(component: object) -> bool:
    """At a summary, a user's reporter may upload the best so far, and a schedule go back to it."""
    methods = members_of(component, ReporterMethods)  # A schedule has the same two members.
    return methods.summary is not None and methods.reads_checkpoints is not False


def _is_ruined(tensor: Tensor) -> bool:
    values = stored_values(tensor)
    # A sum needs no memory, and is many times quicker. It is finite only if all its terms are.
    if values.is_floating_point() and values.element_size() > 1 and values.sum().isfinite():
        return False
    # What is not trained may be a mask of -inf.
    return not values.isfinite().all() if tensor.requires_grad else bool(values.isnan().any())


def _refuse_non_finite(state: RunState) -> None:
    """The step that ruins the weights may itself have had a finite loss."""
    for model_name, model in state.models.items():
        tensors = (*model.named_parameters(), *model.named_buffers())
        broken = [name for name, each in tensors if not is_lazy(each) and _is_ruined(each)]
        if broken:
            raise RunFailed(
                f"after step {state.progress.step}, {broken[0]} of models.{model_name} is not "
                "finite, so it was not saved. Earlier checkpoints are untouched; try a lower rate "
                "or run.clip_norm."
            )
