"""Calls the savers, which choose when and where to save, and assembles each checkpoint."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from types import MappingProxyType
from typing import Any, Literal

from torch import Tensor
from torch.nn.parameter import is_lazy

from pipetrain.api.errors import RunFailed
from pipetrain.api.members import members_of
from pipetrain.api.protocols import ReporterMethods, Rows, SaverMethods, Summary, Weights
from pipetrain.api.span import Span
from pipetrain.records import weights
from pipetrain.records.paths import BEST_CHECKPOINT, LAST_CHECKPOINT
from pipetrain.torch_utils.nested import stored_values
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.reporting.reporters import Observer, Reporters, observing
from pipetrain.training.saving import contents, live_objects
from pipetrain.training.saving.final_weights import best_weights_loaded
from pipetrain.training.saving.joint_capture import JointCapture
from pipetrain.training.saving.loss_code import loss_digests
from pipetrain.training.saving.pending import PendingCheckpoint
from pipetrain.training.saving.resume import StartingPoint
from pipetrain.training.saving.writer import CheckpointWriter
from pipetrain.training.state import RunState

Reason = Literal["interval", "summary", "request", "end"]
RngAndModes = Mapping[str, Any]


class Checkpointer:
    """Offers the savers a snapshot, and writes a checkpoint for each saver that asks.

    Only rank 0 has savers, but every rank must call the methods that save, at the same step.
    """

    def __init__(
        self, state: RunState, record: RecordWriter, reporters: Reporters, start: StartingPoint
    ) -> None:
        # The default saver comes first in a pipeline. Called last, it saves the others' new state.
        self._savers = Observer.all_of(state, "savers", SaverMethods, Span("never"))[::-1]
        self.intervals = state.strategy.from_rank0(
            {saver.key: saver.every for saver in self._savers}
        )
        self.joint_capture = JointCapture(state)
        self.rows_before_end = start.rows_before_end
        """Row counts before `Loop._finish`. Extending a finished run truncates the record here."""
        self.has_loaded_best = False
        """Whether the models hold the best weights and not the latest, so nothing may be saved."""
        self._state, self._record, self._reporters = state, record, reporters
        self._attributes = start.record.attributes
        self.writer = CheckpointWriter(state, record, self._attributes.get("resume_points", {}))
        self._summaries: list[tuple[str, Summary]] = []
        self._resume_point: Path | None = None
        self._last_path = state.folder / LAST_CHECKPOINT
        self._loss_digests = loss_digests(state) if state.strategy.is_rank0 else {}
        self._is_throwaway = start.in_scratch or state.view.is_rehearsal
        self._best: dict[str, Any] | None = self._attributes.get(weights.ATTRIBUTE)
        """The step and score of best.pt. None in a stored run from before `Rule.BEST_WEIGHTS`."""

    def queue_rows(self, rows: Rows) -> None:
        for saver in self._savers:
            saver.waiting.append(rows)

    def queue_summary(self, split: str, summary: Summary) -> None:
        """Call this before the reporters and schedules get the summary."""
        self._summaries.append((split, MappingProxyType(summary)))
        if any(map(_may_read_checkpoints, self._state.parts.components.values())):
            self.writer.wait()

    def save_at_start(self) -> None:
        """Training changes live objects in place, so their state at step 0 is saved first."""

        def save() -> None:
            if self._state.progress.step == 0 and live_objects.have_state(self._state):
                self._write_last()

        self.joint_capture.run(save)

    def save_if_due(self, due: Collection[str]) -> None:
        """Calls the savers whose interval has come round, and all of them if a pass has ended."""
        summaries = self._take_summaries()
        reasons: dict[str, Reason] = {
            key: "interval" if key in due else "summary"
            for key in self.intervals
            if key in due or summaries
        }
        if reasons:
            self.joint_capture.run(lambda: self._call_savers(reasons, summaries))

    def force_checkpoint(self, rng_and_modes: RngAndModes | None = None) -> Path:
        """Leaves a resume point, even if no saver does, and returns its path on rank 0.

        A caller that is inside `observing` passes the `rng_and_modes` from outside it.
        """
        if self.has_loaded_best:  # A resume starts the test again, from the checkpoint of the end.
            return self._resume_point or self._last_path
        summaries, self._resume_point = self._take_summaries(), None

        def save() -> None:
            self._call_savers(dict.fromkeys(self.intervals, "request"), summaries, rng_and_modes)
            self.writer.wait()
            if self._resume_point is None:
                self._write_last(rng_and_modes)

        self.joint_capture.run(save)
        return self._resume_point or self._last_path

    def save_at_end(self) -> None:
        summaries, self._resume_point = self._take_summaries(), None

        def save() -> None:
            self._call_savers(dict.fromkeys(self.intervals, "end"), summaries)
            # A last.pt from an earlier stop would be taken for the trained model, so replace it.
            if self._resume_point is None and (self._best or self._last_path.exists()):
                self._write_last()
            self.writer.wait()

        self.joint_capture.run(save)

    @contextmanager
    def final_weights(self) -> Iterator[None]:
        """Gives the models the weights to test, which they keep. Call `save_at_end` first."""
        state = self._state
        ignores_best = self._best and not weights.selects_best(state.pipeline)
        best, run_id = state.strategy.from_rank0(
            ({} if ignores_best else self._best, self._attributes["run_id"])
        )
        if self._is_throwaway:  # A replay or a dry run compares the last weights, not the best.
            best = None
        if best and best["step"] != state.progress.step:
            score = f", by {best['monitor']} {best['value']:,.6g}" if best["monitor"] else ""
            state.log.say(f"The run's weights are its best, of step {best['step']}{score}.")
            self.has_loaded_best = True
            with best_weights_loaded(state, best, run_id):
                self._save_weights(lambda: self.joint_capture.capture("models")["models"])
                yield
            return
        self._save_weights(self.evaluation_weights)
        yield
        if best is not None:
            for name, averaged in state.schedules.evaluation_weights().items():
                state.models[name].load_state_dict(averaged)
            state.strategy.sync_modules()  # Each rank has averaged its own BatchNorm statistics.

    def _take_summaries(self) -> list[tuple[str, Summary]]:
        summaries, self._summaries = self._summaries, []
        return summaries

    def _save_weights(self, capture: Callable[[], Weights]) -> None:
        def save() -> None:
            for saver in self._savers:
                if save_weights := saver.methods.save_weights:
                    with self._state.in_stage("save"), observing(self._state):
                        save_weights(capture())

        self.joint_capture.run(save)

    # The rest runs on rank 0 alone, inside `JointCapture.run`.

    def _call_savers(
        self,
        reasons: Mapping[str, Reason],
        summaries: Sequence[tuple[str, Summary]],
        rng_and_modes: RngAndModes | None = None,
    ) -> None:
        for saver in self._savers:
            if (reason := reasons.get(saver.key)) is None:
                continue
            methods = saver.methods
            if not methods.writes_in_background:  # The saver may read the other savers' files.
                self.writer.wait()
            # A run that stops or ends would wait for the write at once, so a copy would be wasted.
            in_background = bool(methods.writes_in_background) and reason in ("interval", "summary")
            before_saver = rng_and_modes or contents.rng_and_modes(self._state)
            snapshot = _Snapshot(reason, self, before_saver, in_background, saver.key)
            with self._state.in_stage("save"), observing(self._state):
                (methods.save or saver.component)(snapshot, saver.take_rows(), summaries)
        if reasons:
            self.writer.rename_staged()

    def _write_last(self, rng_and_modes: RngAndModes | None = None) -> None:
        with self._state.in_stage("save"):
            rng_and_modes = rng_and_modes or contents.rng_and_modes(self._state)
            _Snapshot("request", self, rng_and_modes).write(self._last_path)

    def write(
        self,
        snapshot: "_Snapshot",
        paths: Sequence[Path],
        resume_point: Path | None,
        then: Callable[[], object] | None,
        score: tuple[str, float] | None,
    ) -> None:
        self.writer.wait()
        state, progress, started = self._state, self._state.progress, perf_counter()
        names = list(dict.fromkeys(map(self._relative_name, paths)))
        resume_name = None if resume_point is None else self._relative_name(resume_point)
        if not names or resume_name not in (*names, None):
            raise ValueError("write_as needs one or more paths, and resume_point to be among them")
        # A resume goes back to this step, so the reporters must have had every row up to it.
        self._reporters.deliver()
        gathered = self.joint_capture.capture("checkpoint")
        _refuse_non_finite(state, gathered["models"])
        if self._record.samples is not None:
            self._record.samples.keep_for(names)
        saved = contents.capture(state, snapshot.rng_and_modes, gathered) | {
            "rows": self._record.row_counts(),
            "rows_before_end": self.rows_before_end,
            "pipeline": self._attributes["pipeline"],
            "run_id": self._attributes["run_id"],
            "loss_code": self._loss_digests,
        }
        if self._best is not None:
            if BEST_CHECKPOINT in names:
                monitor, value = score or (None, None)
                self._best = {"step": progress.step, "monitor": monitor, "value": value}
                self._best["saver"] = snapshot.saver_key.partition(".")[2]
            saved["best"] = self._best
        pending = PendingCheckpoint(
            progress.step, progress.seconds, snapshot.reason, names, resume_name
        )
        self.writer.write(saved, pending, then, snapshot.in_background, paused_at=started)
        if resume_name is not None:
            self._resume_point = state.folder / resume_name

    def evaluation_weights(self) -> Weights:
        gathered = self.joint_capture.capture("weights")
        _refuse_non_finite(self._state, gathered["models"])
        return gathered["models"] | gathered["evaluation_models"]

    def _relative_name(self, path: Path) -> str:
        folder = self._state.folder
        path = folder / path
        return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


@dataclass(frozen=True)
class _Snapshot:
    """Implements `pipetrain.Snapshot`, the handle through which a saver writes the run's state."""

    reason: Reason
    _checkpointer: Checkpointer
    rng_and_modes: RngAndModes
    in_background: bool = False
    saver_key: str = ""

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
        return self._checkpointer.evaluation_weights()


def _may_read_checkpoints(component: object) -> bool:
    """At a summary, a user's reporter may upload best.pt, and a schedule may load that file."""
    methods = members_of(component, ReporterMethods)  # A schedule has the same two members.
    return methods.summary is not None and methods.reads_checkpoints is not False


def _refuse_non_finite(state: RunState, gathered: Weights) -> None:
    """The step that ruins the weights may itself have had a finite loss."""
    for model_name, model in state.models.items():
        for name, local in (*model.named_parameters(), *model.named_buffers()):
            # This rank may have only a shard. A buffer need not be in the state dict at all.
            whole = gathered[model_name].get(name)
            if not is_lazy(local) and _is_non_finite(
                whole if isinstance(whole, Tensor) else local, local.requires_grad
            ):
                raise RunFailed(
                    f"after step {state.progress.step}, {name} of models.{model_name} is not "
                    "finite, so it was not saved. Earlier checkpoints are untouched; try a lower "
                    "rate or run.clip_norm."
                )


def _is_non_finite(tensor: Tensor, is_trained: bool) -> bool:
    values = stored_values(tensor)
    # A sum needs no memory, and is many times quicker. It is finite only if all its terms are.
    if values.is_floating_point() and values.element_size() > 1 and values.sum().isfinite():
        return False
    # A tensor that is not trained may be a mask of -inf.
    return not values.isfinite().all() if is_trained else bool(values.isnan().any())
