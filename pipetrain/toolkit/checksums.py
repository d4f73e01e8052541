"""Checksums of files, by which a damaged cache is noticed."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipetrain.toolkit.files import file_stamp
from pipetrain.toolkit.terminal import escape_controls

# Reading this much takes a fraction of a second.
_ALWAYS_READ_BYTES = 1 << 30
_BYTES_AT_ONCE = 1 << 20


def checksum(file: Path) -> str:
    import xxhash

    digest = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(_BYTES_AT_ONCE):
            digest.update(block)
    return digest.hexdigest()


def store_checksum(file: Path) -> None:
    """Call it once a cache's file is written, for `is_intact`."""
    _beside(file, "checksum").write_text(checksum(file))


def is_intact(file: Path, check: Callable[[], bool] | None = None) -> bool:
    """Whether a cache's file has its stored checksum, or passes `check` if that is given.

    A file over 1 GiB is read only if it has been written to since it last passed.
    """
    passed = _beside(file, "passed")
    try:
        stamp, is_large = file_stamp(file), file.stat().st_size > _ALWAYS_READ_BYTES
        if is_large and passed.exists() and passed.read_bytes() == stamp:
            return True
        if check is None:
            is_sound = _beside(file, "checksum").read_bytes() == checksum(file).encode()
        else:
            is_sound = check()
    except OSError:
        return False
    if not is_sound:
        print(
            escape_controls(f"The cache {file} is damaged, so it is made again."), file=sys.stderr
        )
    elif is_large:
        with suppress(OSError):
            passed.write_bytes(stamp)
    return is_sound


def _beside(file: Path, ending: str) -> Path:
    return file.with_name(f"{file.name}.{ending}")
