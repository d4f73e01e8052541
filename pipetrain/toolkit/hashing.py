"""64-bit hashes of samples. Runs store them, so the result for a given value never changes."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_VALUES_PER_BLOCK = 2**18


def hash_rows(values: Any) -> NDArray[np.uint64]:
    """One hash for each row of an array or CPU tensor, or for each of a list of texts.

    Floats count at float32's precision, so a file that was saved again keeps its hashes.
    """
    import numpy as np

    if isinstance(values, list | tuple) and values and isinstance(values[0], str):
        return _hash_texts(values)  # NumPy would pad each to the length of the longest.
    array = np.asarray(values)
    if array.dtype.kind in "OUST":
        return _hash_texts(array.tolist())
    hashes = np.empty(len(array), np.uint64)
    step = max(_VALUES_PER_BLOCK * len(array) // max(array.size, 1), 1)
    for start in range(0, len(array), step):
        words = _as_words(array[start : start + step])
        # A sum of words times odd constants is a universal hash, and one quick product in NumPy.
        factors = mix64(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        hashes[start : start + step] = mix64(words.astype(np.uint64) @ factors)
    return hashes


def mix64(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, after which every output bit depends on every input bit."""
    import numpy as np

    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers ^= numbers >> np.uint64(shift)
        numbers *= np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def _as_words(rows: NDArray[Any]) -> NDArray[np.uint32]:
    import numpy as np

    if rows.dtype.kind == "f":
        with np.errstate(over="ignore"):
            rows = rows.astype("<f4") + np.float32(0)  # Adding 0 turns -0 into 0.
        rows[np.isnan(rows)] = np.nan
    elif rows.dtype.kind in "iumM" and rows.dtype != np.uint8:
        rows = rows.astype("<i8")
    raw = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    if raw.shape[1] % 4:
        raw = np.pad(raw, ((0, 0), (0, -raw.shape[1] % 4)))
    return raw.view("<u4")


def _hash_texts(texts: Any) -> NDArray[np.uint64]:
    import numpy as np

    def digest(text: object) -> bytes:
        data = text if isinstance(text, bytes) else str(text).encode(errors="backslashreplace")
        return hashlib.blake2b(data, digest_size=8).digest()

    return np.frombuffer(b"".join(map(digest, texts)), "<u8").copy()
