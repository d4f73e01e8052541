"""Collects what is wrong with a pipeline, so that all of it is reported at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from pipetrain.api.errors import InputError

MAX_MISTAKES = 100
_MAX_KEY_LENGTH = 200


class PipelineError(InputError):
    """Every mistake found, each as `file:line: key: what is wrong, and the fix`."""

    def __init__(self, *mistakes: str) -> None:
        super().__init__("\n".join(mistakes))
        self.mistakes = mistakes


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    source: str
    """A file's name, `--set`, `overrides`, or `pipeline` for a dict."""
    folder: Path
    """What a relative path in the value starts from."""
    line: int = 0
    key: str = ""
    """As it was written there, which may be in the singular."""

    def child(self, name: str | int) -> "Origin":
        key = f"{self.key}.{name}" if self.key else str(name)
        # Every descendant holds a copy, so an absurdly long key is cut.
        return Origin(self.source, self.folder, self.line, key[:_MAX_KEY_LENGTH])

    def __str__(self) -> str:
        place = f"{self.source}:{self.line}" if self.line else self.source
        key = self.key if self.key.isprintable() else ascii(self.key)
        return f"{place}: {key}" if key else place


class Mistakes:
    """The mistakes found so far, to be raised together as one `PipelineError`."""

    def __init__(self) -> None:
        self.found: list[tuple[Origin, str]] = []

    def add(self, origin: Origin, problem: str) -> None:
        self.found.append((origin, problem))
        if len(self.found) >= MAX_MISTAKES:
            raise PipelineError(*self._lines(), f"stopped after {MAX_MISTAKES} mistakes")

    def stop(self, origin: Origin, problem: str) -> NoReturn:
        """For a mistake that leaves the rest unreadable."""
        self.found.append((origin, problem))
        raise PipelineError(*self._lines()) from None

    def raise_any(self) -> None:
        if self.found:
            raise PipelineError(*self._lines())

    def _lines(self) -> list[str]:
        in_order = sorted(self.found, key=lambda found: (found[0].source, found[0].line))
        return list(dict.fromkeys(f"{origin}: {problem}" for origin, problem in in_order))
