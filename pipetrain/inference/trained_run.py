"""Rebuilds a run's preprocessor, task and models from a checkpoint, without the training data."""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tomli
from torch import nn

from pipetrain.api.data import DataInfo, Preprocess
from pipetrain.api.errors import InputError, choices, suggest
from pipetrain.api.reading import reading_as
from pipetrain.api.step_hooks import RestoresModels
from pipetrain.build.builder import Builder
from pipetrain.build.data import BuiltData, build_data
from pipetrain.build.parts import RunParts
from pipetrain.build.stored_plan import Location, Overrides, existing_run, stored_plan
from pipetrain.build.task import build_task
from pipetrain.build.units_hook import ToTargetUnits
from pipetrain.build.weights import evaluation_weights, load_weights
from pipetrain.checkpoints.best import open_checkpoint
from pipetrain.checkpoints.encoding import PREPROCESS_KEY, decode, whole_models
from pipetrain.checkpoints.other_device import load_state
from pipetrain.data.preprocess_settings import apply_settings, has_settings
from pipetrain.data.splits.history import History, history_of
from pipetrain.data.splits.inherited import InheritedData, class_form_of, classes_and_task
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.pipeline.plan import SECTIONS, Component
from pipetrain.pipeline.preprocessors import find_class, is_registered
from pipetrain.pipeline.tree import LIVE
from pipetrain.records.log import Log
from pipetrain.records.origin import attributes_for_weights
from pipetrain.torch_utils import rng


def load_model(
    folder: Location,
    *,
    checkpoint: str | Path | None = None,
    model: str | None = None,
    overrides: Overrides | None = None,
) -> nn.Module:
    """A run's trained model, on the CPU and in evaluation mode. It takes preprocessed input.

    It has the run's best weights, or its last if it has no best. `checkpoint` may instead be
    "last", or another checkpoint's name or path. `model` picks one of several.
    """
    with rng.fork_rng():
        trained = TrainedRun.open(folder, checkpoint, overrides, on_cpu=True)
        module = trained.build_model(model)
        if (hook := trained.units_hook(model)) is not None:
            module.register_forward_hook(hook)
        return module


@dataclass(frozen=True)
class TrainedRun:
    """A run's pipeline and one of its checkpoints. It builds only the parts that are asked for."""

    builder: Builder
    path: Path
    """The checkpoint's file."""
    saved: dict[str, Any]
    """The checkpoint's content."""
    attributes: dict[str, Any]
    """The attributes of the run's record, such as its pipeline and reading version."""

    @classmethod
    def open(
        cls,
        location: Location,
        checkpoint: str | Path | None,
        overrides: Overrides | None,
        on_cpu: bool = False,
    ) -> "TrainedRun":
        """With `on_cpu`, no GPU's memory or generator is touched, nor the current device."""
        folder = existing_run(location)
        path, saved = open_checkpoint(folder, checkpoint)
        attributes = attributes_for_weights(folder, saved)
        plan = stored_plan(folder, overrides, _placeholders(attributes["pipeline"]))
        # This machine may lack the run's device, so the stored `run.device` is ignored.
        device = plan.run.device if _sets_device(overrides or ()) else "auto"
        device = "cpu" if on_cpu else device
        models = {
            name: _copied(model) if model.key in plan.live else model
            for name, model in plan.sections["models"].items()
        }
        plan = replace(plan, run=replace(plan.run, device=device, compile=False))
        plan = plan.with_sections(models=models, reporters={}, savers={})
        builder = Builder(plan, folder, Log(), Strategy())
        builder.restored_models = whole_models(saved)
        return cls(builder, path, saved, attributes)

    @cached_property
    def data(self) -> BuiltData:
        """The training data, which `evaluate` needs and little else does."""

        def restore(preprocess: Preprocess | None) -> list[str]:
            self.restore(PREPROCESS_KEY, preprocess)
            return []

        same_splits = self.builder.plan.split == self.history.settings
        classes, task = classes_and_task(self.builder.plan, self.saved)
        inherited = InheritedData(
            history=self.history if same_splits else None,
            only_evaluates=True,
            after_fit=restore,
            classes=classes,
            class_form=class_form_of(self.builder.plan, task),
        )
        with reading_as(self.attributes):
            return build_data(self.builder, training=False, inherited=inherited)

    @cached_property
    def history(self) -> History:
        """The splits of the run that wrote the checkpoint, which need not be this run."""
        if self.saved.get("run_id") == self.attributes["run_id"]:
            return History.read(self.builder.folder, self.attributes)
        return history_of(self.path, self.saved)

    def build_model(self, name: str | None) -> nn.Module:
        """Builds the named model, or with None the default step's chain, and loads its weights."""
        builder = self.builder
        if builder.data_info is None:
            preprocess = self._build_preprocessor()
            builder.data_info = DataInfo(**self.saved["data"], preprocess=preprocess)
        if not builder.has_task:
            with reading_as(self.attributes):
                build_task(builder, None)
        builder.task.restore(self.saved.get("task"))
        with reading_as(self.attributes):
            builder.build_models()
            if isinstance(factory := builder.plan.step.factory, RestoresModels):
                saved = self.saved["components"].get(builder.plan.step.key, {})
                state = decode(saved, builder.device)
                factory.restore_models(builder.view, state, lambda: self.data)
        self.load_weights(builder)
        models, step = builder.models, builder.plan.step
        if name is not None and name not in models:
            raise InputError(f'the run has no model "{name}"; {suggest(name, models)}')
        names = [name] if name else step.options.get("models") or list(models)
        if len(names) == 1:
            return models[names[0]].eval()
        if step.use != DEFAULT_STEP:
            raise InputError(f"say which model to use, with --model; {choices(models)}")
        return nn.Sequential(OrderedDict((key, models[key]) for key in names)).eval()

    def units_hook(self, name: str | None) -> ToTargetUnits | None:
        """A forward hook that converts the model's output to the target's units, or None."""
        builder = self.builder
        task, step = builder.task.task, builder.plan.step
        if (convert := task.to_target_units()) is None:
            return None
        if name is None or name == [*(step.options.get("models") or builder.models)][-1]:
            return ToTargetUnits(task, convert, None)
        if step.use == DEFAULT_STEP:
            return None  # This model feeds the next one, as an encoder does.
        return ToTargetUnits(task, convert, math.prod(builder.view.data.target_shape or ()))

    def load_weights(self, parts: RunParts) -> None:
        source = str(self.path)
        load_weights(parts, evaluation_weights(parts, self.saved, source), source)

    def restore(self, key: str, component: Any) -> None:
        """Loads the checkpoint's state into a component, if it has state under `key`."""
        if key in self.saved["components"]:
            device = self.builder.device
            saved = decode(self.saved["components"][key], device)
            if key == PREPROCESS_KEY:  # Before `fit` there may be no state to compare with.
                component.load_state_dict(saved)
            else:
                load_state(component, saved, device)

    def _build_preprocessor(self) -> Preprocess | None:
        """Avoids loading the training data if the class's defaults and stored state are enough."""
        # The record names the class. A checkpoint must never choose what code runs.
        if not (class_name := self.attributes.get("preprocess")):
            return None
        preprocess_class = find_class(self.builder.plan, class_name)
        default: Preprocess | None = None
        # Only the data's factory can make a function, or a class that needs arguments.
        with suppress(TypeError):
            default = preprocess_class() if preprocess_class else None
        if default is not None and self._restores_fully(default):
            return default
        try:
            preprocess = self.data.prepared.info.preprocess
        except Exception as error:
            if default is None:
                raise
            raise InputError(
                f"{class_name} may have had other arguments in training than its defaults, and "
                f"only the data's factory knows them, but that fails: {error}. If the data has "
                "moved, say where with --set data.OPTION=PATH"
            ) from error
        self.restore(PREPROCESS_KEY, preprocess)
        return preprocess

    def _restores_fully(self, preprocess: Preprocess) -> bool:
        """Loads the stored settings and state, and returns whether nothing else is missing."""
        kind, settings = type(preprocess), self.attributes.get("preprocess_settings")
        apply_settings(preprocess, settings or {})
        self.restore(PREPROCESS_KEY, preprocess)
        if is_registered(self.builder.plan, kind):
            return True
        if settings is None:  # The run is from before settings were recorded.
            return not inspect.signature(kind).parameters
        return has_settings(preprocess, settings)


def _sets_device(overrides: Overrides) -> bool:
    keys = (override.partition("=")[0].strip() for override in overrides)
    in_table = isinstance(overrides, Mapping) and "device" in overrides.get("run", ())
    return in_table or "run.device" in keys


def _placeholders(pipeline: str) -> dict[str, Any]:
    """Overrides for the run's live objects, which raise an error only if they are built."""

    def placeholder(key: str) -> Callable[..., NoReturn]:
        def factory(*_: Any, **__: Any) -> NoReturn:
            raise InputError(f'it was a live object; from Python, pass overrides={{"{key}": ...}}')

        return factory

    tables = tomli.loads(pipeline)
    components = {"data": tables["data"], "step": tables["step"]} | {
        f"{section}.{name}": table
        for section in SECTIONS
        for name, table in tables.get(section, {}).items()
    }
    live = [key for key, table in components.items() if table["use"].startswith(LIVE)]
    return {f"{key}.use": placeholder(key) for key in live}


def _copied(model: Component) -> Component:
    """Loading a checkpoint must not change a model that the caller still holds."""
    return replace(model, factory=lambda: copy.deepcopy(model.factory()))
