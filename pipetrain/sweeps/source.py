"""A sweep's pipeline in a form that any process can load, and checks that it has not changed."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipetrain.analysis.run.options import flatten, option_text
from pipetrain.api.errors import InputError
from pipetrain.pipeline.factories import FactoryFinder
from pipetrain.pipeline.load import Draft
from pipetrain.pipeline.merge import Layers, default_tree, merged_tree, read_layers
from pipetrain.pipeline.mistakes import Mistakes
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.sweep.settings import Range, Sweep
from pipetrain.pipeline.tree import plain
from pipetrain.records.run_folder import code_digest

_MAY_INCREASE = ("sweep.trials", "sweep.seeds")


class PlanLoader:
    """Makes trials' plans. Local code is imported once, so all its plans share their modules."""

    def __init__(self, pipeline: Path, overrides: Sequence[str]) -> None:
        self._pipeline, self._overrides = pipeline, overrides
        self._factories: FactoryFinder | None = None

    @cached_property
    def _layers(self) -> Layers:
        layers = read_layers(self._pipeline, self._overrides, mistakes := Mistakes())
        mistakes.raise_any()
        return layers

    def plan(self, options: Mapping[str, Any]) -> Plan:
        mistakes = Mistakes()
        draft = Draft(self._layers.with_overrides(options, mistakes), mistakes, self._factories)
        mistakes.raise_any()
        self._factories = draft.factories
        return draft.plan()

    def written(self) -> dict[str, Any]:
        """Each value outside [sweep] as it is written now. This imports none of the code."""
        defaults, mistakes = default_tree(self._layers.origin), Mistakes()
        tables = plain(merged_tree(self._layers, defaults, mistakes))
        mistakes.raise_any()
        tables.pop("sweep", None)
        return flatten(as_stored(tables))


@dataclass(frozen=True)
class Source:
    """The pipeline as it was when this command began."""

    pipeline: Path
    overrides: Sequence[str]
    working_folder: Path
    """The pipeline's path, and those in the overrides, may be relative to it."""
    written: Mapping[str, Any]
    code: Mapping[str, str]
    """A digest of each local file that any trial uses, by its path from the pipeline's folder."""

    @classmethod
    def of(cls, pipeline: Path, overrides: Sequence[str], sweep: Sweep) -> "Source":
        loader, home = PlanLoader(pipeline, overrides), sweep.plan.folder.resolve()
        files = {*sweep.plan.code.files.values()}
        for options in _with_each_local_choice(sweep):
            files.update(loader.plan(options).code.files.values())
        code = {_relative(file, home): code_digest(file) for file in sorted(files)}
        return cls(pipeline.expanduser(), overrides, Path.cwd(), loader.written(), code)

    def loader(self) -> PlanLoader:
        """The calling process must have `working_folder` as its working directory."""
        return PlanLoader(self.pipeline, self.overrides)

    def refuse_edits(self) -> None:
        """An edit that is meant for the next experiment must not reach half of this one."""
        home = self.pipeline.absolute().parent.resolve()
        code = {name: code_digest(home / name) for name in self.code if (home / name).is_file()}
        refuse_changes(self.written, self.loader().written(), self.code, code)


def _with_each_local_choice(sweep: Sweep) -> Iterator[dict[str, Any]]:
    """A trial's options for each choice that names a local file."""
    lists = {key: values for key, values in sweep.values.items() if isinstance(values, list)}
    first = {
        key: values.low if isinstance(values, Range) else values[0]
        for key, values in sweep.values.items()
    }
    for key, choices in lists.items():
        yield from (first | {key: choice} for choice in choices if ".py:" in str(choice))


def _relative(file: Path, home: Path) -> str:
    is_on_same_drive = file.drive == home.drive
    return Path(os.path.relpath(file, home) if is_on_same_drive else file).as_posix()


def settings_of(sweep: Sweep, monitor: str) -> dict[str, Any]:
    """[sweep] under dotted keys. The order of the values counts, as it numbers the trials."""
    settings: dict[str, Any] = {
        "monitor": monitor,
        "higher_is_better": sweep.monitor.higher_is_better,
        "trials": sweep.trials,
        "seeds": sweep.seeds,
        "sampler": sweep.sampler,
        "halving.first": sweep.halving and sweep.halving.first,
        "halving.factor": sweep.halving and sweep.halving.factor,
        "values": list(sweep.values),
    }
    for key, values in sweep.values.items():
        settings[f"values.{key}"] = asdict(values) if isinstance(values, Range) else values
    return {f"sweep.{key}": as_stored(value) for key, value in settings.items()}


def as_stored(value: Any) -> Any:
    """The value as it would be read back from sweep.json."""
    return json.loads(json.dumps(value, default=str))


def refuse_changes(
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    old_code: Mapping[str, str],
    new_code: Mapping[str, str],
) -> None:
    edited = [name for name, digest in old_code.items() if new_code.get(name) != digest]
    lines = [*_differences(old, new), *(f"{name} has been edited" for name in edited)]
    if lines:
        raise InputError(
            f"The pipeline has changed since the sweep began: {'; '.join(lines)}. Only "
            "sweep.trials and sweep.seeds may change, and only upwards. Put it back to go on, or "
            "start a new sweep in another folder."
        )


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        has_increased = key in _MAY_INCREASE and before and after and after > before
        # As text too, since NaN does not equal itself.
        if before != after and option_text(before) != option_text(after) and not has_increased:
            old_text, new_text = (
                "unset" if value is None else option_text(value) for value in (before, after)
            )
            yield f"{key} was {old_text} and is now {new_text}"
