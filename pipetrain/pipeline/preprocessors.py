"""The name under which a run stores its preprocessor's class, and the way back to the class.

The name has one of the forms of `use`: "images", "./code/parts.py:Scale" or "package:Class".
"""

import sys
from importlib import import_module

from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.plugins import plugins_of

# Runs from before the names were stable hold these paths.
_FORMER_PATHS = {
    "pipetrain.builtin.arrays.preprocess:ArrayPreprocess": "arrays",
    "pipetrain.builtin.arrays.preprocess:ArrayImagePreprocess": "array_images",
    "pipetrain.builtin.images:ImagePreprocess": "images",
    "pipetrain.builtin.core.table_rows:NumericColumns": "numeric_columns",
    "pipetrain.builtin.core.table_preprocess:TablePreprocess": "table",
}


def stable_name(plan: Plan, kind: type) -> str:
    if copy := plan.code.copy_of(kind.__module__):
        return f"./{copy}:{kind.__qualname__}"
    path = f"{kind.__module__}:{kind.__qualname__}"
    return next(
        (name for name, registered in _registered(plan).items() if registered == path), path
    )


def is_registered(plan: Plan, kind: type) -> bool:
    """A registered class's plugin promises that `load_state_dict` restores all its settings."""
    return stable_name(plan, kind) in _registered(plan)


def find_class(plan: Plan, stored: str) -> type | None:
    """None if no import reaches it, as for a class that is defined inside a function."""
    name = _FORMER_PATHS.get(stored, stored)
    source, _, attribute = _registered(plan).get(name, name).rpartition(":")
    # Local code comes from the run's own copy, since the original may have been edited.
    copy = source.removeprefix("./") if source.startswith("./") else plan.code.copy_of(source)
    try:
        if copy is not None:
            module = plan.code.load_copy(copy)
        else:
            module = sys.modules.get(source) or import_module(source)
    except (ImportError, KeyError, ValueError):
        return None
    return getattr(module, attribute, None)


def _registered(plan: Plan) -> dict[str, str]:
    return {
        name: path for plugin in plugins_of(plan) for name, path in plugin.preprocessors.items()
    }
