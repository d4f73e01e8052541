"""Takes every stage through a few samples, in a temporary folder, and says which of them work."""

import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.pipeline.plan import Plan
from pipetrain.stats.reader import read_record
from pipetrain.training import nested
from pipetrain.training.attempt import Attempt
from pipetrain.training.building import provenance
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.building.blame import class_mismatch, shapes
from pipetrain.training.log import Log
from pipetrain.trials.brief import briefly

_STEPS, _EPOCH_BATCHES = 3, 2
_STAGES = ("build", "train", "validate", "schedule", "report", "save", "reload", "test")
_STAGE_OF_CLASS = {"Schedules": "schedule", "Savers": "save"}


@dataclass
class Rehearsal:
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


def rehearse(plan: Plan) -> Rehearsal:
    plan, result = briefly(plan, _STEPS, _EPOCH_BATCHES), Rehearsal()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "dry-run")
        folder.mkdir()
        try:
            attempt = Attempt(plan, folder, Log())
            result.batch = _describe_batch(attempt.run)
        except Exception as error:
            result.fail("build", error)
            return result
        result.stages["build"] = "pass"
        _train(attempt, result)
        if result.stages["save"] == "pass":
            _reload(attempt, result)
    return result


def _describe_batch(run: Assembly) -> dict[str, str]:
    batch = run.feeds["train"].first_batch()
    described = {}
    for side in ("input", "target"):
        tensors = nested.tensors_in(getattr(batch, side))
        ranges = [f"{shapes(each)}, from {each.min():.4g} to {each.max():.4g}" for each in tensors]
        described[side] = "; ".join(ranges) or "none"
    return described


def _train(attempt: Attempt, result: Rehearsal) -> None:
    run, failure = attempt.run, None
    try:
        attempt.train()
    except Exception as error:
        failure = error
    record = read_record(run.facts.folder)
    sections = run.plan.sections
    saved = any(event["kind"] == "checkpoint" for event in record.events)
    evidence = {
        "train": (True, run.view.step > 0),
        "validate": ("valid" in run.feeds, len(record.tables["summary/valid"])),
        "schedule": (sections["schedules"], run.view.step > 0),
        "report": (sections["reporters"], run.view.step > 0),
        "save": (sections["savers"], saved or failure is None),
        "reload": (sections["savers"] and (saved or failure), False),
        "test": ("test" in run.feeds, len(record.tables["summary/test"])),
    }
    for stage, (used, worked) in evidence.items():
        result.stages[stage] = "unused" if not used else "pass" if worked else "not reached"
    if failure is not None:
        result.fail(_stage_of(failure), failure)
    for key, raised in attempt.loop.reporters.failures.items():
        raised.add_note(f"Raised in {key}")
        result.fail("report", raised)
    if run.view.output is not None:
        result.batch["output"] = shapes(run.view.output)
    if mismatch := class_mismatch(run, run.view.output):
        result.fail("train", InputError(mismatch))
    result.parameters = {
        name: {
            "total": provenance.count_parameters(model),
            "trainable": provenance.count_parameters(model, trainable=True),
        }
        for name, model in run.facts.models.items()
    }


def _stage_of(error: Exception) -> str:
    stage = "train"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_qualname == "Loop.evaluate":
            stage = {"valid": "validate", "test": "test"}[frame.f_locals["split"]]
        stage = _STAGE_OF_CLASS.get(frame.f_code.co_qualname.partition(".")[0], stage)
    return stage


def _reload(attempt: Attempt, result: Rehearsal) -> None:
    run = attempt.run
    record = read_record(run.facts.folder)
    if not record.attributes.get("resume_points"):
        result.stages["reload"] = "unused"
        return
    try:
        again = Attempt(run.plan, run.facts.folder, Log(quiet=True), record).run
        for name, model in run.facts.models.items() if again.view.step == run.view.step else ():
            pairs = zip(model.parameters(), again.facts.models[name].parameters(), strict=True)
            if not all(torch.equal(*pair) for pair in pairs):
                raise RunFailed(f"models.{name} came back from its checkpoint with other weights")
    except Exception as error:
        result.fail("reload", error)
    else:
        result.stages["reload"] = "pass"
