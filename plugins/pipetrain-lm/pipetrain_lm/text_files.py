"""Finds text files, and reads them in pieces that tokenise as the whole would."""

import codecs
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipetrain import InputError
from pipetrain.toolkit import walk_data

_DEFAULT_SUFFIXES = (".txt", ".md")
_CHARACTERS_PER_BLOCK = 2**18
# No token spans a lone line break between two lines of text. A lone space is the next best place.
_CUTS = (re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL))


def find(
    given: Mapping[str, Path | list[Path] | None], pattern: str | None
) -> tuple[dict[str, list[Path]], list[str]]:
    """Each split's files, and notes on those that are left out."""
    files_by_split: dict[str, list[Path]] = {}
    skipped: list[Path] = []
    split_of: dict[Path, str] = {}
    for split, paths in given.items():
        option = "path" if split == "train" else split
        listed = [paths] if isinstance(paths, Path) else paths or ()
        for path in listed:
            files = _files_under(path, pattern, skipped) if path.is_dir() else [path]
            if not path.exists() or not files:
                wanted = pattern or " or ".join(_DEFAULT_SUFFIXES)
                cause = (
                    f"holds no {wanted} files; see `pattern`" if path.exists() else "does not exist"
                )
                raise InputError(f"{path} {cause}", option=option)
            for file in files:
                if (first := split_of.setdefault(file.resolve(), split)) != split:
                    raise InputError(f"{file} is in the {first} split too", option=option)
            files_by_split.setdefault(split, []).extend(files)
    note = f"Left out {len(skipped):,} file(s) of other types, which data.pattern can take"
    return files_by_split, [
        f"{note}, such as {skipped[0].name!r}."
    ] if skipped and not pattern else []


def _files_under(folder: Path, pattern: str | None, skipped: list[Path]) -> list[Path]:
    files: list[Path] = []
    for file in walk_data(folder):
        is_text = file.match(pattern) if pattern else file.suffix.lower() in _DEFAULT_SUFFIXES
        (files if is_text else skipped).append(file)
    return files


def read(file: Path, encoding: str, by_line: bool = False) -> Iterator[str]:
    """Lines or larger pieces, with any system's line ends as "\\n" and no byte order mark."""
    advice = f'is not {encoding} text; set `encoding`, such as "cp1252" or "utf-16"'
    try:
        codec = codecs.lookup(encoding).name
        with file.open(encoding="utf-8-sig" if codec == "utf-8" else codec) as text:
            blocks = iter(lambda: text.read(_CHARACTERS_PER_BLOCK), "")
            pieces = text if by_line else _recut(blocks)
            for piece in pieces:
                if "\0" in piece:
                    raise InputError(f"{file} {advice}")
                yield piece
    except LookupError:
        raise InputError(f'there is no text encoding "{encoding}"', option="encoding") from None
    except UnicodeError:
        raise InputError(f"{file}, line {_first_bad_line(file, encoding)}, {advice}") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}") from None


def _recut(blocks: Iterator[str]) -> Iterator[str]:
    pending = next(blocks, "")
    for block in blocks:
        cuts = (match.end() for cut in _CUTS if (match := cut.match(pending)))
        end = next(cuts, len(pending))
        yield pending[:end]
        pending = pending[end:] + block
    yield pending


def _first_bad_line(file: Path, encoding: str) -> int:
    try:
        with file.open(encoding=encoding, errors="replace") as text:
            return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
    except UnicodeError:  # UTF-16 without a byte order mark.
        return 1
