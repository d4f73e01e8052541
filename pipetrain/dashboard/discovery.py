"""Finds the runs and sweeps under a folder, and rescans only the folders that have changed."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pipetrain.records.paths import JOURNAL_FILE, STATS_FILE, SWEEP_FILE, TRIALS_FOLDER

MAX_FOLDERS, _MAX_DEPTH = 50_000, 8
# A folder's mtime may be this coarse, so a listing made sooner after a change is not cached.
_SETTLED_SECONDS = 2

Kind = Literal["run", "sweep"]


class _Listing(NamedTuple):
    mtime: int | None
    kind: Kind | None
    folders: list[str]


class FolderScanner:
    """Follows no symlink, so nothing outside the root is found."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[str, _Listing] = {}
        self.is_truncated = False

    def find(self) -> dict[str, Kind]:
        """The runs and sweeps by their paths from the root. The root itself is "."."""
        earlier, self._listings, self.is_truncated = self._listings, {}, False
        return dict(self._walk(".", 0, earlier))

    def _walk(
        self, name: str, depth: int, earlier: dict[str, _Listing]
    ) -> Iterator[tuple[str, Kind]]:
        if len(self._listings) >= MAX_FOLDERS:
            self.is_truncated = True
            return
        try:
            listing = self._listings[name] = _list_folder(f"{self._root}/{name}", earlier.get(name))
        except OSError:
            return
        if listing.kind:
            yield name, listing.kind
        if depth < _MAX_DEPTH:
            for child in listing.folders:
                path = child if name == "." else f"{name}/{child}"
                yield from self._walk(path, depth + 1, earlier)


def _list_folder(folder: str, earlier: _Listing | None) -> _Listing:
    mtime = os.lstat(folder).st_mtime_ns
    if earlier is not None and earlier.mtime == mtime:
        return earlier
    files, folders = set(), []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in (STATS_FILE, JOURNAL_FILE, SWEEP_FILE):
                files.add(entry.name)
            elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                folders.append(entry.name)
    stamp = mtime if time.time() - mtime / 1e9 > _SETTLED_SECONDS else None
    if SWEEP_FILE in files:
        return _Listing(stamp, "sweep", [name for name in folders if name == TRIALS_FOLDER])
    return _Listing(stamp, "run", []) if files else _Listing(stamp, None, sorted(folders))
