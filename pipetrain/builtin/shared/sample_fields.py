"""A dataset's `sample_fields`, for sources where a field costs a read."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from pipetrain.toolkit import LazyFields

_ROBOFLOW_NAME = re.compile(r"([^/]+?)\.rf\.[0-9A-Za-z]+[^/]*$")


def saved_again(entries: Iterable[Any]) -> set[int]:
    """Among some entries of the image cache, the checksums of pixels that different files have."""
    pairs = {pair for each in entries for pair in each[["pixels_checksum", "content"]].tolist()}
    counts = Counter(pixels for pixels, _ in pairs)
    return {pixels for pixels, count in counts.items() if count > 1}


def with_originals(
    fields: Mapping[str, Any],
    files: Sequence[str],
    entries: Any,
    repeated: Collection[int],
    classes: Sequence[object] | None = None,
) -> Mapping[str, Any]:
    """Adds `copy_of` for photos whose pixels are `repeated`, as after a change of their tags.

    Also for a Roboflow export, where a photo's copies are NAME_jpg.rf.HASH.jpg. In a folder for
    each class, different photos may have had one name, so give their `classes`.
    """
    found = [_ROBOFLOW_NAME.search(file) if ".rf." in file else None for file in files]
    if not (repeated or any(found)):
        return fields
    labels = [""] * len(files) if classes is None else classes
    originals = [
        f"{label}/{name[1]}" if name else str(pixels) if pixels in repeated else None
        for name, label, pixels in zip(
            found, labels, entries["pixels_checksum"].tolist(), strict=True
        )
    ]
    return LazyFields(fields.__getitem__, fields, {"copy_of": originals})
