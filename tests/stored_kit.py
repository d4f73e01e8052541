"""Copies of the runs in stored/reading-2, which the release of reading version 2 wrote."""

import json
import shutil
from pathlib import Path

STORED = Path(__file__).with_name("stored")
_RUNS = STORED / "reading-2"
_DATA = {"masks": ("root", "masks"), "boxes": ("root", "boxes"), "text": ("path", "trees.txt")}


def reading_2(name, folder):
    """A copy of a run in `folder`, and the overrides that point it at a copy of its data."""
    data = shutil.copytree(_RUNS / "data", folder / "data", dirs_exist_ok=True)
    option, file = _DATA.get(name, ("path", "visits.csv"))
    moved = {f"data.{option}": data / file}
    if name in _DATA:
        moved["data.cache"] = folder / "cache"
    return shutil.copytree(_RUNS / name, folder / name), moved


def expected_of(name):
    """The losses, summaries and splits of the same run, had it never been paused."""
    return json.loads((_RUNS / "expected.json").read_text())[name]
