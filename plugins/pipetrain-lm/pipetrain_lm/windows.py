"""A text as windows of tokens: at random places for training, and end to end for scoring."""

import math
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import Data, DatasetMethods, InputError
from pipetrain_lm.next_token import IGNORED
from pipetrain_lm.passages import Passages
from pipetrain_lm.preprocess import Tokens
from pipetrain_lm.rules import LanguageModelRule
from pipetrain_lm.token_cache import tokenize_files
from pipetrain_lm.vocabularies import Characters, Vocabulary

# A run holds a few numbers for each sample, so this keeps its memory from growing with the text.
_MAX_WINDOWS = 2**20
_MAX_SHARE_REPEATED = 0.1


class Windows(DatasetMethods):
    """Windows that together predict each token of `part` but its first. The last is padded."""

    follows_split = False

    def __init__(
        self,
        passages: Passages,
        part: range,
        context: int,
        vocabulary: Vocabulary,
        earlier: Sequence["Windows"],
    ) -> None:
        """`earlier` are the splits before this one, with train first."""
        corpus, self._passages, self._earlier = passages.corpus, passages, earlier
        self._corpus, self._part, self._context = corpus, part, context
        self._vocabulary, self._numbers = vocabulary, ("", np.empty(0, np.int64))
        self.fingerprint = f"{corpus.digest} {part} {context}"

    def __len__(self) -> int:
        return math.ceil((len(self._part) - 1) / self._context)

    @property
    def token_counts(self) -> np.ndarray:
        left = len(self._part) - 1 - self._context * np.arange(len(self))
        return left.clip(max=self._context)

    @cached_property
    def sample_keys(self) -> np.ndarray:
        """A window that repeats an earlier split's text counts as a copy of the window there."""
        if (self._earlier or [self])[0]._passages.is_repetitive:
            return np.zeros(len(self), np.uint64)
        starts = self._part.start + self._stride * np.arange(len(self))
        keys = self._passages.keys(starts, self._stride + 1)
        for other in reversed(self._earlier):
            is_copy, originals = self._copies_of(other)
            keys[is_copy] = other.sample_keys[originals[is_copy]]
        return keys

    @property
    def _stride(self) -> int:
        return self._context

    def _copies_of(self, other: "Windows") -> tuple[np.ndarray, np.ndarray]:
        """Which windows repeat text of `other`, and the matching windows of `other`."""
        length, context = self._passages.length, self._context
        repeated, originals = np.zeros(len(self), np.int64), np.zeros(len(self), np.int64)
        for starts, other_starts in self._passages.repeats(
            self._part, other._passages, other._part
        ):
            if not len(starts):
                continue
            # A repeat may reach almost a block further each way than the blocks that show it.
            offsets = np.arange(
                max(starts[0] - length + 1, self._part.start),
                min(starts[-1] + 2 * length - 1, self._part.stop - 1),
            )
            nearest = starts.searchsorted(offsets + length - 1, "right") - 1
            inside = offsets < starts[nearest] + 2 * length - 1
            windows = (offsets[inside] - self._part.start) // context
            np.add.at(repeated, windows, 1)
            other_offsets = (
                (other_starts - starts)[nearest[inside]] + offsets[inside] - other._part.start
            )
            originals[windows] = (other_offsets // other._stride).clip(0, len(other) - 1)
        return repeated > _MAX_SHARE_REPEATED * self.token_counts, originals

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self._windows_at(indices.numpy() * self._context)

    def _windows_at(self, starts: np.ndarray) -> tuple[Tensor, Tensor]:
        offsets = self._part.start + starts[:, None] + np.arange(self._context + 1)
        tokens = self._renumbered(self._corpus.tokens[offsets.clip(max=self._part.stop - 1)])
        targets = np.where(offsets[:, 1:] < self._part.stop, tokens[:, 1:], IGNORED)
        return torch.from_numpy(tokens[:, :-1].copy()), torch.from_numpy(targets)

    def _renumbered(self, tokens: np.ndarray) -> np.ndarray:
        if not isinstance(vocabulary := self._vocabulary, Characters):
            return tokens.astype(np.int64)
        # Trained weights bring their own order of characters, after the data has been read.
        if self._numbers[0] is not vocabulary.characters:
            self._numbers = vocabulary.characters, vocabulary.encode(self._corpus.characters)
        return np.asarray(self._numbers[1][tokens])


class RandomWindows(Windows):
    """The text is cut into equal stretches, and sample n starts anywhere in the nth."""

    takes_seeds = True

    def __len__(self) -> int:
        return min((len(self._part) - 1) // self._context, _MAX_WINDOWS)

    @property
    def token_counts(self) -> np.ndarray:
        return np.broadcast_to(self._context, len(self))

    @property
    def _stride(self) -> int:
        is_whole = len(self) < _MAX_WINDOWS
        return self._context if is_whole else -(-len(self._part) // (len(self) + 1))

    def get_batch(self, indices: Tensor, seeds: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        start_count, count = len(self._part) - self._context, len(self)
        bounds = (
            (index * start_count // count, (index + 1) * start_count // count)
            for index in indices.tolist()
        )
        starts = [
            random.Random(seed).randrange(low, max(high, low + 1))
            for (low, high), seed in zip(bounds, seeds, strict=True)
        ]
        return self._windows_at(np.array(starts))


def load(
    files: Mapping[str, Sequence[Path]],
    held_out: Mapping[str, float],
    vocabulary: Vocabulary,
    context: int,
    encoding: str,
    cache: Path | None,
    notes: Sequence[str],
) -> Data:
    """`held_out` gives splits a share, or a number of windows, of the training text's end."""
    corpora = {
        split: tokenize_files(paths, vocabulary, encoding, cache) for split, paths in files.items()
    }
    if isinstance(vocabulary, Characters):
        vocabulary.characters = "".join(
            sorted({character for corpus in corpora.values() for character in corpus.characters})
        )
    parts = {split: range(corpus.count) for split, corpus in corpora.items()}
    passages = {split: Passages(corpus, vocabulary.size) for split, corpus in corpora.items()}
    total = corpora["train"].count
    if (
        held_out
        and LanguageModelRule.DROP_REPEATED_END.applies()
        and total
        and not passages["train"].is_repetitive
    ):
        shares = (
            share * context / total if isinstance(share, int) else share
            for share in held_out.values()
        )
        if (kept := passages["train"].without_repeated_end(min(shares))) < total:
            left_out = f"Left out: the last {total - kept:,} tokens, which repeat earlier text."
            notes, total, parts["train"] = [*notes, left_out], kept, range(kept)
    for split in reversed(list(held_out)):
        share, end = held_out[split], parts["train"].stop
        count = (
            share * context + 1 if isinstance(share, int) else math.ceil(round(share * total, 6))
        )
        parts["train"], parts[split] = range(max(end - count, 0)), range(max(end - count, 0), end)
        passages[split] = passages["train"]

    splits: dict[str, Any] = {}
    for split in filter(parts.__contains__, ("train", "valid", "test")):
        minimum = context + 1 if split == "train" else 2
        if len(parts[split]) < minimum:
            raise InputError(
                f"the {split} text has {len(parts[split]):,} tokens, and needs {minimum:,}; give "
                "more text, or a shorter `context`"
            )
        dataset_class = RandomWindows if split == "train" else Windows
        splits[split] = dataset_class(
            passages[split], parts[split], context, vocabulary, [*splits.values()]
        )
        splits[split].follows_split = split in held_out
    sizes = ", ".join(f"{split} {len(parts[split]):,}" for split in splits)
    notes = [
        f"Tokens: {sizes}." + " The end of the text is held out." * bool(held_out),
        *notes,
    ]
    if len(splits["train"]) < (len(parts["train"]) - 1) // context:
        share = len(splits["train"]) * context / len(parts["train"])
        notes.append(
            f"The text is so long that an epoch draws only {share:.1%} of it; give lengths in "
            "tokens."
        )
    preprocess = Tokens(vocabulary, context)
    if isinstance(vocabulary, Characters) and "\n" not in vocabulary.characters:
        preprocess.first_prompt = vocabulary.characters[0]
    return Data(**splits, preprocess=preprocess, notes=notes)
