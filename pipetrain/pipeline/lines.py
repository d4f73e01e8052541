"""Finds the line of every key, which tomli does not tell. The text must be valid TOML."""

import re
from collections import Counter
from collections.abc import Iterator

import tomli

KeyPath = tuple[str | int, ...]

_TOKEN = re.compile(
    "|".join(
        [
            r"(?P<blank>[ \t\r]+|#[^\n]*)",
            r'"""(?:[^"\\]|\\.|"(?!""))*+"{3,5}',
            r"'''.*?'{3,5}",
            r'"(?:[^"\\]|\\.)*+"',
            r"'[^']*'",
            r"[\w+:-]+",
            r".",
        ]
    ),
    re.DOTALL,
)
_END = ""


def key_lines(text: str) -> dict[KeyPath, int]:
    """The line on which each key, table and array item starts."""
    return _Scanner(text).scan()


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for match in _TOKEN.finditer(text):
        if not match["blank"]:
            yield match.group(), line
            line += match.group().count("\n")
    yield _END, line


class _Scanner:
    """Walks the tokens of a TOML text, noting the line of each key."""

    def __init__(self, text: str) -> None:
        self._rest = _tokens(text)
        self._token, self._line = next(self._rest)
        self._lines: dict[KeyPath, int] = {}
        self._array_lengths: Counter[KeyPath] = Counter()

    def scan(self) -> dict[KeyPath, int]:
        table: KeyPath = ()
        while self._skip("\n") != _END:
            if self._token == "[":
                table = self._header()
            else:
                self._pair(table)
        return self._lines

    def _take(self) -> str:
        taken = self._token
        self._token, self._line = next(self._rest)
        return taken

    def _skip(self, *tokens: str) -> str:
        while self._token in tokens:
            self._take()
        return self._token

    def _header(self) -> KeyPath:
        self._take()
        is_array = self._token == "["
        self._skip("[")
        path = self._key(())
        if is_array:
            self._array_lengths[path] += 1
            path = self._latest_item(path)
        self._lines[path] = self._line
        self._skip("]")
        return path

    def _latest_item(self, path: KeyPath) -> KeyPath:
        length = self._array_lengths[path]
        return (*path, length - 1) if length else path

    def _key(self, path: KeyPath) -> KeyPath:
        while True:
            name = self._take()
            path = (*path, tomli.loads(f"name = {name}")["name"] if name[0] in "\"'" else name)
            self._lines.setdefault(path, self._line)
            if self._token != ".":
                return path
            self._take()
            path = self._latest_item(path)

    def _pair(self, table: KeyPath) -> None:
        path = self._key(table)
        self._skip("=")
        self._value(path)

    def _value(self, path: KeyPath) -> None:
        self._lines.setdefault(path, self._line)
        first = self._take()
        if first == "[":
            position = 0
            while self._skip("\n", ",") != "]":
                self._value((*path, position))
                position += 1
            self._take()
        elif first == "{":
            while self._skip("\n", ",") != "}":
                self._pair(path)
            self._take()
        else:
            while self._token not in ("\n", ",", "]", "}", _END):
                self._take()
