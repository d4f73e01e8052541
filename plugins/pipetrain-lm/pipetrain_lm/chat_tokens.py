"""Tokenises a whole chat at once, as in generation, and marks the trained tokens."""

from typing import Any, NamedTuple

import numpy as np

from pipetrain_lm.chat_records import Chat
from pipetrain_lm.chat_turns import TurnFinder

# A tokenizer takes hundreds of bytes for each character, so it gets no more than is needed.
_INITIAL_CHARACTERS = 2**17
# The last few tokens of a text that was cut may differ from those of the whole.
_SPARE_TOKENS = 256


class Encoded(NamedTuple):
    """The tokens that fit, and the `positions` of those that are trained."""

    tokens: np.ndarray
    positions: np.ndarray
    lost: int
    """The characters of trained turns that do not fit."""
    needed_length: int
    """A lower bound on the tokens that would hold all trained turns."""
    is_restored: bool


class ChatEncoder:
    """If there is an `end` token, it follows a chat's last trained turn, and is trained too."""

    def __init__(self, tokenizer: Any, finder: TurnFinder, context: int, end: int | None) -> None:
        self._tokenizer, self._finder, self._context, self._end = tokenizer, finder, context, end
        self.stops: set[int] = set()
        """The tokens that have ended the turns so far."""

    def encode(self, chat: Chat) -> Encoded:
        text, spans, stops, is_restored = self._finder.find(chat)
        tokens, ends = self._tokenize(text)
        is_trained = np.zeros(len(tokens), bool)
        for start, end in spans:
            last = ends.searchsorted(end)
            is_trained[min(ends.searchsorted(start, side="right"), last) : last + 1] = True
        is_trained[0] = False  # The first token cannot be predicted.
        needed_length = min(int(ends.searchsorted(spans[-1][1])) + 1, len(tokens))
        kept_length = int(ends[self._context - 1]) if needed_length > self._context else len(text)
        lost = sum(max(end - max(start, kept_length), 0) for start, end in spans)
        self.stops.update(self._tokenizer.convert_tokens_to_ids(list(stops)))
        tokens, positions = tokens[: self._context], np.flatnonzero(is_trained[: self._context])
        if self._end is not None and not lost:
            tokens, positions = (
                np.append(tokens[:needed_length], self._end),
                np.append(positions, needed_length),
            )
        return Encoded(
            tokens.astype(np.int32), positions.astype(np.int32), lost, needed_length, is_restored
        )

    def _tokenize(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may fit the context, and where in the text each ends."""
        length = _INITIAL_CHARACTERS
        while True:
            encoding = self._tokenizer(
                text[:length], add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            if length >= len(text) or len(encoding.input_ids) > self._context + _SPARE_TOKENS:
                return np.array(encoding.input_ids), np.array(encoding.offset_mapping)[:, 1].copy()
            length *= 2
