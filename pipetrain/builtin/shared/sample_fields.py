"""A dataset's `sample_fields`, for sources where a field costs a read."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

_ROBOFLOW_NAME = re.compile(r"([^/]+?)\.rf\.[0-9A-Za-z]+[^/]*$")


class LazyFields(Mapping[str, Any]):
    """It lists the fields that `[split]` should look at, and reads any that is asked for."""

    def __init__(
        self,
        read: Callable[[str], Any],
        listed: Iterable[str] = (),
        at_hand: Mapping[str, Any] | None = None,
    ) -> None:
        self._read, self._values = read, dict(at_hand or {})
        self._names = list(dict.fromkeys([*self._values, *listed]))

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._read(name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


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
