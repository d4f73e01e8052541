"""MLflow's side of one run. What the server refuses is noted, and the rest still gets there."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities import Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking import MlflowClient

from pipetrain_mlflow.names import digest, key_for, path_for, value_for

SERVER_ERRORS = (MlflowException, OSError)
"""What a server that is down, or that refuses something, raises."""
RUN_ID, SENT = "pipetrain.run_id", "pipetrain.sent"

_GAP = "pipetrain.refused."
_MAX_IN_A_REQUEST = {"metrics": 990, "params": 100, "tags": 100}


def cause_of(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


class ServerRun:
    """The methods raise `SERVER_ERRORS` only if the server accepts no request at all."""

    def __init__(self, client: MlflowClient, run: Any, on_response: Callable[[], object]) -> None:
        self._client, self._on_response, tags = client, on_response, run.data.tags
        self.run_id: str = run.info.run_id
        self.sent: dict[str, Any] = json.loads(tags.get(SENT, "{}"))
        """The last step sent of each series, and under "loss" the loss of the last batch."""
        self.gaps: dict[str, int] = dict(
            json.loads(value) for key, value in tags.items() if key.startswith(_GAP)
        )
        """The first step at which the server refused a metric."""
        self.refused: dict[str, str] = {}
        """The cause for each thing that has been left out, such as "the tag team"."""
        self._own_tag = RunTag(RUN_ID, tags[RUN_ID])
        self._listed: dict[str, dict[str, int | None]] = {}

    def log_metrics(self, metrics: Sequence[Any], sent: dict[str, Any]) -> None:
        """`sent` includes these metrics, and shares their request so that none is sent twice."""
        progress = [RunTag(SENT, json.dumps(sent))]
        offered = [metric for metric in metrics if not self._has_refused(metric.key)]
        self._note_gaps(metrics)
        if len(offered) > _MAX_IN_A_REQUEST["metrics"] or self._request(
            partial(self._client.log_batch, self.run_id, offered, tags=progress)
        ):
            self._log("metrics", offered)
            self._note_gaps(offered)
            self._client.log_batch(self.run_id, tags=progress)
        self.sent = sent

    def fill_gap(self, key: str, metrics: Sequence[Any]) -> None:
        most = _MAX_IN_A_REQUEST["metrics"]
        for start in range(0, len(metrics), most):
            self._log("metrics", metrics[start : start + most])
            if self._has_refused(key):
                return
        if not self._request(partial(self._client.delete_tag, self.run_id, _GAP + digest(key))):
            del self.gaps[key]

    def log_params(self, params: Mapping[str, str]) -> None:
        self._log(
            "params", [Param(key_for(key), value_for(value)) for key, value in params.items()]
        )

    def set_tags(self, tags: Mapping[str, str]) -> None:
        self._log("tags", [RunTag(key_for(key), value_for(value)) for key, value in tags.items()])

    def set_status(self, status: str) -> None:
        update = self._client.update_run if status == "RUNNING" else self._client.set_terminated
        self.attempt("the status", partial(update, self.run_id, status))

    def log_file(self, file: Path, name: str) -> None:
        self.attempt(f"the file {name}", partial(self._upload, file, path_for(name)))

    def attempt(self, what: str, send: Callable[[], object]) -> None:
        """Sends with one retry, since a proxy may refuse any single request. Notes a refusal."""
        if self._request(send) and (cause := self._request(send)):
            self.refused[what] = cause

    def _request(self, send: Callable[[], object]) -> str | None:
        """Sends one request, and gives the cause if the server refuses it."""
        cause = None
        try:
            send()
        except SERVER_ERRORS as error:
            cause = cause_of(error) or type(error).__name__
            # A status code does not tell a refusal from a server that is down, but this does.
            self._client.log_batch(self.run_id, tags=[self._own_tag])
        self._on_response()
        return cause

    def _log(self, kind: str, entries: Any) -> None:
        """One bad entry spoils a request, so a refused request is halved to find the entry."""
        keys = list(dict.fromkeys(entry.key for entry in entries))
        send = partial(self._client.log_batch, self.run_id, **{kind: entries})
        if len(keys) == 1:
            self.attempt(f"the {kind.removesuffix('s')} {keys[0]}", send)
        elif keys and (len(entries) > _MAX_IN_A_REQUEST[kind] or self._request(send)):
            first = set(keys[: len(keys) // 2])
            self._log(kind, [entry for entry in entries if entry.key in first])
            self._log(kind, [entry for entry in entries if entry.key not in first])

    def _has_refused(self, key: str) -> bool:
        return f"the metric {key}" in self.refused

    def _note_gaps(self, metrics: Sequence[Any]) -> None:
        for metric in metrics:
            if self._has_refused(metric.key) and metric.key not in self.gaps:
                gap = RunTag(_GAP + digest(metric.key), json.dumps([metric.key, metric.step]))
                self._client.log_batch(self.run_id, tags=[gap])
                self.gaps[metric.key] = metric.step

    def _upload(self, file: Path, path: str) -> None:
        folder, _, name = path.rpartition("/")
        # A file that is named by its step never changes, but last.pt does, at the same size.
        if re.search(r"\d{8}", file.name) and self._sizes(folder).get(path) == file.stat().st_size:
            return
        if name == file.name:
            self._client.log_artifact(self.run_id, str(file), folder or None)
            return
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copyfile(file, Path(scratch, name))
            self._client.log_artifact(self.run_id, str(copy), folder or None)

    def _sizes(self, folder: str) -> dict[str, int | None]:
        if folder not in self._listed:
            self._listed[folder] = {}
            with suppress(*SERVER_ERRORS):  # The files are then sent again.
                artifacts = self._client.list_artifacts(self.run_id, folder or None)
                self._listed[folder] = {artifact.path: artifact.file_size for artifact in artifacts}
        return self._listed[folder]
