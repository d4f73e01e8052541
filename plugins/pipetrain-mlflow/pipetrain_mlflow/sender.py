"""Sends the part of a run's record that the MLflow server lacks."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock
from mlflow.entities import Metric, RunData
from mlflow.exceptions import MlflowException
from mlflow.tracking import MlflowClient

import pipetrain
from pipetrain_mlflow.names import key_for, value_for
from pipetrain_mlflow.server import RUN_ID, SENT, ServerRun
from pipetrain_mlflow.settings import Settings

_SERIES = {"batches": "train", "train": "train_epoch", "valid": "valid", "test": "test"}
_NOT_METRICS = re.compile(r"step|epoch|batch|size|samples|time|t_.*")
_STATUSES = {
    "finished": "FINISHED",
    "failed": "FAILED",
    "running": "RUNNING",
    "paused": "SCHEDULED",
}
_PARENT = "mlflow.parentRunId"
_CHANGED_PREFIX = "pipetrain.now."
_MAX_METRICS = 990
_TRIES_TO_CREATE = 4


class OutOfSync(Exception):
    """The server lacks earlier rows, or has rows that a resume has since replaced."""


def runs_in(folder: Path) -> list[Path]:
    """A sweep's runs, or else the folder itself."""
    if not (folder / "sweep.json").is_file():
        return [folder]
    return sorted(file.parent for file in folder.glob("trials/*/stats.h5"))


def create_database(uri: str) -> None:
    """MLflow makes a new SQLite file's tables with no lock, and a sweep's trials start at once."""
    if file := re.match(r"sqlite:///([^?]+)", uri):
        with FileLock(f"{file[1]}.lock"):
            MlflowClient(uri)


class Sender:
    """`on_response` is called whenever the server has answered."""

    server: ServerRun
    """Set by `catch_up`."""

    def __init__(
        self, folder: Path, settings: Settings, on_response: Callable[[], object] = bool
    ) -> None:
        self._folder, self._settings, self._on_response = folder.absolute(), settings, on_response

    def catch_up(self) -> None:
        """Finds or makes MLflow's run, and sends all that the record has and the server lacks."""
        run = pipetrain.open_run(self._folder)
        self._client = MlflowClient(self._settings.uri)
        self._started = int(datetime.fromisoformat(run.attributes["started"]).timestamp() * 1000)
        remote = self._find_or_create(run)
        self.server = server = ServerRun(self._client, remote, self._on_response)
        if run.status == "running" and remote.info.status != "RUNNING":
            server.set_status("RUNNING")
        if _PARENT not in remote.data.tags and (sweep := self._sweep()):
            server.attempt("the sweep's run", lambda: self._nest(remote.info.experiment_id, sweep))
        self._send_options(run, remote.data)
        if self._were_replaced(run.train):
            # MLflow deletes no value, so the new ones are sent again with later times.
            resumes = run.events["step"][run.events["kind"] == "resume"]
            step = int(resumes[resumes < server.sent["batches"]].tail(1).sum())
            server.sent = {series: min(server.sent.get(series, 0), step) for series in _SERIES}
            server.sent["not_before"] = int(1000 * datetime.now().timestamp())
            server.set_tags({"pipetrain.trained_again_after_step": str(step)})
        for series, rows in {"batches": run.train, **run.summary}.items():
            self._fill_gaps(series, rows, is_final=run.status != "running")
            self.send(series, rows)

    def send(self, series: str, rows: pd.DataFrame) -> None:
        """`series` is "batches", or the split whose summaries these are."""
        is_batches, last = series == "batches", self.server.sent.get(series, 0)
        if (
            is_batches
            and len(rows)
            and (rows["step"].iloc[0] > last + 1 or self._were_replaced(rows))
        ):
            raise OutOfSync
        rows = rows[rows["step"] > last]
        names = [name for name in rows if not _NOT_METRICS.fullmatch(name)]
        stride = self._settings.stride if is_batches else 1
        chunk_size = max(_MAX_METRICS // max(len(names), 1), 1) * stride
        for start in range(0, len(rows), chunk_size):
            chunk = rows.iloc[start : start + chunk_size]
            sent = self.server.sent | {series: int(chunk["step"].iloc[-1])}
            sent |= {"loss": repr(float(chunk["loss"].iloc[-1]))} if is_batches else {}
            self.server.log_metrics(self._metrics(series, chunk, names), sent)

    def finish(self, status: str) -> None:
        """Sends the files and the status."""
        patterns = list(self._settings.artifacts)
        if "weights" in patterns and (weights := pipetrain.open_run(self._folder).weights.file):
            patterns.append(weights)
        files: set[Path] = set()
        for pattern in patterns:
            try:
                named = self._folder / pattern
                files.update(named.rglob("*") if named.is_dir() else self._folder.glob(pattern))
            except (ValueError, IndexError) as error:  # As for "**.png" and ".", in some Pythons.
                self.server.refused[f"the files {pattern}"] = f"it is not a pattern: {error}"
        for file in sorted(files):
            # A link could send a file from anywhere.
            if (
                not file.name.startswith(".")
                and file.is_file()
                and file.resolve().is_relative_to(self._folder.resolve())
            ):
                self.server.log_file(file, file.relative_to(self._folder).as_posix())
        self.server.set_tags({"pipetrain.status": status})
        if status != "running":
            self.server.set_status(_STATUSES.get(status, "KILLED"))

    def describe_refused(self) -> str:
        """What the server has refused, in words."""
        if not (refused := self.server.refused):
            return ""
        (what, cause), *others = refused.items()
        return f"{what}{f' and {len(others)} more' if others else ''} ({cause})"

    def _fill_gaps(self, series: str, rows: pd.DataFrame, is_final: bool) -> None:
        last = self.server.sent.get(series, 0)
        if not is_final and not (rows["step"] >= last).any():
            return  # The record has yet to get rows that the reporter has had.
        for name in rows:
            if (key := key_for(f"{_SERIES[series]}/{name}")) in self.server.gaps:
                missing = rows[rows["step"].between(self.server.gaps[key], last)]
                self.server.fill_gap(key, self._metrics(series, missing, [name]))

    def _metrics(self, series: str, rows: pd.DataFrame, names: Sequence[Any]) -> list[Metric]:
        is_batches = series == "batches"
        chosen = rows[rows["step"] % self._settings.stride == 0] if is_batches else rows
        keys = [key_for(f"{_SERIES[series]}/{name}") for name in names]
        return [
            Metric(key, value, self._timestamp(time), step)
            for step, time, *values in chosen[["step", "time", *names]].itertuples(False, None)
            for key, value in zip(keys, values, strict=True)
            # NaN is a value that the row lacks, except for a training loss that has diverged.
            if not math.isnan(value) or key == "train/loss"
        ]

    def _timestamp(self, seconds: float) -> int:
        return max(self._started + int(1000 * seconds), int(self.server.sent.get("not_before", 0)))

    def _were_replaced(self, rows: pd.DataFrame) -> bool:
        """Whether steps that the server has were trained again after a kill, with another loss."""
        sent = self.server.sent
        if "loss" not in sent or "loss" not in rows:
            return False
        again = rows["loss"][rows["step"] == sent["batches"]]
        return len(again) > 0 and repr(float(again.iloc[0])) != sent["loss"]

    def _find_or_create(self, run: pipetrain.Run, tries: int = _TRIES_TO_CREATE) -> Any:
        """MLflow does not retry a request that creates. After looking again, that is safe."""
        name, run_id, is_up = self._settings.experiment, run.attributes["run_id"], False
        try:
            existing = self._client.get_experiment_by_name(name)
            is_up = True
            self._on_response()
            # If another run creates the experiment first, this fails and the retry finds it.
            experiment = (
                existing.experiment_id if existing else self._client.create_experiment(name)
            )
            return self._find(experiment, RUN_ID, run_id) or self._client.create_run(
                experiment, self._started, {RUN_ID: run_id}, value_for(run.name)[:250]
            )
        except MlflowException as error:
            status = error.get_http_status_code()  # type: ignore[no-untyped-call]
            if tries == 1 or not (is_up or status < 500):
                raise
        return self._find_or_create(run, tries - 1)

    def _find(self, experiment: str, tag: str, value: str) -> Any:
        matches = self._client.search_runs([experiment], f"tags.`{tag}` = '{value}'", max_results=1)
        self._on_response()
        return matches[0] if matches else None

    def _sweep(self) -> Path | None:
        trials = self._folder.parent
        is_trial = trials.name == "trials" and (trials.parent / "sweep.json").is_file()
        return trials.parent if is_trial else None

    def _nest(self, experiment: str, sweep: Path) -> None:
        key = hashlib.sha256(os.fsencode(sweep)).hexdigest()[:32]
        with FileLock(sweep / ".mlflow.lock"):  # The trials start side by side.
            parent = self._find(experiment, "pipetrain.sweep", key) or self._client.create_run(
                experiment, self._started, {"pipetrain.sweep": key}, value_for(sweep.name)[:250]
            )
        if parent.info.status == "RUNNING":
            self._client.set_terminated(parent.info.run_id)
        self._client.set_tag(self.server.run_id, _PARENT, parent.info.run_id)

    def _send_options(self, run: pipetrain.Run, remote: RunData) -> None:
        known = remote.params
        tables = {
            key: table for key, table in run.pipeline.items() if key not in ("reporters", "drop")
        }
        options = {key_for(key): value_for(value) for key, value in _flattened(tables)}
        self.server.log_params({key: value for key, value in options.items() if key not in known})
        # MLflow lets no parameter change, so what a resume has changed becomes a tag.
        tags = {
            _CHANGED_PREFIX + key: value
            for key, value in options.items()
            if known.get(key, value) != value or key_for(_CHANGED_PREFIX + key) in remote.tags
        }
        with suppress(pipetrain.InputError):  # `show` says that marks.json is damaged.
            tags |= {"pipetrain.tags": ", ".join(run.tags), "pipetrain.note": run.note}
        tags |= {"pipetrain.status": run.status, "pipetrain.folder": str(self._folder)}
        if commit := run.attributes.get("git_commit"):
            tags["mlflow.source.git.commit"] = commit
        stated = {
            key: value for key, value in self._settings.tags.items() if key not in (RUN_ID, SENT)
        }
        self.server.set_tags(tags | stated)


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        key = prefix + (f'"{name}"' if "." in name else name)  # As in TOML, or it could clash.
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{key}.")
        else:
            yield key, value if isinstance(value, str) else json.dumps(value, default=str)
