"""Where a run is sent, and with which tags and artifacts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from urllib.parse import urlsplit

from pipetrain import InputError

DEFAULT_ARTIFACTS = ("pipeline.toml", "log.jsonl", "images/*", "texts/*")


def configure_mlflow(retries: int) -> None:
    """Sets MLflow's defaults, before it is imported. Variables that the user has set stay."""
    defaults = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": str(retries),
        "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
        # Jitter draws from Python's global generator, which training may use.
        "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


@dataclass(frozen=True)
class Settings:
    uri: str = ""
    experiment: str = "pipetrain"
    tags: Mapping[str, str] = field(default_factory=dict)
    artifacts: Sequence[str] = DEFAULT_ARTIFACTS
    stride: int = 1

    def checked(self) -> "Settings":
        """The validated settings, with the environment's server if they name none."""
        if "@" in urlsplit(self.uri).netloc:
            raise InputError(
                "a password here would be stored with the run; set MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_URI",
                option="uri",
            )
        for pattern in self.artifacts:
            if not pattern or PurePath(pattern).is_absolute() or ".." in PurePath(pattern).parts:
                raise InputError(f'"{pattern}" is not inside the run\'s folder', option="artifacts")
        if not (uri := self.uri or os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError("name the server, with `uri` or MLFLOW_TRACKING_URI", option="uri")
        return replace(self, uri=uri)
