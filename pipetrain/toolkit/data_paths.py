"""Finds the data that runs use, from their stored pipelines alone, and compares paths."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

_MAX_SEARCHED_FOR_LINKS = 20_000

Source = Path | str | Mapping[str, Any]
"""A run's folder, or its stored pipeline as text or as tables."""


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links.


def is_same_path(path: Path, other: Path) -> bool:
    """Whether two paths name one file, as through a link, or by case on macOS and Windows."""
    with suppress(OSError):
        return path.samefile(other)
    return real_path(path) == real_path(other)


def is_within(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies under it, as it is spelt or with its links followed."""
    literal, resolved = Path(os.path.normpath(path.absolute())), real_path(path)
    return any(
        is_same_path(ancestor, folder)
        for ancestor in {literal, *literal.parents, resolved, *resolved.parents}
    )


def paths_in(sources: Iterable[Source], table: str) -> list[Path]:
    """The files and folders that one table of the pipelines names."""
    paths = (path for source in sources for path in _paths(_pipeline(source).get(table)))
    return list(dict.fromkeys(paths))


def linked_from(folder: Path) -> Iterator[Path]:
    """The outside targets of the links under a folder. A large folder is searched in part."""
    for entry in islice(_breadth_first(folder), _MAX_SEARCHED_FOR_LINKS):
        if entry.is_symlink() and not is_within(folder, target := real_path(Path(entry))):
            yield target


def _breadth_first(folder: Path) -> Iterator[os.DirEntry[str]]:
    queue = deque([folder])
    while queue:
        with suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    queue.append(Path(entry))


def _pipeline(source: Source) -> Mapping[str, Any]:
    import tomli

    if isinstance(source, Mapping):
        return source
    with suppress(OSError, ValueError):
        if isinstance(source, Path):
            source = (source / "pipeline.toml").read_text(encoding="utf-8")
        return tomli.loads(source)
    return {}


def _paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Mapping):
        value = [option for key, option in value.items() if key != "use" and "cache" not in key]
    if isinstance(value, list | tuple):
        for option in value:
            yield from _paths(option)
    elif isinstance(value, str) and (path := Path(value)).name not in ("", ".."):
        # An option that is typed as a Path is stored as an absolute path. A str may be a path too.
        path = Path(os.path.expanduser(path))  # noqa: PTH111  Path's own raises for "~nobody".
        if path.is_absolute() or os.path.lexists(path):
            yield path.absolute()
