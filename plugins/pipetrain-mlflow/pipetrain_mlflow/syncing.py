"""`mlflow-sync`. A run that cannot be sent does not keep the others from the server."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pipetrain
from pipetrain import InputError, RunFailed
from pipetrain_mlflow.sender import Sender, runs_in
from pipetrain_mlflow.server import SERVER_ERRORS, cause_of
from pipetrain_mlflow.settings import Settings

# An unanswered run costs all of MLflow's retries, and a sweep may have thousands of runs.
_MAX_UNANSWERED = 2


def send_all(given: Sequence[Path], stated: Mapping[str, Any]) -> Iterator[tuple[Path, str]]:
    """Yields each fully sent run with its MLflow id. Raises at the end if any other failed."""
    if not (folders := [folder for path in given for folder in runs_in(path)]):
        raise InputError("the sweep has no runs yet")
    mistakes, failures = [], []
    unanswered: Counter[str] = Counter()
    for folder in folders:
        try:
            run = pipetrain.open_run(folder)
            settings = Settings(**_settings_in(run.pipeline) | dict(stated)).checked()
        except InputError as error:
            mistakes.append(str(error))
            continue
        if unanswered[settings.uri] >= _MAX_UNANSWERED:
            failures.append(f"{folder} was not sent, as the server does not answer")
            continue
        unanswered[settings.uri] += 1
        sender = Sender(folder, settings, partial(unanswered.pop, settings.uri, 0))
        try:
            sender.catch_up()
            sender.finish(run.status)
        except SERVER_ERRORS as error:
            failures.append(f"{folder} was not sent in full: {cause_of(error)}")
            continue
        if left_out := sender.describe_refused():
            failures.append(f"{folder} was sent, except for {left_out}")
        else:
            yield folder, sender.server.run_id
    if problems := "\n".join(dict.fromkeys([*mistakes, *failures])):
        raise RunFailed(problems) if failures else InputError(problems)


def _settings_in(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    tables = (
        table
        for table in pipeline.get("reporters", {}).values()
        if table["use"] == "mlflow.tracker"
    )
    table: Mapping[str, Any] = next(tables, {})
    return {key: table[key] for key in vars(Settings()) if key in table}
