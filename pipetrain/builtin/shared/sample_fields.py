"""A dataset's `sample_fields`, for sources where a field costs a read."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


def with_originals(
    fields: Mapping[str, Any], files: Sequence[str], classes: Sequence[object] | None = None
) -> Mapping[str, Any]:
    """Adds `copy_of` for a Roboflow export, where a photo's copies are NAME_jpg.rf.HASH.jpg.

    In a folder for each class, different photos may have had one name, so give their `classes`.
    """
    found = [_ROBOFLOW_NAME.search(file) if ".rf." in file else None for file in files]
    if not any(found):
        return fields
    pairs = zip(found, [""] * len(files) if classes is None else classes, strict=True)
    originals = [name and f"{label}/{name[1]}" for name, label in pairs]
    return LazyFields(fields.__getitem__, fields, {"copy_of": originals})
