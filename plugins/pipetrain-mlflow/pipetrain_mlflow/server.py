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

FAULTS = (MlflowException, OSError)
"""What a server that is down, or that refuses something, raises."""
RUN_ID, SENT = "pipetrain.run_id", "pipetrain.sent"

_GAP = "pipetrain.refused."
_MOST_IN_A_REQUEST = {"metrics": 990, "params": 100, "tags": 100}


def cause_of(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


class ServerRun:
    """Its methods raise one of `FAULTS` only if the server takes nothing at all."""

    def __init__(self, client: MlflowClient, found: Any, on_answer: Callable[[], object]) -> None:
        self._client, self._on_answer, tags = client, on_answer, found.data.tags
        self.run_id: str = found.info.run_id
        self.sent: dict[str, Any] = json.loads(tags.get(SENT, "{}"))
        """For each of the series its last step, and under "loss" that of the last batch."""
        self.gaps: dict[str, int] = dict(
            json.loads(value) for key, value in tags.items() if key.startswith(_GAP)
        )
        """The step from which the server lacks a metric that it has refused."""
        self.refused: dict[str, str] = {}
        """The cause for each thing that has been left out, such as "the tag team"."""
        self._own_tag = RunTag(RUN_ID, tags[RUN_ID])
        self._listed: dict[str, dict[str, int | None]] = {}

    def log_metrics(self, metrics: Sequence[Any], sent: dict[str, Any]) -> None:
        """`sent` counts these too. It goes in the same request, so that nothing is sent twice."""
        progress = [RunTag(SENT, json.dumps(sent))]
        offered = [each for each in metrics if not self._has_refused(each.key)]
        self._note_gaps(metrics)
        if len(offered) > _MOST_IN_A_REQUEST["metrics"] or self._request(
            partial(self._client.log_batch, self.run_id, offered, tags=progress)
        ):
            self._log("metrics", offered)
            self._note_gaps(offered)
            self._client.log_batch(self.run_id, tags=progress)
        self.sent = sent

    def fill_gap(self, key: str, metrics: Sequence[Any]) -> None:
        most = _MOST_IN_A_REQUEST["metrics"]
        for start in range(0, len(metrics), most):
            self._log("metrics", metrics[start : start + most])
            if self._has_refused(key):
                return
        if not self._request(partial(self._client.delete_tag, self.run_id, _GAP + digest(key))):
            del self.gaps[key]

    def log_params(self, params: Mapping[str, str]) -> None:
        self._log("params", [Param(key_for(key), value_for(it)) for key, it in params.items()])

    def set_tags(self, tags: Mapping[str, str]) -> None:
        self._log("tags", [RunTag(key_for(key), value_for(it)) for key, it in tags.items()])

    def set_status(self, status: str) -> None:
        update = self._client.update_run if status == "RUNNING" else self._client.set_terminated
        self.attempt("the status", partial(update, self.run_id, status))

    def log_file(self, file: Path, name: str) -> None:
        self.attempt(f"the file {name}", partial(self._upload, file, path_for(name)))

    def attempt(self, what: str, send: Callable[[], object]) -> None:
        """It gets a second try, since a proxy may refuse any one request."""
        if self._request(send) and (cause := self._request(send)):
            self.refused[what] = cause

    def _request(self, send: Callable[[], object]) -> str | None:
        """The cause, if it is refused."""
        cause = None
        try:
            send()
        except FAULTS as error:
            cause = cause_of(error) or type(error).__name__
            # A status code does not tell a refusal from a server that is down, but this does.
            self._client.log_batch(self.run_id, tags=[self._own_tag])
        self._on_answer()
        return cause

    def _log(self, kind: str, entries: Any) -> None:
        """One entry spoils a whole request, so a refused one is halved until that is found."""
        keys = list(dict.fromkeys(each.key for each in entries))
        send = partial(self._client.log_batch, self.run_id, **{kind: entries})
        if len(keys) == 1:
            self.attempt(f"the {kind.removesuffix('s')} {keys[0]}", send)
        elif keys and (len(entries) > _MOST_IN_A_REQUEST[kind] or self._request(send)):
            first = set(keys[: len(keys) // 2])
            self._log(kind, [each for each in entries if each.key in first])
            self._log(kind, [each for each in entries if each.key not in first])

    def _has_refused(self, key: str) -> bool:
        return f"the metric {key}" in self.refused

    def _note_gaps(self, metrics: Sequence[Any]) -> None:
        for each in metrics:
            if self._has_refused(each.key) and each.key not in self.gaps:
                gap = RunTag(_GAP + digest(each.key), json.dumps([each.key, each.step]))
                self._client.log_batch(self.run_id, tags=[gap])
                self.gaps[each.key] = each.step

    def _upload(self, file: Path, path: str) -> None:
        place, _, name = path.rpartition("/")
        # A file that is named by its step never changes, but last.pt does, at the same size.
        if re.search(r"\d{8}", file.name) and self._sizes(place).get(path) == file.stat().st_size:
            return
        if name == file.name:
            self._client.log_artifact(self.run_id, str(file), place or None)
            return
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copyfile(file, Path(scratch, name))
            self._client.log_artifact(self.run_id, str(copy), place or None)

    def _sizes(self, place: str) -> dict[str, int | None]:
        if place not in self._listed:
            self._listed[place] = {}
            with suppress(*FAULTS):  # The files are then sent again.
                found = self._client.list_artifacts(self.run_id, place or None)
                self._listed[place] = {each.path: each.file_size for each in found}
        return self._listed[place]
