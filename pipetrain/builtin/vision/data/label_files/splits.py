"""Assigns photos to splits: by the `splits` option, or by names of subsets, lists and folders."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from pipetrain import InputError
from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.label_files.image_index import stem_of
from pipetrain.toolkit import first_few

Entry = tuple[str, str]
"""A photo, and the file that has its labels."""

_UNCLEAR = "?"
# Words that suggest a split. One that SPLIT_OF lacks does not say which.
_SPLIT_WORD = re.compile(
    r"(mini)?(train(ing)?|val(id(at(e|ion))?)?|test(ing)?|eval(uation)?|h[eo]ld(out)?|dev|unseen)"
    r"(set|data|images|imgs|list|dev|[ab])?"
)
_ADVICE = 'say where each split is, as in splits = { train = "a", valid = ["b", "c.txt"] }'


class Subset(NamedTuple):
    """A named group of images, as the file `source` lists it. The name may be a split's."""

    name: str
    images: Sequence[str]
    source: str = ""


@lru_cache(maxsize=4096)
def splits_in(name: str) -> frozenset[str]:
    """The splits that the words of a name suggest: "train" for "train2017", "?" for "holdout"."""
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    names = ("train" if word == "trainval" else word for word in words)
    return frozenset(SPLIT_OF.get(name, _UNCLEAR) for name in names if _SPLIT_WORD.fullmatch(name))


def splits_error(cause: str) -> InputError:
    return InputError(f"{cause}; {_ADVICE}", option="splits")


def assign_splits(
    folder: LabelFolder,
    entries: Iterable[Entry],
    subsets: Sequence[Subset] = (),
    splits: Mapping[str, Sequence[str]] | None = None,
) -> dict[Entry, str]:
    """The split of each entry that is used. Raises InputError where a split is in doubt.

    `splits` is the user's option: the folders, lists or subsets of each split. Without it, names
    decide: first the `subsets`, then lists such as val.txt, then the folders.
    """
    index = _EntryIndex(entries)
    if splits is not None:
        members = _stated_members(folder, index, subsets, splits)
    else:
        members = _members_by_name(folder, _named_groups(folder, index, subsets))
        if members.keys() == {"train"} and not any(splits_in(subset.name) for subset in subsets):
            _require_no_other_lists(folder, index)
    images = {split: {image for image, _ in group} for split, group in members.items()}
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
    assigned = chain.from_iterable(members.values())
    return {(image, source): split_of[image] for image, source in assigned if image in split_of}


def listed_images(folder: LabelFolder, file: str, strict: bool = True) -> list[str]:
    """The images that a text file lists. If `strict`, a missing image is a fault."""
    images, lines = [], folder.lines(file)
    for location, line in lines:
        # Some lists have the label file after the image.
        name = line.rsplit(maxsplit=1)[0] if line.lower().endswith((".xml", ".txt")) else line
        try:
            images.append(folder.image(name.strip('"'), [posixpath.dirname(file)]))
        except LookupError as error:
            if strict:
                folder.faults.add(location, str(error))
    if strict and lines and not images:
        raise splits_error(f"no line of {file} names one image here, as {lines[0][1]!r:.200} shows")
    return images


class _EntryIndex:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.all = dict.fromkeys(entries)
        self.by_image: dict[str, list[Entry]] = {}
        self.by_source: dict[str, list[Entry]] = {}
        for entry in self.all:
            self.by_image.setdefault(entry[0], []).append(entry)
            self.by_source.setdefault(entry[1], []).append(entry)

    def of(self, subset: Subset) -> list[Entry]:
        """The subset's entries. A subset that a label file defines has that file's alone."""
        if subset.source and subset.source in self.by_source:
            entries = ((image, subset.source) for image in subset.images)
            return [entry for entry in entries if entry in self.all]
        images = dict.fromkeys(subset.images)
        return [entry for image in images for entry in self.by_image.get(image, ())]


def _stated_members(
    folder: LabelFolder,
    index: _EntryIndex,
    subsets: Sequence[Subset],
    splits: Mapping[str, Sequence[str]],
) -> dict[str, list[Entry]]:
    """Each split's entries, as the `splits` option states them."""

    def entries_at(place: str) -> list[Entry]:
        files = folder.at(place)
        listing = [subset for subset in subsets if [subset.source] == files]
        if named := listing or [subset for subset in subsets if subset.name == place]:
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
                names = _quoted(subset.name for subset in subsets)
                raise InputError(
                    f"{place!r:.200} is no folder, list or label file with labelled photos under "
                    f"{folder.root}{f', nor a subset such as {names}' if subsets else ''}",
                    option="splits",
                )
            members.setdefault(split, []).extend(found)
    return members


def _named_groups(
    folder: LabelFolder, index: _EntryIndex, subsets: Sequence[Subset]
) -> list[tuple[str, list[Entry]]]:
    """The subsets, lists or folders whose names decide the splits, each with its entries."""
    if not any(splits_in(subset.name) for subset in subsets):
        texts = (file for file in folder.files(".txt") if file not in index.by_source)
        lists = [
            Subset(posixpath.basename(file), listed_images(folder, file), file)
            for file in texts
            if _is_split_list(folder, file)
        ]
        folders = _by_folder(list(index.all))
        if not lists and any(map(splits_in, folders)):
            return list(folders.items())
        subsets = lists or subsets or [Subset("train", list(index.by_image))]
    return [(subset.name, index.of(subset)) for subset in _without_trainval(subsets)]


def _without_trainval(subsets: Sequence[Subset]) -> list[Subset]:
    """Drops a trainval list that lies beside a train list, since it has held-out photos too."""

    def is_trainval(subset: Subset) -> bool:
        return "trainval" in posixpath.basename(subset.name).lower()

    folders_with_train = {
        posixpath.dirname(subset.source)
        for subset in subsets
        if not is_trainval(subset) and splits_in(subset.name) == {"train"}
    }
    return [
        subset
        for subset in subsets
        if not (is_trainval(subset) and posixpath.dirname(subset.source) in folders_with_train)
    ]


def _is_split_list(folder: LabelFolder, file: str) -> bool:
    """Whether a text file lists a split's photos, which train_log.txt does not."""
    if not splits_in(stem := posixpath.basename(file)[:-4]):
        return False
    lines = folder.head(file).decode("utf-8-sig", "ignore").replace("\\", "/").strip().splitlines()
    return bool(lines) and (stem.lower() in SPLIT_OF or folder.has_image(lines[0].strip()))


def _by_folder(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Groups entries by the photo's folder, or by the label file's if only that names a split."""
    parents = {posixpath.dirname(image) for image, _ in entries}
    common = posixpath.commonpath(parents or [""]) if "" not in parents else ""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        of_photo, of_labels = map(posixpath.dirname, entry)
        # The common parent may be called "training", and still have val/ in it.
        names = of_photo.removeprefix(common).strip("/"), of_labels.removeprefix(common), of_photo
        groups.setdefault(next(filter(splits_in, names), of_photo or "."), []).append(entry)
    return groups


def _members_by_name(
    folder: LabelFolder, groups: Sequence[tuple[str, list[Entry]]]
) -> dict[str, list[Entry]]:
    """Each split's entries, as the names of the groups suggest them."""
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
    assigned = {image for entries in members.values() for image, _ in entries}
    # A group with exactly the photos of all the splits is the whole data set, and is ignored.
    if names := [name for name, group in unclear if {image for image, _ in group} != assigned]:
        raise splits_error(f"the photos of {_quoted(names)} may be for training or held out")
    if not members:
        raise InputError(" ".join(["no photo has labels.", *folder.faults.notes()]), option="root")
    if "train" not in members:
        held_out = _quoted(name for name, _ in groups)
        raise splits_error(f"all labelled photos are held out, in {held_out}")
    return members


def _require_no_other_lists(folder: LabelFolder, index: _EntryIndex) -> None:
    """Refuses a CSV, JSON or YAML file that may hold photos out, as its form is not read."""
    labelled = set(map(_lower_stem, filter(folder.has_image, chain.from_iterable(index.all))))
    for file in folder.files(".csv", ".tsv", ".json", ".lst", ".list", ".yaml", ".yml"):
        # labelme writes a JSON file for each photo, which lists no split.
        if file in index.by_source or folder.has_image(file):
            continue
        words = re.findall(r"[^\s,;:\"'\[\]{}/\\]+", folder.head(file).decode("utf-8", "ignore"))
        name = posixpath.basename(file)
        split_words = (word for word in words if word.lower() in SPLIT_OF)
        holds_out = any(splits_in(text) - {"train"} for text in (name, *split_words))
        if (holds_out or "split" in name.lower()) and labelled & set(map(_lower_stem, words)):
            raise InputError(
                f"{file} seems to hold some photos out, in a form that is not read; list each "
                'split\'s photos in train.txt and val.txt, or set splits = { train = "." } to '
                "train on all",
                option="splits",
            )


def _lower_stem(file: str) -> str:
    return stem_of(file).casefold()


def _quoted(names: Iterable[str]) -> str:
    return first_few([f"{name!r:.200}" for name in dict.fromkeys(names)], 4)
