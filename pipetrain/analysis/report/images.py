"""Choosing which of a run's saved pictures go into the page."""

import base64
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

_MOST_IMAGES = 12


@dataclass(frozen=True)
class Images:
    sources: dict[str, str]
    left_out: int


def saved_images(folder: Path, budget: int) -> Images:
    """The latest PNG and GIF files of each series that fit in `budget` bytes, as data URLs."""
    series: dict[str, list[Path]] = defaultdict(list)
    for path in folder.rglob("*"):
        # A link could draw a file from elsewhere into a page that gets passed around.
        if path.suffix in (".png", ".gif") and path.is_file() and not path.is_symlink():
            series[re.sub(r"\d+", "", str(path))].append(path)
    newest_first = (sorted(series[key], key=_numbers, reverse=True) for key in sorted(series))
    sources: dict[str, str] = {}
    for path in filter(None, chain(*zip_longest(*newest_first))):
        if len(sources) < _MOST_IMAGES and (size := path.stat().st_size) <= budget:
            budget -= size
            data = base64.b64encode(path.read_bytes()).decode()
            name = path.relative_to(folder).as_posix()
            sources[name] = f"data:image/{path.suffix[1:]};base64,{data}"
    return Images(sources, sum(map(len, series.values())) - len(sources))


def _numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", str(path))]
