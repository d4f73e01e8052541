"""The manifest of a folder: the files that pipetrain wrote there, as opposed to the user's.

Each line is a JSON pair of a name and a checksum. Lines are only added, and before their file is in
place, so neither a kill nor a second process can leave a file unlisted.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MANIFEST = ".pipetrain-outputs"
WHOLE_FOLDER = (".", "")
"""The entry of a folder that pipetrain made for its output."""


def read_manifest(folder: Path) -> set[tuple[str, str]]:
    entries = set()
    with suppress(OSError):
        for line in (folder / MANIFEST).read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # A kill may have cut the line short.
                name, digest = json.loads(line)
                entries.add((name, digest))
    return entries


def add_to_manifest(folder: Path, entries: Iterable[tuple[str, str]]) -> None:
    if new := set(entries) - read_manifest(folder):
        with (folder / MANIFEST).open("ab") as file:
            # The line break comes first, so that a line that was cut short spoils no other.
            file.write("".join(f"\n{json.dumps(entry)}" for entry in sorted(new)).encode())


def checksum(file: Path) -> str:
    import xxhash

    with file.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
