"""`init --set`: the options of the data, for when there is no file to put them in yet."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.host import Factory
from pipetrain.pipeline.load import load_plan

# The least that makes [data] a whole pipeline, which can be checked.
_AROUND = {"model": {"use": "mlp"}, "loss": {"use": "mse"}, "optimizer": {"use": "adam"}}


def call_starter(
    starter: Factory, path: Path | None, target: str | None, settings: Sequence[str]
) -> Any:
    """The starter's pipeline with these `--set`s in it, or None if it does not know the data."""
    takes_options = "options" in inspect.signature(starter).parameters

    def call(path: Path | None, options: Mapping[str, Any]) -> Any:
        return starter(path, target, options=options) if takes_options else starter(path, target)

    try:
        options = _options(call(None, {}), settings) if settings else {}
    except InputError:
        # The options are at fault only if the data is of this starter's kind.
        with suppress(InputError):
            if call(path, {}) is None:
                return None
        raise
    try:
        tables = call(path, options)
    except InputError as error:
        names_key = error.option not in (None, "target") or " = " in str(error)
        if not (takes_options and names_key):
            raise
        raise InputError(f"{error}\n{_advice(error.option)}", option=error.option) from None
    if tables is None or takes_options or not options:
        return tables
    return {**tables, "data": {**tables["data"], **options}}


def _options(blank: Mapping[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    """Checked and typed as a run would have them. `blank` is the starter's pipeline for no data."""
    names = []
    for setting in settings:
        table, _, key = setting.partition("=")[0].strip().partition(".")
        if table != "data" or key in ("", "use", "path", "target"):
            raise InputError(
                f"--set {setting}: init takes only the options of the data, as in "
                "data.encoding=cp1252; change the rest in the file that it writes"
            )
        names.append(key.partition(".")[0])
    data = {key: value for key, value in blank["data"].items() if key != "#"}
    plan = load_plan(_AROUND | {"data": data}, settings)
    return {name: _from_here(plan.data.options[name]) for name in names}


def _from_here(value: Any) -> Any:
    """A path below the working directory is written relative to the pipeline, as --data is."""
    is_near = isinstance(value, Path) and value.is_relative_to(Path.cwd())
    return value.relative_to(Path.cwd()) if is_near else value


def _advice(option: str | None) -> str:
    key = "KEY" if option in (None, "target") else option
    return f"init takes a key of [data] as --set data.{key}=VALUE"
