"""The errors that end a command without a traceback, and help with wording them."""

import difflib
import json
from collections.abc import Iterable, Sequence

_MAX_LISTED = 30


class InputError(ValueError):
    """A mistake in the arguments, pipeline or data. Commands exit with status 2.

    A factory may name the `option` at fault, and the host adds that option's file and line.
    """

    def __init__(self, message: str, *, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class RunFailed(RuntimeError):
    """Training could not go on, for a reason that the message explains. Exit status 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The closest known word as a question, or else a list of them."""
    by_lower_case = {name.lower(): name for name in known}
    # Two plugins may have a component of this name.
    if len(qualified := [name for name in by_lower_case.values() if name.endswith(f".{word}")]) > 1:
        return f"did you mean {' or '.join(map(json.dumps, sorted(qualified, key=len)))}?"
    for close in difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f'did you mean "{by_lower_case[close]}"?'
    for lower, name in by_lower_case.items():
        is_abbreviation = word.lower() in (lower.rpartition(".")[2], _initials(lower))
        if is_abbreviation or lower == _initials(word.lower()):
            return f'did you mean "{name}"?'
    return choices(by_lower_case.values())


def choices(known: Iterable[str]) -> str:
    """A phrase that lists the known names."""
    names = sorted(known)
    if not names:
        return "there are none"
    more = ", ..." if len(names) > _MAX_LISTED else ""
    return f"choose from {', '.join(names[:_MAX_LISTED])}{more}"


def _initials(name: str) -> str:
    return "".join(part[:1] for part in name.split("_"))


def first_few(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")
