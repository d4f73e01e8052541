"""Where the data of some runs lies, worked out from their pipelines alone."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

_MOST_SEARCHED_FOR_LINKS = 20_000

Source = Path | str | Mapping[str, Any]
"""A run's folder, or its stored pipeline as text or as tables."""


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links.


def is_same(one: Path, other: Path) -> bool:
    """A link leads to one place by two names, and so do capitals on macOS and Windows."""
    with suppress(OSError):
        return one.samefile(other)
    return real(one) == real(other)


def is_within(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies under it, as it is spelt or with its links followed."""
    spelt, followed = Path(os.path.normpath(path.absolute())), real(path)
    return any(is_same(it, folder) for it in {spelt, *spelt.parents, followed, *followed.parents})


def paths_in(sources: Iterable[Source], table: str) -> list[Path]:
    """The files and folders that one table of the pipelines names."""
    found = (path for source in sources for path in _paths(_pipeline(source).get(table)))
    return list(dict.fromkeys(found))


def linked_from(folder: Path) -> Iterator[Path]:
    """Where the links under a folder lead. In a large one, only those near the top."""
    for entry in islice(_breadth_first(folder), _MOST_SEARCHED_FOR_LINKS):
        if entry.is_symlink() and not is_within(folder, target := real(Path(entry))):
            yield target


def _breadth_first(folder: Path) -> Iterator[os.DirEntry[str]]:
    waiting = deque([folder])
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as found:
            for entry in (entry for entry in found if not entry.name.startswith(".")):
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry))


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
        value = [each for key, each in value.items() if key != "use" and "cache" not in key]
    if isinstance(value, list | tuple):
        for each in value:
            yield from _paths(each)
    elif isinstance(value, str) and (path := Path(value)).name not in ("", ".."):
        # An option that is typed as a Path is stored whole. One typed as a str may be a path too.
        path = Path(os.path.expanduser(path))  # noqa: PTH111  Path's own raises for "~nobody".
        if path.is_absolute() or os.path.lexists(path):
            yield path.absolute()
