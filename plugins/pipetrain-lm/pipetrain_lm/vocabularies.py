"""Three ways to turn text into token numbers and back: characters, bytes and a tokenizer's."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pipetrain import InputError
from pipetrain_lm import hub


class Bytes:
    """Each byte of UTF-8 is a token."""

    source = digest = rules = "bytes"
    size = 256
    end: int | None = None
    """The token that ends a document."""
    start: Sequence[int] = ()
    """The tokens that begin a document."""

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="replace"), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Characters:
    """Each distinct character of the text is a token."""

    source = digest = rules = "characters"
    end: int | None = None
    start: Sequence[int] = ()
    characters = ""

    @property
    def size(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> np.ndarray:
        numbers = {character: number for number, character in enumerate(self.characters)}
        if unknown := "".join(sorted(set(text) - numbers.keys())):
            raise InputError(
                f"the model has no token for the character(s) {unknown[:20]!r}, which its training "
                'text lacked; one with tokenizer = "bytes" takes any text'
            )
        return np.array([numbers[character] for character in text], np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in tokens)


class Pretrained:
    """A Hugging Face tokenizer, from the hub or a folder."""

    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def tokenizer(self) -> Any:
        return hub.load("AutoTokenizer", self.source)

    @cached_property
    def digest(self) -> str:
        """The same for any two tokenizers with the same ids for the same tokens."""
        tokens = sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(repr(tokens).encode(errors="replace")).hexdigest()[:16]

    @cached_property
    def rules(self) -> str:
        """Changes with anything that could give a text other tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = (self.digest, self.start, self.end, backend and backend.to_str())
        return hashlib.sha256(repr(rules).encode(errors="replace")).hexdigest()[:16]

    @cached_property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @property
    def end(self) -> int | None:
        return self.tokenizer.eos_token_id  # type: ignore[no-any-return]

    @cached_property
    def start(self) -> Sequence[int]:
        first = self.tokenizer("a").input_ids[0]
        return [first] if first == self.tokenizer.bos_token_id else []

    def encode(self, text: str) -> np.ndarray:
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return np.array(tokens, np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


Vocabulary = Bytes | Characters | Pretrained


def vocabulary_named(source: str) -> Vocabulary:
    kinds: dict[str, type[Bytes | Characters]] = {"bytes": Bytes, "characters": Characters}
    return kinds[source]() if source in kinds else Pretrained(source)
