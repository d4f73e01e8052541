"""Sends runs to MLflow: a reporter for a run in progress, and a command for any other.

MLflow is imported only when it is needed, which keeps `pipetrain check` quick.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import pipetrain
from pipetrain import InputError, Reporter, RunFailed, RunView, Span
from pipetrain.toolkit import Count, NonNegative
from pipetrain_mlflow.settings import USUAL_ARTIFACTS, Settings


def tracker(
    run: RunView,
    *,
    uri: str | None = None,
    experiment: str = "pipetrain",
    tags: dict[str, str] | None = None,
    artifacts: tuple[str, ...] = USUAL_ARTIFACTS,
    stride: Count = 1,
    patience: NonNegative = 10.0,
    every: Span = Span("5 seconds"),
) -> Reporter:
    """Sends the options, metrics, tags and files to an MLflow server, from a thread of its own.

    Args:
        uri: The server. The default is MLFLOW_TRACKING_URI. A password belongs in MLflow's
            environment variables, and is refused here.
        experiment: It is made if there is none of that name.
        tags: Further tags for the run.
        artifacts: Patterns of the run's files to send when it stops, such as "images/*".
            "weights" is the checkpoint that is tested and predicted with.
        stride: Sends every nth batch. A fast loop makes more rows than a server can take.
        patience: The seconds to wait for each of the server's answers at the end.
        every: How often rows are handed to the thread.
    """
    settings = Settings(uri or "", experiment, tags or {}, artifacts, stride).checked()

    from pipetrain_mlflow.reporter import Tracker

    return Tracker(run, settings, patience, every)


def sync(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs or sweeps.")],
    uri: Annotated[str | None, typer.Option(metavar="URL", help="[default: the run's own]")] = None,
    experiment: Annotated[
        str | None, typer.Option(metavar="NAME", help="[default: the run's own]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Send to MLflow whatever it lacks of these runs."""
    from pipetrain_mlflow.sender import FAULTS, Sender, runs_in

    results = []
    for folder in (each for given in folders for each in runs_in(given)):
        run = pipetrain.open_run(folder)
        flags: dict[str, Any] = {"uri": uri, "experiment": experiment}
        stated = {key: it for key, it in flags.items() if it}
        sender = Sender(folder, Settings(**_own_settings(run.pipeline) | stated).checked())
        try:
            sender.catch_up()
            sender.finish(run.status)
        except FAULTS as error:
            raise RunFailed(f"{folder} was not sent in full: {str(error)[:300]}") from None
        results.append({"path": str(folder), "mlflow_run_id": sender.run_id})
        if not as_json:
            typer.echo(f"{folder} is MLflow's run {sender.run_id}")
    if not results:
        raise InputError("the sweep has no runs yet")
    if as_json:
        typer.echo(json.dumps(results))


def _own_settings(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    tables = (it for it in pipeline.get("reporters", {}).values() if it["use"] == "mlflow.tracker")
    table: Mapping[str, Any] = next(tables, {})
    return {key: table[key] for key in vars(Settings()) if key in table}


@pipetrain.hookimpl
def pipetrain_reporters() -> pipetrain.Factories[Reporter]:
    return {"tracker": tracker}


@pipetrain.hookimpl
def pipetrain_commands() -> dict[str, Callable[..., Any]]:
    return {"mlflow-sync": sync}
