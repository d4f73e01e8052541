"""Sends one run's record to MLflow, from wherever the server has got to.

How far that is stands in a tag, which is set in the same request as the metrics that it counts.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

# Before MLflow reads them. Its retries draw from Python's generator, which training may use.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

import pandas as pd
from filelock import FileLock
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking import MlflowClient

import pipetrain
from pipetrain_mlflow.settings import Settings

FAULTS = (MlflowException, OSError)
"""What a server that is down, or that refuses something, raises."""

_SERIES = {"batches": "train", "train": "train_epoch", "valid": "valid", "test": "test"}
_NOT_METRICS = re.compile(r"step|epoch|batch|size|samples|time|t_.*")
_STATUSES = {
    "finished": "FINISHED",
    "failed": "FAILED",
    "running": "RUNNING",
    "paused": "SCHEDULED",
}
_SENT = "pipetrain.sent"
# MLflow's limits for one request, and for one value.
_MOST_METRICS, _MOST_PARAMS, _LONGEST_VALUE = 990, 100, 5000


class Behind(Exception):
    """The server lacks rows from before these, or has some that a resume has since replaced."""


def runs_in(folder: Path) -> list[Path]:
    """A sweep's runs, or else the folder itself."""
    if not (folder / "sweep.json").is_file():
        return [folder]
    return sorted(file.parent for file in folder.glob("trials/*/stats.h5"))


class Sender:
    """`on_answer` is called whenever the server has taken something."""

    def __init__(
        self, folder: Path, settings: Settings, on_answer: Callable[[], object] = bool
    ) -> None:
        self._folder, self._settings, self._on_answer = folder.absolute(), settings, on_answer
        self.run_id = ""
        self._sent: dict[str, Any] = {}
        """For each of the series its last step, and under "loss" that of the last batch."""

    def catch_up(self) -> None:
        """Finds or makes MLflow's run, and sends all that the record has and the server lacks."""
        run = pipetrain.open_run(self._folder)
        self._client = MlflowClient(self._settings.uri)
        self._started = int(datetime.fromisoformat(run.attributes["started"]).timestamp() * 1000)
        experiment = self._experiment()
        theirs = self._find(
            experiment, "pipetrain.run_id", run.attributes["run_id"]
        ) or self._create(experiment, run)
        self.run_id, self._sent = theirs.info.run_id, json.loads(theirs.data.tags.get(_SENT, "{}"))
        if run.status == "running" and theirs.info.status != "RUNNING":
            self._client.update_run(self.run_id, "RUNNING")
        self._send_options(run, theirs.data.params)
        if self._were_replaced(run.train):
            # MLflow deletes no value, so the new ones are sent again with later times.
            resumes = run.events["step"][run.events["kind"] == "resume"]
            step = int(resumes[resumes < self._sent["batches"]].tail(1).sum())
            self._sent = {series: min(self._sent.get(series, 0), step) for series in _SERIES}
            self._sent["not_before"] = int(1000 * datetime.now().timestamp())
            self._client.set_tag(self.run_id, "pipetrain.trained_again_after_step", step)
        self.send("batches", run.train)
        for split, passes in run.summary.items():
            self.send(split, passes)

    def send(self, series: str, rows: pd.DataFrame) -> None:
        """`series` is "batches", or the split whose summaries these are."""
        is_batches, last = series == "batches", self._sent.get(series, 0)
        if (
            is_batches
            and len(rows)
            and (rows["step"].iloc[0] > last + 1 or self._were_replaced(rows))
        ):
            raise Behind
        rows = rows[rows["step"] > last]
        names = [name for name in rows if not _NOT_METRICS.fullmatch(name)]
        stride = self._settings.stride if is_batches else 1
        at_once = max(_MOST_METRICS // len(names), 1) * stride
        for start in range(0, len(rows), at_once):
            some = rows.iloc[start : start + at_once]
            chosen = some[some["step"] % stride == 0][["step", "time", *names]]
            metrics = [
                Metric(f"{_SERIES[series]}/{name}", value, self._timestamp(time), step)
                for step, time, *values in chosen.itertuples(index=False)
                for name, value in zip(names, values, strict=True)
                # NaN is a value that the row lacks, except for a training loss that has diverged.
                if not math.isnan(value) or (is_batches and name == "loss")
            ]
            sent = self._sent | {series: int(some["step"].iloc[-1])}
            sent |= {"loss": repr(float(some["loss"].iloc[-1]))} if is_batches else {}
            self._client.log_batch(self.run_id, metrics, tags=[RunTag(_SENT, json.dumps(sent))])
            self._sent = sent
            self._on_answer()

    def finish(self, status: str) -> None:
        """Sends the files and the status."""
        listed: dict[str, dict[str, int | None]] = {}
        patterns = list(self._settings.artifacts)
        if "weights" in patterns and (weights := pipetrain.open_run(self._folder).weights.file):
            patterns.append(weights)
        for file in sorted({it for each in patterns for it in self._folder.glob(each)}):
            # A link could send a file from anywhere.
            if (
                file.name.startswith(".")
                or not file.is_file()
                or not file.resolve().is_relative_to(self._folder.resolve())
            ):
                continue
            name = file.relative_to(self._folder).as_posix()
            place = name.rpartition("/")[0]
            if place not in listed:
                found = self._client.list_artifacts(self.run_id, place or None)
                listed[place] = {each.path: each.file_size for each in found}
            # A file that is named by its step never changes, but last.pt does, at the same size.
            if listed[place].get(name) != file.stat().st_size or not re.search(r"\d{8}", file.name):
                self._client.log_artifact(self.run_id, str(file), place or None)
                self._on_answer()
        self._client.set_tag(self.run_id, "pipetrain.status", status)
        if status != "running":
            self._client.set_terminated(self.run_id, _STATUSES.get(status, "KILLED"))

    def _timestamp(self, seconds: float) -> int:
        return max(self._started + int(1000 * seconds), int(self._sent.get("not_before", 0)))

    def _were_replaced(self, rows: pd.DataFrame) -> bool:
        """After a kill some steps are trained again, and with other options they come out anew."""
        again = rows["loss"][rows["step"] == self._sent.get("batches")]
        return (
            "loss" in self._sent
            and len(again) > 0
            and repr(float(again.iloc[0])) != self._sent["loss"]
        )

    def _experiment(self) -> str:
        name = self._settings.experiment
        if self._client.get_experiment_by_name(name) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException as error:  # Another run may have made it just now.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        found: Any = self._client.get_experiment_by_name(name)
        return str(found.experiment_id)

    def _find(self, experiment: str, tag: str, value: str) -> Any:
        found = self._client.search_runs([experiment], f"tags.`{tag}` = '{value}'", max_results=1)
        self._on_answer()
        return found[0] if found else None

    def _create(self, experiment: str, run: pipetrain.Run) -> Any:
        tags, sweep = {"pipetrain.run_id": run.attributes["run_id"]}, self._folder.parents[1]
        if self._folder.parent.name == "trials" and (sweep / "sweep.json").is_file():
            key = hashlib.sha256(os.fsencode(sweep)).hexdigest()[:32]
            with FileLock(sweep / ".mlflow.lock"):  # The trials start side by side.
                parent = self._find(experiment, "pipetrain.sweep", key)
                if parent is None:
                    parent = self._client.create_run(
                        experiment, self._started, {"pipetrain.sweep": key}, sweep.name
                    )
                    self._client.set_terminated(parent.info.run_id)
            tags["mlflow.parentRunId"] = parent.info.run_id
        return self._client.create_run(experiment, self._started, tags, run.name)

    def _send_options(self, run: pipetrain.Run, known: Mapping[str, str]) -> None:
        tables = {key: it for key, it in run.pipeline.items() if key not in ("reporters", "drop")}
        options = dict(_flattened(tables))
        new = (Param(key, value) for key, value in options.items() if key not in known)
        while some := list(islice(new, _MOST_PARAMS)):
            self._client.log_batch(self.run_id, params=some)
        # MLflow lets no parameter change, so what a resume has changed becomes a tag.
        tags = {
            f"pipetrain.now.{key}": it for key, it in options.items() if known.get(key, it) != it
        }
        tags |= {"pipetrain.tags": ", ".join(run.tags), "pipetrain.note": run.note[:_LONGEST_VALUE]}
        tags |= {"pipetrain.status": run.status, "pipetrain.folder": str(self._folder)}
        if commit := run.attributes.get("git_commit"):
            tags["mlflow.source.git.commit"] = commit
        every = (tags | dict(self._settings.tags)).items()
        self._client.log_batch(self.run_id, tags=[RunTag(key, value) for key, value in every])


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        key = prefix + re.sub(r"[^\w -]", "_", name)
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield key[:200], text[:_LONGEST_VALUE]
