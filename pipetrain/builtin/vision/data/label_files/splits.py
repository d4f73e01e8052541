"""Decides which photos are for training, and which are held out."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from pipetrain import InputError
from pipetrain.builtin.shared import SPLIT_OF, first_few
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder

Entry = tuple[str, str]
"""A photo, and the file that has its labels."""

_UNCLEAR = "?"
# Names that tell of a split, but not for sure which.
_HINT = re.compile(
    r"(mini)?(train(ing)?|val(id(at(e|ion))?)?|test(ing)?|eval(uation)?|h[eo]ld(out)?|dev|unseen)"
    r"(set|data|images|imgs|list|dev|[ab])?"
)
_HOW = 'say where each split is, as in splits = { train = "a", valid = ["b", "c.txt"] }'


class Subset(NamedTuple):
    """Images that the file `source` groups under a name, which may be a split's."""

    name: str
    images: Sequence[str]
    source: str = ""


@lru_cache(maxsize=4096)
def splits_in(name: str) -> frozenset[str]:
    """Those that a name's words tell of, as in "train2017". "?" is for one such as "holdout"."""
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    hints = filter(_HINT.fullmatch, ("train" if it == "trainval" else it for it in words))
    return frozenset(SPLIT_OF.get(it, _UNCLEAR) for it in hints)


def cannot_place(cause: str) -> InputError:
    return InputError(f"{cause}; {_HOW}", option="splits")


def assign_splits(
    folder: LabelFolder,
    entries: Iterable[Entry],
    subsets: Sequence[Subset] = (),
    splits: Mapping[str, Sequence[str]] | None = None,
) -> dict[Entry, str]:
    """The split of each entry that is used. A name that cannot be placed stops the run.

    `splits` is the user's option, with the places of each. Without it, the names of the `subsets`
    decide, or else those of lists such as val.txt, or else those of the folders.
    """
    index = _Entries(entries)
    if splits is not None:
        members = _as_told(folder, index, subsets, splits)
    else:
        members = _as_named(folder, _groups(folder, index, subsets))
        if members.keys() == {"train"} and not any(splits_in(it.name) for it in subsets):
            _require_no_other_lists(folder, index)
    images = {split: {image for image, _ in each} for split, each in members.items()}
    split_of: dict[str, str] = {}
    for split in filter(images.__contains__, ("valid", "test", "train")):
        if split != "train" and images[split] >= images["train"]:
            folder.faults.remark(split, "Splits that have all of train's photos are not used")
            continue
        for image in sorted(images[split]):
            if (first := split_of.setdefault(image, split)) != split:
                folder.faults.remark(image, f"Images that are in {split} too stay in {first}")
    for image in index.by_image:
        if image not in split_of:
            folder.faults.remark(image, "Images that are in no split are not used")
    return {it: split_of[it[0]] for each in members.values() for it in each if it[0] in split_of}


def listed_images(folder: LabelFolder, file: str, strict: bool = True) -> list[str]:
    """The images that a text file names, one on each line. If `strict`, all must be there."""
    images, lines = [], folder.lines(file)
    for place, line in lines:
        # Some lists have the label file after the image.
        name = line.rsplit(maxsplit=1)[0] if line.lower().endswith((".xml", ".txt")) else line
        try:
            images.append(folder.image(name.strip('"'), [posixpath.dirname(file)]))
        except LookupError as error:
            if strict:
                folder.faults.add(place, str(error))
    if strict and lines and not images:
        raise cannot_place(f"no line of {file} names one image here, as {lines[0][1]!r:.200} shows")
    return images


class _Entries:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.all = dict.fromkeys(entries)
        self.by_image: dict[str, list[Entry]] = {}
        self.by_source: dict[str, list[Entry]] = {}
        for entry in self.all:
            self.by_image.setdefault(entry[0], []).append(entry)
            self.by_source.setdefault(entry[1], []).append(entry)

    def of(self, subset: Subset) -> list[Entry]:
        """A subset that a label file states has that file's labels alone."""
        if subset.source and subset.source in self.by_source:
            return [it for image in subset.images if (it := (image, subset.source)) in self.all]
        return [it for image in dict.fromkeys(subset.images) for it in self.by_image.get(image, ())]


def _as_told(
    folder: LabelFolder,
    index: _Entries,
    subsets: Sequence[Subset],
    splits: Mapping[str, Sequence[str]],
) -> dict[str, list[Entry]]:
    def entries_at(place: str) -> list[Entry]:
        files = folder.at(place)
        listing = [it for it in subsets if [it.source] == files]
        if named := listing or [it for it in subsets if it.name == place]:
            return [entry for subset in named for entry in index.of(subset)]
        labelled = [entry for file in files for entry in index.by_source.get(file, ())]
        if not labelled and len(files) == 1 and files[0].lower().endswith(".txt"):
            files = listed_images(folder, files[0])
        return index.of(Subset(place, files)) or labelled

    if "train" not in splits:
        raise InputError("say which photos are for `train` too", option="splits")
    members: dict[str, list[Entry]] = {}
    for split, places in splits.items():
        for place in dict.fromkeys(places):
            if not (found := entries_at(place)):
                raise InputError(
                    f"{place!r:.200} is no folder, list or label file with labelled photos under "
                    f"{folder.root}"
                    + f", nor a subset such as {_few(it.name for it in subsets)}"
                    * bool(subsets),
                    option="splits",
                )
            members.setdefault(split, []).extend(found)
    return members


def _groups(
    folder: LabelFolder, index: _Entries, subsets: Sequence[Subset]
) -> list[tuple[str, list[Entry]]]:
    """The names that decide, each with its entries."""
    if not any(splits_in(it.name) for it in subsets):
        texts = (file for file in folder.files(".txt") if file not in index.by_source)
        lists = [
            Subset(posixpath.basename(file), listed_images(folder, file), file)
            for file in texts
            if _is_a_list(folder, file)
        ]
        folders = _by_folder(list(index.all))
        if not lists and any(map(splits_in, folders)):
            return list(folders.items())
        subsets = lists or subsets or [Subset("train", list(index.by_image))]
    return [(subset.name, index.of(subset)) for subset in _without_trainval(subsets)]


def _without_trainval(subsets: Sequence[Subset]) -> list[Subset]:
    """Beside a list for train, what trainval adds is held out."""

    def folder_of(subset: Subset) -> str:
        return posixpath.dirname(subset.source)

    others = [it for it in subsets if "trainval" not in posixpath.basename(it.name).lower()]
    has_train = {folder_of(it) for it in others if splits_in(it.name) == {"train"}}
    is_other = {id(it) for it in others}
    return [it for it in subsets if id(it) in is_other or folder_of(it) not in has_train]


def _is_a_list(folder: LabelFolder, file: str) -> bool:
    """Notes and logs have such names too, as in train_log.txt."""
    if not splits_in(stem := posixpath.basename(file)[:-4]):
        return False
    lines = folder.head(file).decode("utf-8-sig", "ignore").replace("\\", "/").strip().splitlines()
    return bool(lines) and (stem.lower() in SPLIT_OF or folder.has_image(lines[0].strip()))


def _by_folder(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """By the photo's folder, or else that of its labels."""
    parents = {posixpath.dirname(image) for image, _ in entries}
    shared = posixpath.commonpath(parents or [""]) if "" not in parents else ""
    found: dict[str, list[Entry]] = {}
    for entry in entries:
        own, of_labels = map(posixpath.dirname, entry)
        # A folder that holds all of them may be called "training", and still have val/ in it.
        names = (own.removeprefix(shared).strip("/"), of_labels.removeprefix(shared), own)
        found.setdefault(next(filter(splits_in, names), own or "."), []).append(entry)
    return found


def _as_named(
    folder: LabelFolder, groups: Sequence[tuple[str, list[Entry]]]
) -> dict[str, list[Entry]]:
    members: dict[str, list[Entry]] = {}
    unclear = []
    for name, entries in (groups := [group for group in groups if group[1]]):
        match list(splits_in(name)):
            case [split] if split != _UNCLEAR:
                members.setdefault(split, []).extend(entries)
            case _:
                unclear.append((name, entries))
    if len(unclear) == 1 and not members:
        return {"train": unclear[0][1]}
    placed = {image for entries in members.values() for image, _ in entries}
    # One that has just the photos of all the others is the whole, from which they were split.
    if names := [name for name, each in unclear if {image for image, _ in each} != placed]:
        raise cannot_place(f"the photos of {_few(names)} may be for training or held out")
    if not members:
        raise InputError(" ".join(["no photo has labels.", *folder.faults.notes()]), option="root")
    if "train" not in members:
        raise cannot_place(f"all labelled photos are held out, in {_few(it for it, _ in groups)}")
    return members


def _require_no_other_lists(folder: LabelFolder, index: _Entries) -> None:
    """Tables of splits have no one form, and what they hold out must not be trained on."""
    labelled = {_stem(file) for entry in index.all for file in entry if folder.has_image(file)}
    for file in folder.files(".csv", ".tsv", ".json", ".lst", ".list", ".yaml", ".yml"):
        # labelme's file for one photo is no list.
        if file in index.by_source or folder.has_image(file):
            continue
        words = re.findall(r"[^\s,;:\"'\[\]{}/\\]+", folder.head(file).decode("utf-8", "ignore"))
        name, told = posixpath.basename(file), [it for it in words if it.lower() in SPLIT_OF]
        holds_out = any(splits_in(it) - {"train"} for it in (name, *told))
        if (holds_out or "split" in name.lower()) and not labelled.isdisjoint(map(_stem, words)):
            raise InputError(
                f"{file} seems to hold some photos out, in a form that is not read; list each "
                'split\'s photos in train.txt and val.txt, or set splits = { train = "." } to '
                "train on all",
                option="splits",
            )


def _stem(file: str) -> str:
    return posixpath.splitext(posixpath.basename(file))[0].casefold()


def _few(names: Iterable[str]) -> str:
    return first_few([f"{name!r:.200}" for name in dict.fromkeys(names)], 4)
