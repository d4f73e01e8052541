"""Turns a run's names and texts into ones that pass mlflow/utils/validation.py."""

import hashlib
import re
import sys

_MAX_NAME, _MAX_VALUE = 250, 5000
_COLON = "" if sys.platform == "win32" else ":"
# A name must also be a normalised relative path, since some stores use it as a file name.
_INVALID = re.compile(rf"[^\w ./{_COLON}-]|^/|/$|(?<=/)/|^\.(?=\.)|(?<![^/])\.(?=\.?(/|$))")
# Older clients put a file's name into a URL as it is, and servers decode it more than once.
_INVALID_IN_A_PATH = re.compile(r"[%#?\\\x00-\x1f\x7f\ud800-\udfff]")


def key_for(name: str) -> str:
    """A valid key for a metric, a parameter or a tag."""
    cleaned = _INVALID.sub("_", name)
    if name and cleaned == name and len(name) <= _MAX_NAME:
        return name
    return f"{cleaned[: _MAX_NAME - 9]}-{digest(name)}"


def path_for(name: str) -> str:
    """A valid path for an artifact. It keeps its suffix, by which MLflow picks a viewer."""
    if not _INVALID_IN_A_PATH.search(name):
        return name
    stem, suffix = re.split(r"(?=\.\w+$)|$", _INVALID_IN_A_PATH.sub("_", name), maxsplit=1)
    return f"{stem}-{digest(name)}{suffix}"


def value_for(text: str) -> str:
    """A valid value: a path may hold bytes that are not UTF-8, and PostgreSQL stores no NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\0")[:_MAX_VALUE]


def digest(name: str) -> str:
    """A suffix that keeps two names apart if they are the same once cleaned."""
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
