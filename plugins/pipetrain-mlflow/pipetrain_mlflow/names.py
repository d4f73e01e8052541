"""Turns a run's names and texts into ones that pass mlflow/utils/validation.py."""

import hashlib
import re
import sys

_LONGEST_NAME, _LONGEST_VALUE = 250, 5000
_COLON = "" if sys.platform == "win32" else ":"
# A name must also be a path that means nothing else, since some stores keep it as a file's.
_ODD = re.compile(rf"[^\w ./{_COLON}-]|^/|/$|(?<=/)/|^\.(?=\.)|(?<![^/])\.(?=\.?(/|$))")
# Older clients put a file's name into a URL as it is, and servers decode it more than once.
_ODD_IN_A_PATH = re.compile(r"[%#?\\\x00-\x1f\x7f\ud800-\udfff]")


def key_for(name: str) -> str:
    """For a metric, a parameter or a tag."""
    cleaned = _ODD.sub("_", name)
    if name and cleaned == name and len(name) <= _LONGEST_NAME:
        return name
    return f"{cleaned[: _LONGEST_NAME - 9]}-{digest(name)}"


def path_for(name: str) -> str:
    """For an artifact. It keeps its suffix, by which MLflow shows it."""
    if not _ODD_IN_A_PATH.search(name):
        return name
    stem, suffix = re.split(r"(?=\.\w+$)|$", _ODD_IN_A_PATH.sub("_", name), maxsplit=1)
    return f"{stem}-{digest(name)}{suffix}"


def value_for(text: str) -> str:
    """A path may hold bytes that are not UTF-8, and PostgreSQL stores no NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\0")[:_LONGEST_VALUE]


def digest(name: str) -> str:
    """Keeps apart two names that are the same once cleaned, whichever of them a run has."""
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
