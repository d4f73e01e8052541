"""Finds passages that a text repeats at any offset, in time linear in its length.

One text is hashed in blocks that lie end to end, and the other at every token. So every repeat of
two blocks' length is found, and none that is shorter than one.
"""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pipetrain.toolkit import hash_rows
from pipetrain_lm.token_cache import Corpus

_TOKENS_PER_BLOCK = 2**18
_FILTER_BITS = 24
_MAX_PASSAGES_IF_REPETITIVE = 1024
# An odd factor for each doubling of a passage's length.
_FACTORS = hash_rows(np.arange(6)) | np.uint64(1)


class Passages:
    """The hashes of a corpus's passages, which are 64 characters or bytes, or 32 longer tokens."""

    def __init__(self, corpus: Corpus, vocabulary_size: int) -> None:
        self.corpus = corpus
        # Each corpus numbers its characters in its own way.
        symbols = [*map(ord, corpus.characters)] or range(vocabulary_size)
        self._token_hashes = hash_rows(np.array(symbols, np.int64))
        self._factors = _FACTORS if corpus.characters or corpus.dtype == "u1" else _FACTORS[:5]
        self.length = 2 ** len(self._factors)

    def keys(self, starts: np.ndarray, size: int) -> np.ndarray:
        """A key for each span of `size` tokens. Two spans share a key only if they share blocks."""
        sums = np.append(np.uint64(0), self._blocks.cumsum())
        stops = (-(-(starts + size) // self.length)).clip(max=len(self._blocks))
        keys: np.ndarray = sums[stops] - sums[starts // self.length]
        keys += (starts % self.length).astype(np.uint64)
        return keys

    def repeats(
        self, part: range, other: "Passages", other_part: range
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Where passages of `part` start that `other_part` has too, and where they start there."""
        first = -(-other_part.start // self.length)
        blocks = other._blocks[first : other_part.stop // self.length]
        order, shift = blocks.argsort(), np.uint64(64 - _FILTER_BITS)
        # A search is slow, so a table of the hashes' first bits rules most of them out.
        known, may_be_known = blocks[order], np.zeros(2**_FILTER_BITS, bool)
        may_be_known[known >> shift] = True
        for start in part[::_TOKENS_PER_BLOCK]:
            hashes = self._rolling(
                start, min(start + _TOKENS_PER_BLOCK + self.length - 1, part.stop)
            )
            offsets = np.flatnonzero(may_be_known[hashes >> shift])
            nearest = known.searchsorted(hashes[offsets]).clip(max=len(known) - 1)
            same = known[nearest] == hashes[offsets]
            yield start + offsets[same], (first + order[nearest[same]]) * self.length

    @cached_property
    def is_repetitive(self) -> bool:
        """Whether the text repeats a few lines over and over, so that any new text would too."""
        count = self.corpus.count
        starts = range(0, count, max(count // 8, 2**13))
        hashes = np.concatenate([self._rolling(start, start + 2**13) for start in starts])
        distinct = len(np.unique(hashes))
        return distinct <= _MAX_PASSAGES_IF_REPETITIVE and len(hashes) > 4 * distinct

    def without_repeated_end(self, share: float) -> int:
        """The text's length less any trailing repeat longer than `share / 2` of the text."""
        tokens, end, size = self.corpus.tokens, self.corpus.count, 2 * self.length
        while end > 2 * size:
            wanted = re.compile(re.escape(tokens[end - size : end].tobytes()))
            found = wanted.search(tokens[: end - size].data)
            if found is None or found.end() % tokens.itemsize:
                break
            earlier_end = found.end() // tokens.itemsize
            length = _common_suffix_length(tokens[:earlier_end], tokens[earlier_end:end])
            if length < share * end / 2:
                break
            end -= length
        return end

    @cached_property
    def _blocks(self) -> np.ndarray:
        blocks = []
        for start in range(0, self.corpus.count, _TOKENS_PER_BLOCK):
            hashes = self._token_hashes.take(self.corpus.tokens[start : start + _TOKENS_PER_BLOCK])
            hashes = np.pad(hashes, (0, -len(hashes) % self.length))
            for factor in self._factors:
                hashes = hashes[0::2] * factor + hashes[1::2]
            blocks.append(hashes)
        return np.concatenate(blocks)

    def _rolling(self, start: int, stop: int) -> np.ndarray:
        """The hash of each passage between these offsets."""
        hashes: np.ndarray = self._token_hashes.take(self.corpus.tokens[start:stop])
        for level, factor in enumerate(self._factors):
            hashes = hashes[: -(2**level)] * factor + hashes[2**level :]
        return hashes


def _common_suffix_length(tokens: np.ndarray, other: np.ndarray) -> int:
    limit = min(len(tokens), len(other))
    for start in range(0, limit, _TOKENS_PER_BLOCK):
        back = slice(start, min(start + _TOKENS_PER_BLOCK, limit))
        if len(differ := np.flatnonzero(tokens[::-1][back] != other[::-1][back])):
            return start + int(differ[0])
    return limit
