"""The file that names a YOLO folder's classes and splits: data.yaml, or Darknet's obj.data."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pipetrain import InputError
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder, path_tails
from pipetrain.builtin.vision.data.label_files.splits import (
    Subset,
    listed_images,
    splits_error,
    splits_in,
)

_MAX_BYTES, _MAX_DEPTH, _MAX_VALUES, _MAX_CHARACTERS = 2**20, 20, 100_000, 1000
# The base loader reads every value as text, so a class named "no" or "007" keeps its name.
_LOADER: Any = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_YAML_KEY = re.compile(r"""(^|[{,\r])[ \t]*["']?(names|nc|train)["']? *:""", re.MULTILINE)
_DARKNET_KEY = re.compile(rb"(?m)^\W{0,8}(classes|names|train)[ \t]*=")
_SPLIT_KEY = r"(?i)[a-z]+[0-9]*([_ -]?(dir|path|set|data|images|folder|list))?"
_NULLS = ("", "~", "null", "None")
_NOT_SUBSETS = ("names", "labels", "map", "path", "download")


class YoloSettings(NamedTuple):
    """`file` is "" if the folder has none. `keys` is its whole content, with values as text."""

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
    """Reads the settings file that is nearest to the root. Several at one depth must agree.

    `labelled` are the images that have labels, and `files` the candidates for the settings file.
    With `needs_splits`, a split that is not found raises InputError.
    """
    files = folder.files(".yaml", ".yml", ".data") if files is None else files
    for depth in sorted({file.count("/") for file in files}):
        found = []
        for file in (file for file in files if file.count("/") == depth):
            if keys := _read_keys(folder, file):
                subsets = _subsets(folder, file, keys, labelled, needs_splits)
                found.append(YoloSettings(file, keys, _class_names(folder, file, keys), subsets))
            elif posixpath.basename(file).lower() in ("data.yaml", "obj.data") and needs_splits:
                raise splits_error(f"{file} names neither classes nor splits")
        for other in found[1:]:
            if _comparable(other, needs_splits) != _comparable(found[0], needs_splits):
                raise InputError(
                    f"{found[0].file} and {other.file} give different classes or splits; choose "
                    f'one, as in labels = "{other.file}"',
                    option="labels",
                )
        if found:
            return found[0]
    return YoloSettings("", {}, {}, [])


def _comparable(settings: YoloSettings, has_splits: bool) -> object:
    """What two settings files must agree on."""
    splits = {(splits_in(subset.name), frozenset(subset.images)) for subset in settings.subsets}
    return settings.names, has_splits and splits


def _read_keys(folder: LabelFolder, file: str) -> Mapping[str, Any]:
    """The file's keys and values. Empty if it does not describe a data set."""
    if file.lower().endswith(".data"):
        lines = folder.lines(file, _MAX_BYTES) if _DARKNET_KEY.search(folder.head(file)) else []
        pairs = (line.partition("=") for _, line in lines if line[0] not in "#;")
        return {key.strip(): value.strip() for key, _, value in pairs if key.strip() != "eval"}
    text = folder.read(file, _MAX_BYTES)
    if not _YAML_KEY.search(text.replace(b"\0", b"").decode("utf-8-sig", "ignore")):
        return {}
    try:
        _check_limits(folder.root / file, text)
        # YAML aliases are loaded as shared objects, so they cannot blow up the memory.
        document = yaml.load(text, _LOADER)
    except yaml.YAMLError as error:
        raise InputError(f"{folder.root / file} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        return {}
    if "<<" in document:
        raise InputError(f"{folder.root / file} merges keys with <<; write them out")
    # A file of training settings may have tables under such keys.
    has_train = "train" in document and not isinstance(document["train"], dict)
    has_splits = has_train and document.keys() & {"nc", "val", "valid", "test"}
    return document if "names" in document or has_splits else {}


def _check_limits(path: Path, text: bytes) -> None:
    """Refuses YAML that would take too much memory or time to load."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        anchored = event.value if isinstance(event, yaml.ScalarEvent) and event.anchor else ""
        if len(anchored) > _MAX_CHARACTERS:
            raise InputError(f"{path} has an anchor on over {_MAX_CHARACTERS:,} characters")
        if depth > _MAX_DEPTH or count > _MAX_VALUES:
            raise InputError(
                f"{path} is over the limit of {_MAX_DEPTH} levels or {_MAX_VALUES:,} values"
            )


def _subsets(
    folder: LabelFolder,
    file: str,
    keys: Mapping[str, Any],
    labelled: Collection[str],
    needs_splits: bool,
) -> list[Subset]:
    base = keys["path"][-_MAX_CHARACTERS:] if isinstance(keys.get("path"), str) else ""
    spellings: dict[str, str] = {}
    subsets, missing = [], []
    for key, stated_paths in _subset_paths(folder, file, keys).items():
        paths = set()
        for stated_path in stated_paths:
            found = _locate(folder, file, base, stated_path)
            spelling = "/".join(path_tails(stated_path)[:1])
            # Without their first folders, two paths from another machine may become the same.
            if found and spellings.setdefault(found, spelling) == spelling:
                paths.add(found)
            elif needs_splits:
                missing.append(
                    f"{file} has {key}: {stated_path!r:.200}, which is not under {folder.root}"
                )
                if len(stated_paths) > 1 or not _may_be_absent(folder, file, key, stated_path):
                    raise splits_error(missing[-1])
        images = []
        for path in sorted(paths):
            files = folder.at(path)
            is_list = path.lower().endswith(".txt")
            images += listed_images(folder, files[0], needs_splits) if is_list else files
        subsets.append(Subset(key, images))
    for cause in missing:
        if not {image for subset in subsets for image in subset.images}.issuperset(labelled):
            raise splits_error(cause)
        folder.faults.remark(cause, "Splits that were not exported")
    return subsets


def _may_be_absent(folder: LabelFolder, file: str, key: str, path: str) -> bool:
    """Roboflow names all three splits, even if it exported fewer."""
    is_optional = key == "test" or path.endswith("valid/images")
    exists = _on_disk(folder.root / posixpath.dirname(file) / path) is not None
    return is_optional and not path.lower().endswith(".txt") and not exists


def _subset_paths(
    folder: LabelFolder, file: str, keys: Mapping[str, Any]
) -> dict[str, Sequence[str]]:
    """The paths that each subset's key lists. CVAT makes a key of any subset's name."""
    by_key: dict[str, Sequence[str]] = {}
    for key, value in keys.items():
        is_a_list = isinstance(value, str) and value.lower().endswith(".txt")
        # val_dir names a split, while val_ratio and val_labels do not.
        is_a_split = splits_in(key) and re.fullmatch(_SPLIT_KEY, key)
        if key not in _NOT_SUBSETS and (is_a_list or is_a_split):
            paths = value if isinstance(value, list) else [value]
            if not all(isinstance(path, str) for path in paths):
                raise InputError(f"{folder.root / file}: `{key}` must be a path, or a list of them")
            by_key[key] = [path for path in dict.fromkeys(paths) if path not in _NULLS]
            if len(by_key) > 100 or sum(map(len, by_key.values())) > _MAX_VALUES:
                limit = f"100 subsets or {_MAX_VALUES:,} paths"
                raise InputError(f"{folder.root / file} is over the limit of {limit}")
    return by_key


def _locate(folder: LabelFolder, file: str, base: str, stated: str) -> str | None:
    """Finds a stated path under the root. One from another machine may lose its first folders."""
    here, full_path = posixpath.dirname(file), posixpath.join(base, stated).replace("\\", "/")
    if (path := _on_disk(folder.root / here / full_path)) is not None:
        root = folder.root.resolve()
        if path.is_relative_to(root) and folder.at(inside := path.relative_to(root).as_posix()):
            return inside
    # A path without a tail, as in `train: .`, is the data's own folder.
    tails = path_tails(full_path) if path_tails(stated) else ["."]
    tried = (posixpath.join(start, tail) for tail in tails for start in dict.fromkeys([here, ""]))
    return next(filter(folder.at, tried), None)


def _on_disk(path: Path) -> Path | None:
    with suppress(OSError, ValueError, RuntimeError):
        return path.resolve(strict=True)
    return None


def _class_names(folder: LabelFolder, file: str, keys: Mapping[str, Any]) -> dict[int, str]:
    names = keys.get("names") or []
    if isinstance(names, str) and names.lower().endswith((".names", ".txt", ".labels", ".list")):
        found = _locate(folder, file, "", names)
        lines = folder.text(folder.at(found)[0], _MAX_BYTES).splitlines() if found else []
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
