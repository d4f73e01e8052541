"""Reads one TOML file into a tree, and names the cause when it cannot."""

import codecs
import os
import re
from dataclasses import replace
from pathlib import Path

import tomli

from pipetrain.pipeline.lines import key_lines
from pipetrain.pipeline.mistakes import Mistakes, Origin
from pipetrain.pipeline.tree import MAX_DEPTH, TOO_DEEP, Node, to_node

MAX_FILE_BYTES = 2**20

# Tried in order on the line that tomli refused.
_CAUSES = [
    ("[\u2018\u2019\u201c\u201d\u201e]", 'replace the curly quotes with straight ones (")'),
    (r"[^\S \t\r]|[\u200b\ufeff]", "the line has an invisible or non-breaking space; retype it"),
    ("[\u2013\u2212]", "replace the dash with a plain minus sign (-)"),
    (r'=\s*"[^"]*\\', "put a path with backslashes in single quotes, as in 'C:\\data'"),
    (r"=\s*[+-]?\d+,\d", "write a decimal with a point (0.5), and thousands with no comma"),
    (r"=\s*[+-]?(\.\d|\d+\.(?!\d))", "a decimal point needs a digit on each side, as in 0.5"),
    (r"=\s*(True|TRUE|False|FALSE)\b", "write true or false in lower case"),
    (r"=\s*(None|null|nil)?\s*(#|$)", "TOML has no empty value; leave the key out"),
    (r"=\s*\(", "write an array in square brackets"),
    (r"^\s*[\w.-]+\s*:", 'write "key = value", with an equals sign'),
    (r"^\s*```", "remove the Markdown code fence"),
    (r"^\s*(;|//)", "start a comment with #"),
    (r"=\s*\[?\s*(?!true\b|false\b)([^\W\d]|[./~]|[\d.]+ +[A-Za-z])", "put text in quotes"),
]


def named_file(folder: Path, text: str) -> Path:
    """The file that `extends` or `use` names, which may have been written on Windows."""
    # Path.expanduser raises for "~nobody", which is then just a name.
    return folder / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111


def read_file(path: Path, named_by: Origin | None, mistakes: Mistakes) -> Node:
    origin = Origin(str(path), path.absolute().parent)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        what = f'"{path}"' if named_by else "this file"
        mistakes.stop(named_by or origin, f"cannot read {what}: {error.strerror}")
    if len(content) > MAX_FILE_BYTES:
        mistakes.stop(origin, f"a pipeline file may be at most {MAX_FILE_BYTES // 2**20} MiB")
    text = _decode(content, origin, mistakes)
    try:
        document = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        mistakes.stop(replace(origin, line=error.lineno), _explain(error, text))
    except RecursionError:
        mistakes.stop(origin, TOO_DEEP)
    except ValueError:
        mistakes.stop(origin, "a number has too many digits")
    if _is_deeper(document, MAX_DEPTH):
        mistakes.stop(origin, TOO_DEEP)
    return to_node(document, origin, key_lines(text))


def _decode(content: bytes, origin: Origin, mistakes: Mistakes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        mistakes.stop(origin, "this is UTF-16 or not text at all; save the pipeline as UTF-8")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        mistakes.stop(replace(origin, line=line), "this is not UTF-8; save the file as UTF-8")


def _explain(error: tomli.TOMLDecodeError, text: str) -> str:
    if re.search("\r(?!\n)", text):
        return "a line ends in a bare carriage return; save the file with LF or CRLF line ends"
    problem = f"not valid TOML ({error.msg})"
    if error.msg.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return f"{problem}; a key or table may be written only once"
    line = text.split("\n")[error.lineno - 1][:1000]
    for pattern, fix in _CAUSES:
        if re.search(pattern, line):
            return f"{problem}; {fix}"
    return problem


def _is_deeper(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_is_deeper(item, depth - 1) for item in items)
