"""Sends runs to MLflow: a reporter for a run in progress, and a command for any other.

MLflow is imported only when it is needed, which keeps `pipetrain check` quick.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import pipetrain
from pipetrain import Reporter, RunView, Span
from pipetrain.toolkit import Count, NonNegative, escape_controls
from pipetrain_mlflow.settings import DEFAULT_ARTIFACTS, Settings, configure_mlflow


def tracker(
    run: RunView,
    *,
    uri: str | None = None,
    experiment: str = "pipetrain",
    tags: dict[str, str] | None = None,
    artifacts: tuple[str, ...] = DEFAULT_ARTIFACTS,
    stride: Count = 1,
    patience: NonNegative = 10.0,
    every: Span = Span("5 seconds"),
) -> Reporter:
    """Sends the options, metrics, tags and files to an MLflow server, from a thread of its own.

    Args:
        uri: The server, or a file as in "sqlite:///mlflow.db". The default is MLFLOW_TRACKING_URI.
            A password belongs in MLflow's environment variables, and is refused here.
        experiment: It is made if there is none of that name.
        tags: Further tags for the run.
        artifacts: Patterns of the run's files to send when it stops, such as "images/*" or a
            folder's name. "weights" is the checkpoint that is tested and predicted with.
        stride: Sends every nth batch. A fast loop makes more rows than a server can take.
        patience: The seconds to wait for each of the server's answers at the end.
        every: How often rows are handed to the thread.
    """
    settings = Settings(uri or "", experiment, tags or {}, artifacts, stride).checked()
    configure_mlflow(retries=2)  # Its thread goes on trying, and the run should end soon.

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
    configure_mlflow(retries=5)

    from pipetrain_mlflow.syncing import send_all

    stated = {key: value for key, value in {"uri": uri, "experiment": experiment}.items() if value}
    results = []
    for folder, run_id in send_all(folders, stated):
        results.append({"path": str(folder), "mlflow_run_id": run_id})
        if not as_json:
            typer.echo(escape_controls(f"{folder} is MLflow's run {run_id}"))
    if as_json:
        typer.echo(json.dumps(results))


@pipetrain.hookimpl
def pipetrain_reporters() -> pipetrain.Factories[Reporter]:
    return {"tracker": tracker}


@pipetrain.hookimpl
def pipetrain_commands() -> dict[str, Callable[..., Any]]:
    return {"mlflow-sync": sync}
