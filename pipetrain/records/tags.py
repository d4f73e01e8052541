"""A user's tags and note on a run or a sweep, in `marks.json`.

They lie beside the record and not in it, so that they can change while the run is writing.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from pipetrain.api.errors import InputError
from pipetrain.records.paths import TAGS_FILE, TAGS_LOCK_FILE
from pipetrain.toolkit import atomic_write
from pipetrain.toolkit.disk_errors import writing

_MAX_TAG_LENGTH, _MAX_TAGS, _MAX_NOTE_LENGTH = 60, 100, 10_000


@dataclass(frozen=True)
class TagsAndNote:
    tags: list[str] = field(default_factory=list)
    note: str = ""

    def has(self, tags: Iterable[str]) -> bool:
        """Whether all of `tags` are present, in any letter case."""
        return {_normalized(tag) for tag in tags} <= set(map(_normalized, self.tags))


def read_tags(folder: Path) -> TagsAndNote:
    path = folder / TAGS_FILE
    try:
        content = json.loads(path.read_bytes())
        tags, note = content.get("tags", []), content.get("note", "")
        if not (isinstance(tags, list) and all(isinstance(text, str) for text in [*tags, note])):
            raise ValueError("tags must be a list of texts, and note a text")
    except (FileNotFoundError, NotADirectoryError):
        return TagsAndNote()
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}); fix it or delete it") from None
    return TagsAndNote(tags, note)


def change_tags(
    folder: Path, add: Iterable[str] = (), remove: Iterable[str] = (), note: str | None = None
) -> TagsAndNote:
    """A `note` replaces the one before."""
    added = [_validated(tag) for tag in add]
    if note is not None and len(note) > _MAX_NOTE_LENGTH:
        raise InputError(f"a note may have {_MAX_NOTE_LENGTH:,} characters, not {len(note):,}")
    try:
        with writing(folder), FileLock(folder / TAGS_LOCK_FILE, timeout=10):
            old, removed = read_tags(folder), set(map(_normalized, remove))
            tags: dict[str, str] = {}
            for tag in (*old.tags, *added):
                if _normalized(tag) not in removed:
                    tags.setdefault(_normalized(tag), tag)
            if len(tags) > _MAX_TAGS:
                raise InputError(f"{folder} would have over {_MAX_TAGS} tags")
            new = TagsAndNote(list(tags.values()), old.note if note is None else note.strip())
            with atomic_write(folder / TAGS_FILE) as file:
                file.write(json.dumps({"tags": new.tags, "note": new.note}, indent=1).encode())
    except Timeout:
        raise InputError(f"another process is changing {folder / TAGS_FILE}; try again") from None
    return new


def _validated(tag: str) -> str:
    tag = tag.strip()
    if not 0 < len(tag) <= _MAX_TAG_LENGTH or not tag.isprintable() or "," in tag:
        raise InputError(
            f"{tag[:80]!r} cannot be a tag, which is one line of 1 to {_MAX_TAG_LENGTH} characters "
            "without a comma; give several tags one by one"
        )
    return tag


def _normalized(tag: str) -> str:
    return tag.strip().casefold()
