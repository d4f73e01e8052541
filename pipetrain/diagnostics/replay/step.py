"""`replay`: repeats one step, checks its loss against the record, and scores its samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.api.data import Batch
from pipetrain.api.domain import first_answer
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.protocols import Rows
from pipetrain.build.stored_plan import Location, existing_run
from pipetrain.diagnostics.replay import confirm
from pipetrain.diagnostics.replay import samples as replay_samples
from pipetrain.diagnostics.replay.run_copy import Probe, RunCopy
from pipetrain.diagnostics.replay.samples import Sample, SampleScore
from pipetrain.pipeline.plugins import domains_of
from pipetrain.records.log import Log
from pipetrain.records.reader import read_record
from pipetrain.training.state import RunState

_MOST_DRAWN = 64


@dataclass(frozen=True)
class Replay:
    """What `replay` reports."""

    step: int
    epoch: int
    batch: int
    from_step: int
    checkpoint: str | None
    recorded: dict[str, float]
    replayed: dict[str, float]
    first_difference: int | None
    """The first retrained step whose losses differ from the record's."""
    reasons: list[str]
    """Why the loss is not confirmed, if it is not."""
    scored: str | None
    """Either "in_batch" or "alone"; None if the samples have no loss of their own."""
    notes: list[str]
    samples: list[Sample]

    @property
    def confirmed(self) -> bool:
        return self.first_difference is None


def replay(
    location: Location, step: int, overrides: Sequence[str] = ()
) -> tuple[Replay, bytes | None]:
    """Writes nothing in the run's folder. The bytes are a PNG of the samples, or None."""
    folder = existing_run(location)
    record = read_record(folder)
    recorded = record.tables["train"]
    if not 1 <= step <= len(recorded):
        held = f"steps 1 to {len(recorded)}" if len(recorded) else "no steps yet"
        raise InputError(f"--step {step}: {location} has {held}")
    with RunCopy.of(folder, record) as run_copy:
        state, rows = _train_up_to(run_copy, step, overrides)
        row = rows[step - 1]
        batch = state.parts.batch
        assert batch is not None
        with state.parts.switches.applied():
            scored, scores, notes = _score(state, batch, row)
        samples = replay_samples.describe(state, batch, row, scores)
    names = confirm.shared_losses(recorded, rows)
    difference = confirm.first_difference(recorded, rows)
    result = Replay(
        step=step,
        epoch=int(row["epoch"]),
        batch=int(row["batch"]),
        from_step=run_copy.start_step,
        checkpoint=run_copy.checkpoint,
        recorded={name: float(recorded[name][step - 1]) for name in names},
        replayed={name: float(row[name]) for name in names},
        first_difference=difference,
        reasons=[] if difference is None else _reasons(run_copy, state, overrides),
        scored=scored,
        notes=[*notes, *_diagnosis(state, row, samples)],
        samples=samples,
    )
    return result, _draw(state, batch, samples, scores)


def _train_up_to(run_copy: RunCopy, step: int, overrides: Sequence[str]) -> tuple[RunState, Rows]:
    """The state has the step's batch and output, and the weights from before the step."""
    run_copy.take_checkpoint(before=step)
    Log().say(
        f"Training again from step {run_copy.start_step + 1} to {step}, in a temporary folder."
    )
    probe = _WeightsBefore(step)
    plan_for = partial(run_copy.plan, overrides=overrides, probe=probe, savers=False)
    session, replayed = run_copy.train(step, plan_for, save=False)
    if len(rows := replayed.tables["train"]) < step:
        raise RunFailed(
            f"Step {step} cannot be rebuilt: the replay took another course than the record, "
            f"and ended after step {len(rows)}. `pipetrain verify` looks for the cause."
        )
    probe.restore()
    return session.state, rows


class _WeightsBefore(Probe):
    """Copies the weights before `step`."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._weights: dict[nn.Module, dict[str, Tensor]] = {}

    def before_step(self) -> None:
        if self.run.step == self._step - 1:
            parts = (*self.run.models.values(), *self.run.losses.values())
            self._weights = {part: _weights(part) for part in parts if isinstance(part, nn.Module)}

    def restore(self) -> None:
        for module, weights in self._weights.items():
            module.load_state_dict(weights, strict=False)


def _weights(module: nn.Module) -> dict[str, Tensor]:
    weights = module.state_dict(keep_vars=True)
    return {
        key: value.detach().clone()
        for key, value in weights.items()
        if isinstance(value, Tensor) and not is_lazy(value)
    }


def _score(
    state: RunState, batch: Batch, row: np.void
) -> tuple[str | None, list[SampleScore], list[str]]:
    if scores := replay_samples.score_in_batch(state, batch, row):
        return "in_batch", scores, []
    try:
        return "alone", replay_samples.score_alone(state, batch), []
    except Exception as error:
        note = f"The step cannot take one sample by itself ({type(error).__name__}: {error})."
        return None, [SampleScore(None, None)] * batch.size, [note]


def _reasons(run_copy: RunCopy, state: RunState, overrides: Sequence[str]) -> list[str]:
    reasons = confirm.known_causes(run_copy, state)
    if overrides:
        reasons.append(f"--set changed the pipeline: {', '.join(overrides)}")
    return reasons or [confirm.NOT_REPEATABLE]


def _diagnosis(state: RunState, row: np.void, samples: Sequence[Sample]) -> Iterator[str]:
    """Notes on a loss that is not finite, where no single sample is the cause."""
    if not state.recorders["train"].bad_loss:
        return
    parameters = (weight for model in state.models.values() for weight in model.parameters())
    bad_samples = sum(sample.problem is not None for sample in samples)
    if row["step"] > 1 and not all(weight.isfinite().all() for weight in parameters):
        yield (
            "The weights were not finite before this step, so its samples are not to blame. "
            f"Replay step {row['step'] - 1}, whose update spoilt them."
        )
    elif not bad_samples:
        yield "No sample is at fault by itself. Try a lower rate, or run.clip_norm."
    elif bad_samples == len(samples) > 1:
        yield (
            "Every sample fails, so look at the rate or the preprocessing, and not at a single "
            "sample."
        )


def _draw(
    state: RunState, batch: Batch, samples: Sequence[Sample], scores: Sequence[SampleScore]
) -> bytes | None:
    """`samples` are worst first, and `scores` are in the batch's order."""
    captions = {sample.position: _caption(sample) for sample in samples[:_MOST_DRAWN]}
    outputs = [score.output for score in scores]
    targets = [sample.target for sample in replay_samples.split_into_samples(state, batch)[0]]
    data, task = state.view.data, state.view.task
    return first_answer(
        domain.draw_samples(data, task, batch, captions=captions, outputs=outputs, targets=targets)
        for domain in domains_of(state.plan)
    )


def _caption(sample: Sample) -> list[str]:
    fields = {"loss": sample.loss, "is": sample.target, "got": sample.prediction}
    lines = [
        f"{label} {value:.4g}" if isinstance(value, float) else f"{label} {value}"
        for label, value in fields.items()
        if value is not None
    ]
    return [sample.name or f"#{sample.index}", *lines]
