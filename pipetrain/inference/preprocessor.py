"""Rebuilds a run's preprocessor as it was in training, without the data wherever that is safe."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pipetrain.api.data import Preprocess
from pipetrain.api.errors import InputError
from pipetrain.data.preprocess_settings import apply_settings, has_settings
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.preprocessors import find_class, is_registered


def rebuild_preprocess(
    plan: Plan,
    attributes: Mapping[str, Any],
    restore: Callable[[Any], None],
    from_data: Callable[[], Preprocess | None],
) -> Preprocess | None:
    """`restore` loads the checkpoint's state into one, and `from_data` asks the data factory."""
    # Named by the record and not by the checkpoint, which must never choose what code runs.
    named, settings = attributes.get("preprocess"), attributes.get("preprocess_settings")
    if not named:
        return None
    kind = find_class(plan, named)
    default: Preprocess | None = None
    # A function, or a class that needs arguments, can be made only by the data factory.
    with suppress(TypeError):
        default = kind() if kind else None
    if kind is not None and default is not None:
        apply_settings(default, settings or {})
        restore(default)
        if is_registered(plan, kind):
            return default
        if settings is None:  # A run from before they were recorded.
            if not inspect.signature(kind).parameters:
                return default
        elif has_settings(default, settings):
            return default
    try:
        preprocess = from_data()
    except Exception as error:
        if default is None:
            raise
        raise InputError(
            f"{named} may have had other arguments in training than its defaults, and only the "
            f"data's factory knows them, but that fails: {error}. If the data has moved, say "
            "where with --set data.OPTION=PATH"
        ) from error
    restore(preprocess)
    return preprocess
