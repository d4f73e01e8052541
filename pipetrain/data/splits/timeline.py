"""Divides dated samples by time: train, then valid, then test. Equal times share a split."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.data.samples import IndexedSplit
from pipetrain.data.splits.fields import field_times
from pipetrain.data.splits.groups import Ints, count_unique, cut
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Mask


class Timeline:
    """The samples of the data's train split, ordered by the dates or numbers of one field."""

    def __init__(self, samples: IndexedSplit, field: str) -> None:
        self._samples, self._field = samples, field
        self._ranks, self._moments = field_times(samples, field)

    def dated(self, pool: Ints, notes: list[str]) -> Ints:
        """Drops the samples with no date, since they may be later than the held-out samples."""
        undated = pool[self._ranks[pool] < 0]
        if len(undated):
            notes.append(
                f'Left out: {len(undated):,} sample(s) with no "{self._field}", such as '
                f"{self._name(undated[0])}."
            )
        return pool[self._ranks[pool] >= 0]

    def in_order(self, pool: Ints) -> Ints:
        return pool[self._ranks[pool].argsort(kind="stable")]

    def divide(
        self, pool: Ints, counts: Mapping[int, int], settings: SplitSettings
    ) -> dict[int, Ints]:
        """The held-out samples, by split. Folds are those of scikit-learn's TimeSeriesSplit."""
        folds = settings.folds or 0
        shares = {code: count for code, count in counts.items() if not (folds and code == VALID)}
        parts, moments = 1 + folds + len(shares), count_unique(self._ranks[pool])
        if moments < parts:
            raise InputError(
                f'the samples have {moments} different "{self._field}", which cannot be divided '
                f"into {parts} periods",
                option="split.time",
            )
        rest = len(pool) - sum(shares.values())
        blocks = [rest // (folds + 1)] * folds
        _, *periods = self._cut(pool, [rest - sum(blocks), *blocks, *shares.values()])
        held_out = dict(zip(shares, periods[folds:], strict=True))
        if folds:
            fold = settings.fold or 1
            held_out[VALID] = periods[fold - 1]
            held_out[UNUSED] = np.concatenate([pool[:0], *periods[fold:folds]])
        return held_out

    def after(
        self,
        trained: Mask,
        requested: Mapping[int, Ints],
        pool: Ints,
        settings: SplitSettings,
    ) -> dict[int, Ints]:
        """Like `requested`, but only with samples that are later than all the `trained` samples."""
        codes = [code for code in (VALID, TEST) if code in requested]
        members = np.concatenate([requested[code] for code in codes])
        last = self._ranks[members[trained[members]]].max(initial=-1)
        later = pool[self._ranks[pool] > last]
        if settings.folds or last < 0 or count_unique(self._ranks[later]) < len(codes):
            return {
                code: samples[self._ranks[samples] > last] for code, samples in requested.items()
            }
        sizes = [round(len(requested[code]) * len(later) / len(members)) for code in codes]
        return dict(zip(codes, self._cut(later, sizes), strict=True))

    def spans(self, split: Codes, held_out: Iterable[int]) -> str:
        spans = []
        for code in sorted({TRAIN, *held_out}):
            if len(ranks := self._ranks[split[: len(self._ranks)] == code]):
                first, last = (_shown(self._moments[rank]) for rank in (ranks.min(), ranks.max()))
                spans.append(f"{SPLITS[code]} {first}" + f" to {last}" * (first != last))
        return ", ".join(spans)

    def check_classes(self, split: Codes) -> Iterator[str]:
        """A class that first occurs after training counts as a mistake, as it would in use."""
        labels, split = self._samples.labels.numpy(), split[: len(self._ranks)]
        known = np.unique(labels[split == TRAIN])
        late = np.flatnonzero((split > TRAIN) & (labels >= 0) & ~np.isin(labels, known))
        if len(late) and len(known) == 1:
            raise InputError(
                f'the earliest samples by "{self._field}" are all of one class, so there is '
                "nothing to learn from them; if the dates do not matter, set split.time = false",
                option="split.time",
            )
        if len(late):
            yield (
                f"{len(late):,} held-out sample(s), such as {self._name(late[0])}, are of classes "
                "that no training sample has. The model cannot get them right."
            )

    def _cut(self, pool: Ints, sizes: Sequence[int]) -> list[Ints]:
        _, moments, counts = np.unique(self._ranks[pool], return_inverse=True, return_counts=True)
        parts = cut(counts, sizes)[moments]
        return [pool[parts == part] for part in range(len(sizes))]

    def _name(self, number: int) -> str:
        return self._samples.name(int(self._samples.rows[number]))


def _shown(moment: Any) -> str:
    text = str(moment).removesuffix("+00:00").removesuffix(" 00:00:00")
    return text.removesuffix(".0")
