"""Finds the runs and sweeps under a folder, and looks again only where something has changed."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pipetrain.records.paths import JOURNAL_FILE, STATS_FILE, SWEEP_FILE, TRIALS_FOLDER

MOST_FOLDERS, _MOST_DEPTH = 50_000, 8
# A folder's time may be this coarse, so a listing made sooner after it could miss a change.
_SETTLED_SECONDS = 2

Kind = Literal["run", "sweep"]


class _Listing(NamedTuple):
    changed: int | None
    kind: Kind | None
    folders: list[str]


class Finder:
    """It follows no link, so nothing outside the folder is found."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[str, _Listing] = {}
        self.is_cut_short = False

    def find(self) -> dict[str, Kind]:
        """By their paths from the root, which is "." itself."""
        earlier, self._listings, self.is_cut_short = self._listings, {}, False
        return dict(self._walk(".", 0, earlier))

    def _walk(
        self, name: str, depth: int, earlier: dict[str, _Listing]
    ) -> Iterator[tuple[str, Kind]]:
        if len(self._listings) >= MOST_FOLDERS:
            self.is_cut_short = True
            return
        try:
            listing = self._listings[name] = _listed(f"{self._root}/{name}", earlier.get(name))
        except OSError:
            return
        if listing.kind:
            yield name, listing.kind
        for child in listing.folders if depth < _MOST_DEPTH else ():
            yield from self._walk(child if name == "." else f"{name}/{child}", depth + 1, earlier)


def _listed(folder: str, earlier: _Listing | None) -> _Listing:
    changed = os.lstat(folder).st_mtime_ns
    if earlier is not None and earlier.changed == changed:
        return earlier
    files, folders = set(), []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in (STATS_FILE, JOURNAL_FILE, SWEEP_FILE):
                files.add(entry.name)
            elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                folders.append(entry.name)
    stamp = changed if time.time() - changed / 1e9 > _SETTLED_SECONDS else None
    if SWEEP_FILE in files:
        return _Listing(stamp, "sweep", [each for each in folders if each == TRIALS_FOLDER])
    return _Listing(stamp, "run", []) if files else _Listing(stamp, None, sorted(folders))
