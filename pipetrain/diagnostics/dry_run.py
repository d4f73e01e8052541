"""`--dry-run`: runs every stage on a few samples, in a temporary folder, and says which work."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.diagnostics.short_plan import shortened
from pipetrain.pipeline.plan import Plan
from pipetrain.records.log import Log
from pipetrain.records.reader import has_record, read_record
from pipetrain.torch_utils import nested
from pipetrain.training.error_notes import class_mismatch, components_entered, shapes
from pipetrain.training.reporting import provenance
from pipetrain.training.session import Session
from pipetrain.training.state import RunState

_STEPS, _EPOCH_BATCHES = 3, 2
_STAGES = ("build", "train", "validate", "schedule", "report", "save", "reload", "test")


@dataclass
class DryRun:
    """What a dry run found."""

    stages: dict[str, str] = field(default_factory=lambda: dict.fromkeys(_STAGES, "not reached"))
    """Each is "pass", "fail", "not reached" or "unused"."""
    batch: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, dict[str, int]] = field(default_factory=dict)
    error: Exception | None = None

    def fail(self, stage: str, error: Exception) -> None:
        self.stages[stage] = "fail"
        self.error = self.error or error

    @property
    def _notes(self) -> list[str]:
        return getattr(self.error, "__notes__", [])

    def as_dict(self) -> dict[str, Any]:
        error = None if self.error is None else "\n".join([str(self.error), *self._notes])
        return {**vars(self), "error": error, "passed": error is None}

    def __str__(self) -> str:
        counts = {
            f"models.{name}": f"{count['total']:,} parameters, {count['trainable']:,} trainable"
            for name, count in self.parameters.items()
        }
        lines = [*self.batch.items(), *counts.items(), ("", ""), *self.stages.items()]
        width = max(len(name) for name, _ in lines)
        table = [f"{name:<{width}}  {text}".rstrip() for name, text in lines]
        return "\n".join([*table, "", *self._notes]).strip()


def try_stages(plan: Plan) -> DryRun:
    plan, result = shortened(plan, _STEPS, _EPOCH_BATCHES), DryRun()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "dry-run")
        folder.mkdir()
        try:
            session = Session.open(plan, folder, Log())
            result.batch = _describe_batch(session.state)
        except Exception as error:
            result.fail("build", error)
            return result
        result.stages["build"] = "pass"
        _train(session, result)
        if result.stages["save"] == "pass":
            _reload(session, result)
    return result


def _describe_batch(state: RunState) -> dict[str, str]:
    batch = state.loaders["train"].first_batch()
    described = {}
    for side in ("input", "target"):
        tensors = nested.tensors_in(getattr(batch, side))
        described[side] = "; ".join(shapes(part) + _range(part) for part in tensors) or "none"
    return described


def _range(tensor: torch.Tensor) -> str:
    if nested.is_sparse(tensor):
        return ", sparse"
    has_order = tensor.numel() and not tensor.is_complex()
    return f", from {tensor.min():.4g} to {tensor.max():.4g}" if has_order else ""


def _train(session: Session, result: DryRun) -> None:
    state, failure = session.state, None
    try:
        session.train()
    except Exception as error:
        failure = error
        if not has_record(state.folder):
            result.fail("train", error)
            return
    record = read_record(state.folder)
    sections = state.plan.sections
    saved = any(event["kind"] == "checkpoint" for event in record.events)
    used_and_worked = {
        "train": (True, state.view.step > 0),
        "validate": ("valid" in state.loaders, len(record.tables["summary/valid"])),
        "schedule": (sections["schedules"], state.view.step > 0),
        "report": (sections["reporters"], state.view.step > 0),
        "save": (sections["savers"], saved or failure is None),
        "reload": (sections["savers"] and (saved or failure), False),
        "test": ("test" in state.loaders, len(record.tables["summary/test"])),
    }
    for stage, (used, worked) in used_and_worked.items():
        result.stages[stage] = "unused" if not used else "pass" if worked else "not reached"
    if failure is not None:
        result.fail(_stage_of(state, failure), failure)
    for key, raised in session.reporters.failures.items():
        raised.add_note(f"Raised in {key}")
        result.fail("report", raised)
    if state.parts.output is not None:
        result.batch["output"] = shapes(state.parts.output)
    if mismatch := class_mismatch(state, state.parts.output):
        result.fail("train", InputError(mismatch))
    result.parameters = {
        name: {
            "total": provenance.count_parameters(model),
            "trainable": provenance.count_parameters(model, trainable=True),
        }
        for name, model in state.models.items()
    }


def _stage_of(state: RunState, error: Exception) -> str:
    if any(component.section == "schedules" for component, _ in components_entered(state, error)):
        return "schedule"
    return "validate" if state.stage == "valid" else state.stage


def _reload(session: Session, result: DryRun) -> None:
    state = session.state
    record = read_record(state.folder)
    if not record.attributes.get("resume_points"):
        result.stages["reload"] = "unused"
        return
    try:
        resumed = Session.open(state.plan, state.folder, Log(quiet=True), record).state
        if resumed.view.step == state.view.step:
            _require_same_weights(state, resumed)
    except Exception as error:
        result.fail("reload", error)
    else:
        result.stages["reload"] = "pass"


def _require_same_weights(trained: RunState, resumed: RunState) -> None:
    for name, model in trained.models.items():
        pairs = zip(model.parameters(), resumed.models[name].parameters(), strict=True)
        if not all(nested.equal(*pair) for pair in pairs):
            raise RunFailed(f"models.{name} came back from its checkpoint with other weights")
