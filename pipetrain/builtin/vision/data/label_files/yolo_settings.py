"""The file that names a YOLO folder's classes and splits: data.yaml, or Darknet's obj.data."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pipetrain import InputError
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder, endings
from pipetrain.builtin.vision.data.label_files.splits import (
    Subset,
    cannot_place,
    listed_images,
    splits_in,
)

_MOST_BYTES, _MOST_DEPTH, _MOST_VALUES, _MOST_LETTERS = 2**20, 20, 100_000, 1000
# It reads every value as text, so a class named "no" or "007" keeps its name.
_LOADER: Any = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_YAML_KEY = re.compile(r"""(^|[{,\r])[ \t]*["']?(names|nc|train)["']? *:""", re.MULTILINE)
_DARKNET_KEY = re.compile(rb"(?m)^\W{0,8}(classes|names|train)[ \t]*=")
_SPLIT_KEY = r"(?i)[a-z]+[0-9]*([_ -]?(dir|path|set|data|images|folder|list))?"
_NOT_SUBSETS = ("names", "labels", "map", "path", "download")


class YoloSettings(NamedTuple):
    """`file` is "" if there is none. `keys` are all that it has, with every value as text."""

    file: str
    keys: Mapping[str, Any]
    names: dict[int, str]
    subsets: list[Subset]


def read_yolo_settings(
    folder: LabelFolder,
    labelled: Collection[str],
    files: Sequence[str] | None = None,
    needs_splits: bool = True,
) -> YoloSettings:
    """From the one of `files` that is nearest to the root. Several there must agree.

    `labelled` are the images that have labels. A split that is not found stops the run, if it
    `needs_splits`.
    """
    files = folder.files(".yaml", ".yml", ".data") if files is None else files
    for depth in sorted({file.count("/") for file in files}):
        found = []
        for file in (it for it in files if it.count("/") == depth):
            if keys := _contents(folder, file):
                subsets = _subsets(folder, file, keys, labelled, needs_splits)
                found.append(YoloSettings(file, keys, _names(folder, file, keys), subsets))
            elif posixpath.basename(file).lower() in ("data.yaml", "obj.data") and needs_splits:
                raise cannot_place(f"{file} names neither classes nor splits")
        for other in found[1:]:
            if _meaning(other, needs_splits) != _meaning(found[0], needs_splits):
                raise InputError(
                    f"{found[0].file} and {other.file} give different classes or splits; choose "
                    f'one, as in labels = "{other.file}"',
                    option="labels",
                )
        if found:
            return found[0]
    return YoloSettings("", {}, {}, [])


def _meaning(settings: YoloSettings, has_splits: bool) -> object:
    splits = {(splits_in(it.name), frozenset(it.images)) for it in settings.subsets}
    return settings.names, has_splits and splits


def _contents(folder: LabelFolder, file: str) -> Mapping[str, Any]:
    """Nothing, if it is about something else."""
    if file.lower().endswith(".data"):
        lines = folder.lines(file, _MOST_BYTES) if _DARKNET_KEY.search(folder.head(file)) else []
        pairs = (line.partition("=") for _, line in lines if line[0] not in "#;")
        return {key.strip(): it.strip() for key, _, it in pairs if key.strip() != "eval"}
    text = folder.read(file, _MOST_BYTES)
    if not _YAML_KEY.search(text.replace(b"\0", b"").decode("utf-8-sig", "ignore")):
        return {}
    try:
        _check_extent(folder.root / file, text)
        # Aliases are shared and never spelt out, so they cost nothing.
        found = yaml.load(text, _LOADER)
    except yaml.YAMLError as error:
        raise InputError(f"{folder.root / file} is not valid YAML: {error}") from None
    if not isinstance(found, dict):
        return {}
    if "<<" in found:
        raise InputError(f"{folder.root / file} merges keys with <<; write them out")
    has_splits = "train" in found and any(it in found for it in ("nc", "val", "valid", "test"))
    # A file of training settings may have tables under such keys.
    return (
        found if "names" in found or (has_splits and not isinstance(found["train"], dict)) else {}
    )


def _check_extent(path: Path, text: bytes) -> None:
    depth = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if (
            isinstance(event, yaml.ScalarEvent)
            and event.anchor
            and len(event.value) > _MOST_LETTERS
        ):
            raise InputError(f"{path} has an anchor on over {_MOST_LETTERS:,} characters")
        if depth > _MOST_DEPTH or count > _MOST_VALUES:
            raise InputError(
                f"{path} is over the limit of {_MOST_DEPTH} levels or {_MOST_VALUES:,} values"
            )


def _subsets(
    folder: LabelFolder,
    file: str,
    keys: Mapping[str, Any],
    labelled: Collection[str],
    needs_splits: bool,
) -> list[Subset]:
    base = keys["path"][-_MOST_LETTERS:] if isinstance(keys.get("path"), str) else ""
    spellings: dict[str, str] = {}
    subsets, missing = [], []
    for key, places in _places(folder, file, keys).items():
        paths = set()
        for place in places:
            found, spelling = _locate(folder, file, base, place), "/".join(endings(place)[:1])
            # Cut short, two paths from another machine may come to the same folder.
            if found and spellings.setdefault(found, spelling) == spelling:
                paths.add(found)
            elif needs_splits:
                missing.append(
                    f"{file} has {key}: {place!r:.200}, which is not under {folder.root}"
                )
                if len(places) > 1 or not _may_be_absent(folder, file, key, place):
                    raise cannot_place(missing[-1])
        images = []
        for path in sorted(paths):
            at = folder.at(path)
            is_list = path.lower().endswith(".txt")
            images += listed_images(folder, at[0], needs_splits) if is_list else at
        subsets.append(Subset(key, images))
    for cause in missing:
        if not {it for subset in subsets for it in subset.images}.issuperset(labelled):
            raise cannot_place(cause)
        folder.faults.remark(cause, "Splits that were not exported")
    return subsets


def _may_be_absent(folder: LabelFolder, file: str, key: str, place: str) -> bool:
    """Roboflow names all three splits, even if it exported fewer."""
    is_spare = key == "test" or place.endswith("valid/images")
    exists = _on_disk(folder.root / posixpath.dirname(file) / place) is not None
    return is_spare and not place.lower().endswith(".txt") and not exists


def _places(folder: LabelFolder, file: str, keys: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """CVAT makes a key of each subset's name, whatever that is."""
    found: dict[str, Sequence[str]] = {}
    for key, value in keys.items():
        is_a_list = isinstance(value, str) and value.lower().endswith(".txt")
        # val_dir is a split, and val_ratio and val_labels are none.
        is_a_split = splits_in(key) and re.fullmatch(_SPLIT_KEY, key)
        if key not in _NOT_SUBSETS and (is_a_list or is_a_split):
            places = value if isinstance(value, list) else [value]
            if not all(isinstance(it, str) for it in places):
                raise InputError(f"{folder.root / file}: `{key}` must be a path, or a list of them")
            found[key] = [it for it in dict.fromkeys(places) if it not in ("", "~", "null", "None")]
            if len(found) > 100 or sum(map(len, found.values())) > _MOST_VALUES:
                limit = f"100 subsets or {_MOST_VALUES:,} paths"
                raise InputError(f"{folder.root / file} is over the limit of {limit}")
    return found


def _locate(folder: LabelFolder, file: str, base: str, place: str) -> str | None:
    """Its path from the root. It often starts on another machine, so folders may be dropped."""
    here, whole = posixpath.dirname(file), posixpath.join(base, place).replace("\\", "/")
    if (path := _on_disk(folder.root / here / whole)) is not None:
        root = folder.root.resolve()
        if path.is_relative_to(root) and folder.at(inside := path.relative_to(root).as_posix()):
            return inside
    # An empty ending is the data's own folder, as in `train: .`.
    ends = endings(whole) if endings(place) else ["."]
    tried = (posixpath.join(start, end) for end in ends for start in dict.fromkeys([here, ""]))
    return next(filter(folder.at, tried), None)


def _on_disk(path: Path) -> Path | None:
    with suppress(OSError, ValueError, RuntimeError):
        return path.resolve(strict=True)
    return None


def _names(folder: LabelFolder, file: str, keys: Mapping[str, Any]) -> dict[int, str]:
    names = keys.get("names") or []
    if isinstance(names, str) and names.lower().endswith((".names", ".txt", ".labels", ".list")):
        found = _locate(folder, file, "", names)
        lines = folder.text(folder.at(found)[0], _MOST_BYTES).splitlines() if found else []
        return {number: line.strip() for number, line in enumerate(lines) if line.strip()}
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    by_number = {
        int(key): name
        for key, name in pairs
        if re.fullmatch(r"[0-9]{1,9}", str(key)) and isinstance(name, str)
    }
    if len(by_number) != len(names) or isinstance(names, str):
        raise InputError(f"{folder.root / file}: `names` must list the classes, or number them")
    return by_number
