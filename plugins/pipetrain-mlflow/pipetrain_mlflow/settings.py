"""Where a run is sent, and what of it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from urllib.parse import urlsplit

from pipetrain import InputError

USUAL_ARTIFACTS = ("pipeline.toml", "log.jsonl", "images/*", "texts/*")


@dataclass(frozen=True)
class Settings:
    uri: str = ""
    experiment: str = "pipetrain"
    tags: Mapping[str, str] = field(default_factory=dict)
    artifacts: Sequence[str] = USUAL_ARTIFACTS
    stride: int = 1

    def checked(self) -> "Settings":
        """With the environment's server, if it names none."""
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
