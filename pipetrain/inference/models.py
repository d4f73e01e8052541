"""A run's models as a checkpoint holds them, rebuilt without the training data."""

import copy
from collections.abc import Callable, Mapping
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
from pipetrain.build.weights import evaluation_weights, load_weights
from pipetrain.checkpoints.best import open_checkpoint
from pipetrain.checkpoints.encoding import PREPROCESS_KEY, decode, whole_models
from pipetrain.checkpoints.other_device import load_state
from pipetrain.data.splits.history import History, history_of
from pipetrain.data.splits.inherited import InheritedData, classes_and_task, target_form_of
from pipetrain.distributed.strategy import Strategy
from pipetrain.inference.preprocessor import rebuild_preprocess
from pipetrain.inference.target_units import in_target_units
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.pipeline.plan import SECTIONS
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
        return in_target_units(trained.module(model), trained.builder, model)


@dataclass(frozen=True)
class TrainedRun:
    """A run's pipeline and one of its checkpoints. It builds only the parts that are asked for."""

    builder: Builder
    path: Path
    saved: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def open(
        cls,
        location: Location,
        checkpoint: str | Path | None,
        overrides: Overrides | None,
        on_cpu: bool = False,
    ) -> "TrainedRun":
        """With `on_cpu`, no GPU is touched: not its memory, its generator or which is current."""
        folder = existing_run(location)
        path, saved = open_checkpoint(folder, checkpoint)
        attributes = attributes_for_weights(folder, saved)
        plan = stored_plan(folder, overrides, _stand_ins(attributes["pipeline"]))
        # The device that trained it need not be here; --set run.device still chooses one.
        device = plan.run.device if _sets_device(overrides or ()) else "auto"
        device = "cpu" if on_cpu else device
        models = {
            name: replace(each, factory=_copying(each.factory)) if each.key in plan.live else each
            for name, each in plan.sections["models"].items()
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
            own=self.history if same_splits else None,
            only_evaluates=True,
            after_fit=restore,
            classes=classes,
            target_form=target_form_of(self.builder.plan, task),
        )
        with reading_as(self.attributes):
            return build_data(self.builder, training=False, inherited=inherited)

    @cached_property
    def history(self) -> History:
        """Of the run that wrote the checkpoint, which a path may name from another's folder."""
        if self.saved.get("run_id") == self.attributes["run_id"]:
            return History.read(self.builder.folder, self.attributes)
        return history_of(self.path, self.saved)

    def module(self, name: str | None) -> nn.Module:
        """The model of that name, or else all that the default step chains."""
        builder = self.builder
        if builder.data_info is None:
            builder.data_info = DataInfo(**self.saved["data"], preprocess=self._preprocess())
        if not builder.has_task:
            with reading_as(self.attributes):
                build_task(builder, None)
        builder.task.restore(self.saved.get("task"))
        builder.build_models()
        if isinstance(factory := builder.plan.step.factory, RestoresModels):
            saved = self.saved["components"].get(builder.plan.step.key, {})
            with reading_as(self.attributes):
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
        chain = nn.Sequential()
        for each in names:
            chain.add_module(each, models[each])
        return chain.eval()

    def load_weights(self, state: RunParts) -> None:
        source = str(self.path)
        load_weights(state, evaluation_weights(state, self.saved, source), source)

    def restore(self, key: str, component: Any) -> None:
        if key in self.saved["components"]:
            device = self.builder.device
            saved = decode(self.saved["components"][key], device)
            if key == PREPROCESS_KEY:  # Before `fit` it may have no state to compare with.
                component.load_state_dict(saved)
            else:
                load_state(component, saved, device)

    def _preprocess(self) -> Preprocess | None:
        return rebuild_preprocess(
            self.builder.plan,
            self.attributes,
            restore=lambda preprocess: self.restore(PREPROCESS_KEY, preprocess),
            from_data=lambda: self.data.prepared.info.preprocess,
        )


def _sets_device(overrides: Overrides) -> bool:
    nested = isinstance(overrides, Mapping) and "device" in overrides.get("run", ())
    return nested or any(each.partition("=")[0].strip() == "run.device" for each in overrides)


def _stand_ins(pipeline: str) -> dict[str, Any]:
    """Using a model needs few of its run's live objects, so only those that are used complain."""

    def absent(key: str) -> Callable[..., NoReturn]:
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
    return {f"{key}.use": absent(key) for key in live}


def _copying(factory: Any) -> Any:
    """Loading a checkpoint must not change a model that the caller still holds."""
    return lambda: copy.deepcopy(factory())
