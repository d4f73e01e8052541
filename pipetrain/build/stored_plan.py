"""Loads the plan of a run from the run's folder."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.host import version_differences
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.merge import plural_key
from pipetrain.pipeline.mistakes import PipelineError
from pipetrain.pipeline.overrides import dropped_by
from pipetrain.pipeline.plan import Plan
from pipetrain.records.origin import read_attributes
from pipetrain.records.paths import CHECKPOINTS_FOLDER, PIPELINE_FILE, STATS_FILE
from pipetrain.records.reader import has_record

Location = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]

latest_live_objects: dict[Path, Mapping[str, Any]] = {}
"""The latest run's live objects, by its folder, so a notebook need not pass them to `resume`."""


def existing_run(location: Location) -> Path:
    folder = Path(location).expanduser().absolute()
    has_weights = (folder / PIPELINE_FILE).is_file() and (folder / CHECKPOINTS_FOLDER).is_dir()
    if not has_record(folder) and not has_weights:
        raise InputError(f"{location} is not a run's folder: it has no {STATS_FILE}")
    return folder


def stored_plan(
    folder: Path, overrides: Overrides | None, placeholders: Mapping[str, Any] | None = None
) -> Plan:
    """`placeholders` replace the live objects (passed from Python) that this process lacks."""
    overrides = overrides or {}
    dropped = tuple(f"{'.'.join(plural_key(key))}." for key in dropped_by(overrides))
    objects = latest_live_objects.get(folder, placeholders or {})
    kept = {key: live for key, live in objects.items() if not f"{key}.".startswith(dropped)}
    settings = [overrides] if isinstance(overrides, str) else overrides
    try:
        return load_plan(
            folder / PIPELINE_FILE,
            {**kept, **settings} if isinstance(settings, Mapping) else [kept, *settings],
        )
    except PipelineError as error:
        plugins = {}
        with suppress(InputError):
            plugins = read_attributes(folder).get("plugins", {})
        raise PipelineError(*error.mistakes, *version_differences(plugins.values())) from None
