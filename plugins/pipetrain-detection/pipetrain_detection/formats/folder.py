"""The folder that labels are read from, and its XML, JSON and lists of classes."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from posixpath import basename, dirname, splitext
from typing import Any
from urllib.parse import unquote

from lxml import etree

from pipetrain import InputError
from pipetrain.toolkit import first_few
from pipetrain.vision import Faults, LabelFolder, splits_in
from pipetrain_detection.options import LabelOptions, as_list

MAX_BYTES_PER_PHOTO = 2**24
_CLASS_LISTS = ("classes.txt", "_classes.txt", "labels.txt")
_SETTINGS = (".yaml", ".yml", ".data", ".names", ".labels", *_CLASS_LISTS)


class ExportFolder(LabelFolder):
    """A tool's export, with the user's `options`. The option `labels` limits what is read."""

    def __init__(self, root: Path, faults: Faults, options: LabelOptions) -> None:
        super().__init__(root, faults)
        self.options = options
        self.namesakes: dict[str, str] = {}
        """For each unique name that `class_names` made up, the name that its class shares."""
        self._chosen: set[str] = set()
        for path in as_list(options.labels):
            if not (found := self.at(path)):
                raise InputError(f"{root} has no file or folder {path!r:.200}", option="labels")
            self._chosen.update(found)
        self._has_chosen_labels = not all(file.lower().endswith(_SETTINGS) for file in self._chosen)

    def label_files(self, suffix: str) -> list[str]:
        """The files with this suffix that the option `labels` allows."""
        files = self.files(suffix)
        return list(filter(self._chosen.__contains__, files)) if self._has_chosen_labels else files

    def preferred(self, files: list[str]) -> list[str]:
        """The files that the option `labels` names, or all if it names none of them."""
        return [file for file in files if file in self._chosen] or files

    def image(
        self, name: str, near: Iterable[str] = (), prefer: Callable[[str], bool] = bool
    ) -> str:
        """If no image has the path, takes the only one that has the name."""
        try:
            return super().image(name, near, prefer)
        except LookupError:
            path = name.replace("\\", "/")
            if len(found := self.uploads(path)) != 1:
                raise
            # If val/1.jpg is missing, train/1.jpg is a different photo.
            stated, actual = (splits_in(dirname(file)) for file in (path, found[0]))
            if stated and actual and stated != actual:
                raise
            return found[0]

    def uploads(self, file: str) -> list[str]:
        """The images that Label Studio knows by this file's stem, which it may have URL-encoded."""
        return self.images.find_uploads(unquote(stem_of(file)))

    def json(self, file: str) -> Any:
        text = self.text(file)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.root / file} is not valid JSON: {error}") from None

    def xml(self, file: str, max_bytes: int = 2**31) -> Any:
        """The root element, with tags in lower case and no namespaces. Raises XMLSyntaxError."""
        # Entities are not resolved, so a file can neither read another nor exhaust the memory.
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True)
        tree = etree.fromstring(self.read(file, max_bytes).lstrip(), parser)
        for element in tree.iter(etree.Element):
            if (tag := element.tag.rpartition("}")[2].lower()) != element.tag:
                element.tag = tag
        return tree

    def class_list(self, files: list[str] | None = None) -> dict[int, str]:
        """The classes in a file with one name on each line, as labelImg and Darknet write it."""
        if files is None:
            usual = [file for file in self.files(".txt") if basename(file).lower() in _CLASS_LISTS]
            files = self.preferred([*usual, *self.files(".names", ".labels")])
        texts = {file: self.text(file, 2**20).rstrip() for file in files}
        lists = {tuple(map(str.strip, text.splitlines())): file for file, text in texts.items()}
        if len(lists) > 1:
            first, second, *_ = lists.values()
            raise InputError(
                f"{first} and {second} list different classes; make them the same, or name the "
                "right one",
                option="labels",
            )
        return {number: name for number, name in enumerate(next(iter(lists), ())) if name}

    def class_names(self, names: Mapping[Any, str]) -> dict[Any, str]:
        """Makes the names unique, by adding the id to each name that several classes share."""
        counts = Counter(names.values())
        unique = {key: f"{name} ({key})" for key, name in names.items() if counts[name] > 1}
        self.namesakes |= {name: names[key] for key, name in unique.items()}
        return {**names, **unique}


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def stem_of(file: str) -> str:
    return splitext(basename(file))[0]


def by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for file in files:
        found.setdefault(dirname(file), []).append(file)
    return found


def quoted(names: Sequence[str]) -> str:
    return first_few([f"{name!r:.200}" for name in names], 4)
