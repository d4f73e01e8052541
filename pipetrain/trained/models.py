"""A run's models as a checkpoint holds them, rebuilt without the training data."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import tomli
from torch import nn

from pipetrain.api.data import DataInfo, Preprocess
from pipetrain.api.errors import InputError, choices, suggest
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.pipeline.plan import SECTIONS
from pipetrain.pipeline.tree import LIVE
from pipetrain.stats.reader import read_record
from pipetrain.training import randomness
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.launch import Location, Overrides, existing_run, stored_plan
from pipetrain.training.log import Log
from pipetrain.training.resuming import checkpoints, state

PREPROCESS_KEY = "data:preprocess"


def load_model(
    folder: Location,
    *,
    checkpoint: str | Path = "last",
    model: str | None = None,
    overrides: Overrides | None = None,
) -> nn.Module:
    """A run's trained model, on the CPU and in evaluation mode. It takes preprocessed input.

    `checkpoint` is "last", "best", or a checkpoint's name or path. `model` picks one of several.
    """
    with randomness.fenced():
        return Trained.open(folder, checkpoint, overrides).module(model).cpu()


@dataclass(frozen=True)
class Trained:
    run: Assembly
    path: Path
    saved: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def open(
        cls, location: Location, checkpoint: str | Path, overrides: Overrides | None
    ) -> "Trained":
        folder = existing_run(location)
        path = checkpoints.find(folder, checkpoint)
        attributes = read_record(folder).attributes
        plan = stored_plan(folder, overrides, _stand_ins(attributes["pipeline"]))
        # The device that trained it need not be here; --set run.device still chooses one.
        device = plan.run.device if _sets_device(overrides or ()) else "auto"
        models = {
            name: replace(each, factory=_copying(each.factory)) if each.key in plan.live else each
            for name, each in plan.sections["models"].items()
        }
        quiet: dict[str, Any] = {"models": models, "reporters": {}, "savers": {}}
        plan = replace(
            plan,
            run=replace(plan.run, device=device, compile=False),
            sections={**plan.sections, **quiet},
        )
        run = Assembly(plan, folder, Log())
        return cls(run, path, checkpoints.read(path), attributes)

    def load_models(self) -> None:
        if self.run.facts.data is None:
            self.run.facts.data = DataInfo(**self.saved["data"], preprocess=self._preprocess())
        self.run.build_models()
        state.load_weights(self.run, state.evaluation_weights(self.saved), str(self.path))

    def module(self, name: str | None) -> nn.Module:
        """The model of that name, or else all that the default step chains."""
        self.load_models()
        models, step = self.run.facts.models, self.run.plan.step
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

    def restore(self, key: str, component: Any) -> None:
        if key in self.saved["components"]:
            component.load_state_dict(
                state.decode(self.saved["components"][key], self.run.facts.device)
            )

    def _preprocess(self) -> Preprocess | None:
        # Named by the record and not by the checkpoint, which must never choose what code runs.
        named = self.attributes.get("preprocess")
        if not named:
            return None
        module, _, name = named.partition(":")
        try:
            preprocess: Preprocess | None = getattr(
                sys.modules.get(module) or import_module(module), name
            )()
        except (ImportError, AttributeError, TypeError):
            # It is a function, or needs arguments, so only the data factory can make it.
            self.run.build_data()
            preprocess = self.run.view.data.preprocess
        self.restore(PREPROCESS_KEY, preprocess)
        return preprocess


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
