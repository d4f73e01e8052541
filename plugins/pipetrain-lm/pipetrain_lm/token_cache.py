"""Tokenises files once, into one file that runs map into memory."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain import InputError, RunFailed
from pipetrain.toolkit import atomic_write, file_stamp, is_intact, locked_cache, store_checksum
from pipetrain_lm import text_files
from pipetrain_lm.vocabularies import Characters, Vocabulary

# Raise this whenever this format or the result of tokenising changes.
_VERSION = 1
_MAX_IN_TWO_BYTES = 2**16


@dataclass
class Corpus:
    """The tokens of some files, end to end. Each loader's worker maps the file anew."""

    file: Path
    dtype: str
    count: int
    digest: str
    characters: str
    """If the tokens are characters, the characters in order of id."""

    def mapped(self) -> "Corpus":
        """Call it while the cache is locked, so that no other run can remove the file first."""
        if not self.file.exists():
            raise RunFailed(f"the text was changed while the run was reading {self.file}")
        self.tokens = np.empty(0, self.dtype)
        if self.count:
            self.tokens = np.asarray(np.memmap(self.file, self.dtype, "r", shape=(self.count,)))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "tokens"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.mapped()


def tokenize_files(
    files: Sequence[Path], vocabulary: Vocabulary, encoding: str, cache: Path | None
) -> Corpus:
    paths = [file.resolve() for file in files]
    variant = (len(paths), vocabulary.source, vocabulary.rules, encoding, _VERSION)
    stamp = hashlib.sha256(b"".join(map(file_stamp, paths))).hexdigest()[:32]
    with locked_cache(cache, paths[0], *variant) as folder:
        # Named by the files' state, so that a run that has the old tokens mapped keeps them.
        file, metadata = folder / f"{stamp}.tokens", folder / f"{stamp}.json"
        if is_intact(metadata) and is_intact(file):
            return Corpus(file, **json.loads(metadata.read_bytes())).mapped()
        for old in [*folder.glob("*.json*"), *folder.glob("*.tokens*")]:
            with suppress(PermissionError):  # Windows keeps mapped files.
                old.unlink()
        corpus = _write(files, vocabulary, encoding, file)
        with atomic_write(metadata) as out:
            out.write(
                json.dumps(
                    {key: value for key, value in vars(corpus).items() if key != "file"}
                ).encode()
            )
        store_checksum(file)
        store_checksum(metadata)
        return corpus.mapped()


def _write(files: Sequence[Path], vocabulary: Vocabulary, encoding: str, path: Path) -> Corpus:
    size = _MAX_IN_TWO_BYTES if isinstance(vocabulary, Characters) else vocabulary.size
    dtype = "u1" if size <= 256 else "<u2" if size <= _MAX_IN_TWO_BYTES else "<u4"
    digest, count, seen = hashlib.sha256(), 0, _SeenCharacters()
    encode = seen.encode if isinstance(vocabulary, Characters) else vocabulary.encode

    def pieces() -> Iterator[Any]:
        for file in files:
            yield vocabulary.start
            yield from map(encode, text_files.read(file, encoding))
            yield [] if vocabulary.end is None else [vocabulary.end]

    with atomic_write(path) as out:
        for piece in pieces():
            out.write(content := np.asarray(piece, dtype).tobytes())
            digest.update(content)
            count += len(piece)
    digest.update(seen.characters.encode(errors="replace"))
    return Corpus(path, dtype, count, digest.hexdigest(), seen.characters)


class _SeenCharacters:
    """Numbers characters as they first occur, so that one pass over the text is enough."""

    def __init__(self) -> None:
        self.characters = ""
        self._numbers = np.full(0x110000, -1, np.int32)

    def encode(self, text: str) -> np.ndarray:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        new = np.unique(points[self._numbers[points] < 0])
        self._numbers[new] = len(self.characters) + np.arange(len(new))
        self.characters += "".join(map(chr, new.tolist()))
        if len(self.characters) > _MAX_IN_TWO_BYTES:
            raise InputError(
                f'the text has over {_MAX_IN_TWO_BYTES:,} different characters; use "bytes"',
                option="tokenizer",
            )
        return np.asarray(self._numbers[points])
