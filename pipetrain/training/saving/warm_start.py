"""`run.weights`: a new run that starts from another's weights, and from what they mean."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.data import PreprocessMethods
from pipetrain.api.errors import InputError, choices
from pipetrain.api.members import members_of
from pipetrain.api.reading import Rule
from pipetrain.build.weights import evaluation_weights, load_weights
from pipetrain.checkpoints import files as checkpoints
from pipetrain.checkpoints.best import open_checkpoint
from pipetrain.checkpoints.encoding import PREPROCESS_KEY, decode
from pipetrain.data.splits.history import History, history_of
from pipetrain.data.splits.inherited import InheritedData, class_form_of, classes_and_task
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.preprocessors import stable_name
from pipetrain.records.record import Record
from pipetrain.training.saving.resizing import SizeChange, resize_weights
from pipetrain.training.state import RunState


@dataclass(frozen=True)
class Parent:
    """The checkpoint that `run.weights` names."""

    path: Path
    saved: Mapping[str, Any]
    history: History
    classes: list[str]
    task: str | None

    @classmethod
    def open(cls, plan: Plan) -> "Parent | None":
        source = plan.run.weights
        if source is None:
            return None
        try:
            if not source.exists():
                raise InputError(f"{source} does not exist")
            if source.is_dir():
                which = None if Rule.BEST_WEIGHTS.applies() else "last"
                path, saved = open_checkpoint(source, which)
            else:
                path, saved = source, checkpoints.read(source)
            if not any(name in saved["models"] for name in plan.sections["models"]):
                known = choices(saved["models"])
                raise InputError(f"no model here has the name of one in {path}; {known}")
        except InputError as error:
            raise InputError(f"{plan.locate('run.weights')}: {error}") from None
        return cls(path, saved, history_of(path, saved), *classes_and_task(plan, saved))

    @property
    def schema(self) -> bytes:
        """What the weights' inputs and outputs stand for. The run stores it for its resumes."""
        schema = {
            "classes": self.classes,
            "task": self.task,
            "preprocess": self.history.attributes.get("preprocess"),
            "state": self.saved.get("components", {}).get(PREPROCESS_KEY),
        }
        torch.save(schema, file := io.BytesIO())
        return file.getvalue()

    def load_into(self, state: RunState) -> list[str]:
        """Loads these weights into the models. Returns messages on those that did not fit."""
        weights = evaluation_weights(state.parts, self.saved, str(self.path))
        size_change, lines = SizeChange.between(self.saved.get("data", {}), state.view.data), []
        if Rule.WARM_START_INHERITS_DATA.applies():
            for name in weights:
                weights[name], changes = resize_weights(
                    state.models[name], weights[name], size_change
                )
                lines += [f"In {name}, {line}" for line in changes]
        load_weights(state.parts, weights, str(self.path), resizes_buffers=False)
        return [f"Starting {', '.join(weights)} from the weights in {self.path}.", *lines]


def inherited_from_parent(plan: Plan, parent: Parent | None) -> InheritedData:
    """The classes, task and preprocessing that a new run takes from its initial weights."""
    if parent is None or not Rule.WARM_START_INHERITS_DATA.applies():
        return InheritedData()
    return replace(_inherited_from(plan, parent.schema), parent=parent.history)


def inherited_on_resume(plan: Plan, folder: Path, record: Record) -> InheritedData:
    """What the run inherited at its start, so that a resume builds the same data."""
    history = History.read(folder, record.attributes)
    if "warm_start" not in record.attributes:
        return InheritedData(history=history)
    if history.stored is None or history.stored.parent is None:
        raise InputError(f"{history.why_not_stored}; a warm start cannot go on without that file")
    return replace(_inherited_from(plan, history.stored.parent), history=history)


def _inherited_from(plan: Plan, stored: bytes) -> InheritedData:
    schema = torch.load(io.BytesIO(stored), weights_only=True)
    after_fit = partial(_inherit, plan, schema)
    form = class_form_of(plan, schema.get("task"))
    return InheritedData(classes=schema["classes"], class_form=form, after_fit=after_fit)


def _inherit(plan: Plan, schema: Mapping[str, Any], preprocess: Any) -> Sequence[str]:
    methods = members_of(preprocess, PreprocessMethods)
    if schema["state"] is None or methods.fit is None:
        return ()
    state = decode(schema["state"], torch.device("cpu"))
    fresh = None if methods.state_dict is None else methods.state_dict()
    # A checkpoint that has left its folder does not name its preprocessor, so the keys must do.
    keys_fit = (
        isinstance(fresh, Mapping) and isinstance(state, Mapping) and state.keys() <= fresh.keys()
    )
    if not (keys_fit or schema["preprocess"] == stable_name(plan, type(preprocess))):
        return ["The weights had another kind of preprocessing, so this one is fitted anew."]
    if methods.inherit is not None:
        return list(methods.inherit(state) or ())
    preprocess.load_state_dict(state)
    return ["The preprocessing is that of the weights, and is not fitted anew."]
