"""Works out which samples of the current data a run's weights have trained on."""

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
from pipetrain.data.splits.groups import isin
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
    """How an earlier run and its ancestors used the samples of the current data."""

    earlier_split: Codes
    """Each sample's earlier split. Whatever the weights ever trained on counts as train."""
    new: Mask
    changes: Sequence[str] = ()
    """Phrases that describe how the data has changed. Empty only if it is unchanged."""
    absent: Sequence[Samples] = ()
    """Samples that the weights trained on, and that the current data lacks."""
    warning: str | None = None
    """Why the weights may have trained on more samples than are marked as train."""

    was_maybe_trained: Mask | bool = False
    """The samples that already might have been trained on when the run held them out."""

    def maybe_trained(self, sample_hashes: SampleHashes) -> Mask:
        """Samples that may be edits of training samples, since some training samples are gone."""
        suspect: Mask = (self.earlier_split_by_group(sample_hashes) == UNUSED) | (
            self.was_maybe_trained & (self.earlier_split != TRAIN)
        )
        suspect &= bool(self.absent)
        return suspect

    @property
    def why_maybe_trained(self) -> str:
        return (
            f"{sum(map(len, self.absent)):,} trained sample(s) are gone from the data, and the "
            "new ones may be those, edited or converted"
        )

    def earlier_split_by_group(self, sample_hashes: SampleHashes) -> Codes:
        """Each sample's earlier split. A whole group gets one split, and train wins."""
        earlier, in_train = self.earlier_split.copy(), sample_hashes.source == TRAIN
        for code in (VALID, TEST, TRAIN):
            earlier[in_train & self.in_groups_of(code, sample_hashes)] = code
        return earlier

    def in_groups_of(self, code: int, sample_hashes: SampleHashes) -> Mask:
        """The samples whose group had a sample in this split."""
        if (groups := sample_hashes.groups) is None:
            return np.zeros(len(self.earlier_split), bool)
        known = [groups[self.earlier_split == code]]
        if code == TRAIN:
            comparable = (gone for gone in self.absent if gone.group_by == sample_hashes.group_by)
            known += [gone.group for gone in comparable if gone.group is not None]
        return isin(groups, np.concatenate(known))


@dataclass(frozen=True)
class History:
    """What a run's folder says about the samples that its weights trained on."""

    attributes: Mapping[str, Any]
    """The attributes of the run's record. Empty for a checkpoint that has left its run's folder."""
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
        """The stored split of each sample, if the data's splits still have the same sizes."""
        if self.stored and np.array_equal(self.stored.samples.source, sample_hashes.source):
            return self.stored.samples.split
        return None

    def match_samples(self, sample_hashes: SampleHashes) -> SampleMatch:
        if (unchanged := self._unchanged(sample_hashes)) is not None:
            return unchanged
        if self.stored is None:
            count, changes = len(sample_hashes.source), [self._describe_sizes(sample_hashes)]
            unknown = np.full(count, UNUSED, np.int8)
            return SampleMatch(unknown, np.ones(count, bool), changes, (), self.why_not_stored)

        of_run, warning = _matched(self.stored.samples, sample_hashes)
        changes = [*(() if warning else of_run.describe())] or [self._describe_sizes(sample_hashes)]
        earlier_split, absent = of_run.earlier_split.copy(), [of_run.absent()]
        new = (of_run.partner < 0) & (earlier_split == UNUSED)
        for samples in self.stored.earlier:
            earlier, earlier_warning = _matched(samples, sample_hashes, taken=~new)
            earlier_split[earlier.earlier_split == TRAIN] = TRAIN
            new &= earlier_split == UNUSED
            absent.append(earlier.absent())
            warning = warning or earlier_warning
        absent = [*filter(len, absent)]
        return SampleMatch(
            earlier_split,
            new,
            changes,
            absent,
            warning or self._warm_start_warning,
            of_run.was_maybe_trained(),
        )

    def _unchanged(self, sample_hashes: SampleHashes) -> SampleMatch | None:
        split = self.split_for(sample_hashes)
        if self.stored is None and self.attributes and "warm_start" not in self.attributes:
            # Unchanged data is always split in the same way, so no stored splits are needed.
            with suppress(InputError), reading_as(self.attributes):
                split = leave_out(
                    sample_hashes, SplitMaker(sample_hashes, self.settings).make()
                ).split
        if split is None:
            return None
        # The recorded fingerprint may be followed by a DataLoader's settings.
        recorded = str(self.attributes["data_fingerprint"]).partition(" ")[0]
        if fingerprint(sample_hashes.apply(split)) != recorded:
            return None
        none_new, warning = np.zeros(len(split), bool), self._warm_start_warning
        for name, samples in sample_hashes.source_splits.items():
            if name not in sample_hashes.indexed and samples.methods.fingerprint is None:
                warning = warning or "a stream with no `fingerprint` may have changed unnoticed"
        if self.stored is None:
            return SampleMatch(split, none_new, warning=warning)
        stored = self.stored.samples
        # The fingerprint of a user's dataset covers a few samples, and its keys cover them all.
        current = sample_hashes.hashed_by(stored.parts)
        if current is not None and not np.array_equal(stored.input, current.input):  # type: ignore[arg-type]
            return None
        maybe_trained = False if stored.unsure is None else stored.unsure
        return SampleMatch(
            stored.used_as, none_new, (), self.stored.earlier, warning, maybe_trained
        )

    def _describe_sizes(self, sample_hashes: SampleHashes) -> str:
        recorded = self.attributes.get("data", {}).get("sizes", {})
        current = {name: samples.size for name, samples in sample_hashes.source_splits.items()}
        used, given = (sum(filter(None, sizes.values())) for sizes in (recorded, current))
        return f"the run used {used:,} samples, and the data now has {given:,}"

    @property
    def _pipeline(self) -> dict[str, Any]:
        return tomli.loads(self.attributes.get("pipeline", ""))

    @property
    def _warm_start_warning(self) -> str | None:
        """Why the weights that the run started from may have trained on unknown samples."""
        if "warm_start" in self.attributes:
            warning: str | None = self.attributes["warm_start"]["doubt"]
            return warning
        if source := self._pipeline.get("run", {}).get("weights"):
            return f"the run did not record what its first weights, from {source}, had trained on"
        return None


def enough_are_unseen(unseen: Mask, wanted: Mask) -> bool:
    """Whether the samples that are surely unseen are at least half of those wanted."""
    return bool(unseen.any() and 2 * unseen.sum() >= wanted.sum())


def _matched(
    stored: Samples, sample_hashes: SampleHashes, taken: Mask | None = None
) -> tuple[Match, str | None]:
    """Also returns the reason, if there is one, why a sample may have gone unmatched."""
    current = sample_hashes.hashed_by(stored.parts)
    if current is None:
        if not (stored.parts and sample_hashes.parts):
            warning = "the data has changed, and its dataset has no `sample_keys` to tell how"
        else:
            lacking = ", ".join(sorted(set(stored.parts) - set(sample_hashes.parts))[:3])
            warning = f"their samples were known by what this data lacks: {lacking}"
        return match(stored, replace(sample_hashes.samples, input=None), taken), warning
    return match(stored, current, taken), None


def history_of(path: Path, saved: Mapping[str, Any]) -> History:
    """The history of the run that wrote a checkpoint, if the file is still in that run's folder."""
    for folder in path.resolve().parents[:2]:
        with suppress(InputError):
            attributes = read_attributes(folder)
            if attributes.get("run_id") == saved.get("run_id"):
                return History.read(folder, attributes)
    return History({}, None, f"{path} is not in the folder of the run that wrote it")
