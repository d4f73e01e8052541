"""What a run's weights have trained on, worked out for the data as it is now."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli

from pipetrain.api.errors import InputError
from pipetrain.api.reading import reading_as
from pipetrain.data.splits.fingerprint import fingerprint
from pipetrain.data.splits.groups import among
from pipetrain.data.splits.matching import Match, match
from pipetrain.data.splits.overlap import leave_out
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.split import SplitMaker
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.origin import read_attributes
from pipetrain.records.splits import (
    TEST,
    TRAIN,
    UNUSED,
    VALID,
    Codes,
    Mask,
    Samples,
    StoredSplits,
    read_splits,
)


@dataclass(frozen=True)
class SampleMatch:
    """The samples of the data as it is now, as an earlier run and its ancestors knew them."""

    was: Codes
    """What each was used as. Whatever the weights ever trained on counts as train."""
    new: Mask
    changes: Sequence[str] = ()
    """In words. There is none only if the data is unchanged."""
    absent: Sequence[Samples] = ()
    """Samples that the weights trained on, and that the data now lacks."""
    doubt: str | None = None
    """Why the weights may have trained on more than `was` says."""

    were_unsure: Mask | bool = False
    """The samples that were already so when the run held them out."""

    def unsure(self, sample_hashes: SampleHashes) -> Mask:
        """Samples that may be trained ones in another form, since trained ones are gone."""
        unsure: Mask = (self.by_group(sample_hashes) == UNUSED) | (
            self.were_unsure & (self.was != TRAIN)
        )
        unsure &= bool(self.absent)
        return unsure

    @property
    def why_unsure(self) -> str:
        return (
            f"{sum(map(len, self.absent)):,} trained sample(s) are gone from the data, and the "
            "new ones may be those, edited or converted"
        )

    def by_group(self, sample_hashes: SampleHashes) -> Codes:
        """`was`, where each sample of the data's train split takes after the rest of its group."""
        was, carved = self.was.copy(), sample_hashes.source == TRAIN
        for code in (VALID, TEST, TRAIN):
            was[carved & self.in_groups_of(code, sample_hashes)] = code
        return was

    def in_groups_of(self, code: int, sample_hashes: SampleHashes) -> Mask:
        """The samples whose group has one that was used for this split."""
        if (groups := sample_hashes.groups) is None:
            return np.zeros(len(self.was), bool)
        known = [groups[self.was == code]]
        for each in self.absent if code == TRAIN else ():
            if each.group is not None and each.group_by == sample_hashes.group_by:
                known.append(each.group)
        return among(groups, np.concatenate(known))


@dataclass(frozen=True)
class History:
    """What a run's folder says about the samples behind its weights."""

    attributes: Mapping[str, Any]
    """Of its record. Empty for a checkpoint that has left its run's folder."""
    stored: StoredSplits | None
    why_not_stored: str = ""

    @classmethod
    def read(cls, folder: Path, attributes: Mapping[str, Any]) -> "History":
        try:
            return cls(attributes, read_splits(folder, attributes.get("run_id", "")))
        except InputError as error:
            return cls(attributes, None, str(error))

    @property
    def settings(self) -> SplitSettings:
        return SplitSettings(**self._pipeline.get("split", {}))

    def split_for(self, sample_hashes: SampleHashes) -> Codes | None:
        """The stored split of each sample, if the data has as many as it had."""
        if self.stored and np.array_equal(self.stored.samples.source, sample_hashes.source):
            return self.stored.samples.split
        return None

    def recognise(self, sample_hashes: SampleHashes) -> SampleMatch:
        if (found := self._unchanged(sample_hashes)) is not None:
            return found
        if self.stored is None:
            count, changes = len(sample_hashes.source), [self._sizes(sample_hashes)]
            unknown = np.full(count, UNUSED, np.int8)
            return SampleMatch(unknown, np.ones(count, bool), changes, (), self.why_not_stored)

        own, doubt = _matched(self.stored.samples, sample_hashes)
        changes = [*(() if doubt else own.describe())] or [self._sizes(sample_hashes)]
        was, absent = own.was.copy(), [own.absent()]
        new = (own.partner < 0) & (was == UNUSED)
        for samples in self.stored.earlier:
            earlier, also = _matched(samples, sample_hashes, taken=~new)
            was[earlier.was == TRAIN] = TRAIN
            new &= was == UNUSED
            absent.append(earlier.absent())
            doubt = doubt or also
        absent = [*filter(len, absent)]
        return SampleMatch(was, new, changes, absent, doubt or self._doubt, own.were_unsure())

    def _unchanged(self, sample_hashes: SampleHashes) -> SampleMatch | None:
        split = self.split_for(sample_hashes)
        if self.stored is None and self.attributes and "warm_start" not in self.attributes:
            # Unchanged data is carved as it always was, so no stored splits are needed.
            with suppress(InputError), reading_as(self.attributes):
                split = leave_out(
                    sample_hashes, SplitMaker(sample_hashes, self.settings).carve()
                ).split
        if split is None:
            return None
        if fingerprint(sample_hashes.apply(split)) != self._fingerprint:
            return None
        nothing, doubt = np.zeros(len(split), bool), self._doubt
        for name, each in sample_hashes.given.items():
            if name not in sample_hashes.indexed and each.methods.fingerprint is None:
                doubt = doubt or "a stream with no `fingerprint` may have changed unnoticed"
        if self.stored is None:
            return SampleMatch(split, nothing, doubt=doubt)
        then = self.stored.samples
        # The fingerprint of a user's dataset covers a few samples, and its keys cover them all.
        now = sample_hashes.known_by(then.parts)
        if now is not None and not np.array_equal(then.input, now.input):  # type: ignore[arg-type]
            return None
        unsure = False if then.unsure is None else then.unsure
        return SampleMatch(then.used_as, nothing, (), self.stored.earlier, doubt, unsure)

    def _sizes(self, sample_hashes: SampleHashes) -> str:
        then = self.attributes.get("data", {}).get("sizes", {})
        now = {name: each.size for name, each in sample_hashes.given.items()}
        used, given = (sum(filter(None, sizes.values())) for sizes in (then, now))
        return f"the run used {used:,} samples, and the data now has {given:,}"

    @property
    def _fingerprint(self) -> str:
        """Without a DataLoader's settings, which follow it."""
        return str(self.attributes["data_fingerprint"]).partition(" ")[0]

    @property
    def _pipeline(self) -> dict[str, Any]:
        return tomli.loads(self.attributes.get("pipeline", ""))

    @property
    def _doubt(self) -> str | None:
        """About the weights that the run itself began with."""
        if "warm_start" in self.attributes:
            doubt: str | None = self.attributes["warm_start"]["doubt"]
            return doubt
        if source := self._pipeline.get("run", {}).get("weights"):
            return f"the run did not record what its first weights, from {source}, had trained on"
        return None


def enough_are_sure(sure: Mask, wanted: Mask) -> bool:
    """Whether the samples that an earlier run held out can stand for all the wanted ones."""
    return bool(sure.any() and 2 * sure.sum() >= wanted.sum())


def _matched(
    then: Samples, sample_hashes: SampleHashes, taken: Mask | None = None
) -> tuple[Match, str | None]:
    """With the reason, if there is one, why a sample may have gone unrecognised."""
    now = sample_hashes.known_by(then.parts)
    if now is None:
        if not (then.parts and sample_hashes.parts):
            doubt = "the data has changed, and its dataset has no `sample_keys` to tell how"
        else:
            lacking = ", ".join(sorted(set(then.parts) - set(sample_hashes.parts))[:3])
            doubt = f"their samples were known by what this data lacks: {lacking}"
        return match(then, replace(sample_hashes.samples, input=None), taken), doubt
    return match(then, now, taken), None


def history_of(path: Path, saved: Mapping[str, Any]) -> History:
    """Of the run that wrote a checkpoint, if the file still lies in its folder."""
    for folder in path.resolve().parents[:2]:
        with suppress(InputError):
            attributes = read_attributes(folder)
            if attributes.get("run_id") == saved.get("run_id"):
                return History.read(folder, attributes)
    return History({}, None, f"{path} is not in the folder of the run that wrote it")
