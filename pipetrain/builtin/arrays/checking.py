"""One pass over an array, which finds values that are not numbers and gives its fingerprint."""

import hashlib
from pathlib import Path

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.arrays.files import Reader, Stored
from pipetrain.builtin.caching import locked_cache, progress_bar, stamp

_BYTES_AT_ONCE = 2**25


def checked(stored: Stored, read: Reader) -> str:
    digest, count = hashlib.sha256(f"{stored.dtype} {stored.shape}".encode()), stored.shape[0]
    step = max(_BYTES_AT_ONCE * count // stored.nbytes, 1)
    with progress_bar(f"Checking {stored.name}", count) as advance:
        for start in range(0, count, step):
            rows = np.ascontiguousarray(read(slice(start, start + step)))
            if rows.dtype.kind == "f":
                _require_finite(stored, rows.reshape(len(rows), -1), start)
            digest.update(rows.data)
            advance(len(rows))
    return digest.hexdigest()


def checked_once(stored: Stored, read: Reader, cache: Path | None) -> str:
    """For arrays that take long to read: the answer is kept until their file changes."""
    with locked_cache(cache, stored.file, stored.name, "checked") as folder:
        memo, current = folder / "fingerprint", stamp(stored.file).hex()
        # The stamp is written last, so a torn memo matches nothing.
        answer, _, stamped = (memo.read_text() if memo.exists() else "").partition(" ")
        if stamped != current:
            answer = checked(stored, read)
            memo.write_text(f"{answer} {current}")
    return answer


def _require_finite(stored: Stored, rows: np.ndarray, start: int) -> None:
    with np.errstate(over="ignore"):
        finite = np.isfinite(rows.astype(np.float32, copy=False))
    if not finite.all():
        row, column = np.argwhere(~finite)[0]
        raise InputError(
            f"{stored} has {rows[row, column]} in row {start + row} (counting from 0), which is "
            "not a finite float32; fill in or remove such values",
            option="path",
        )
