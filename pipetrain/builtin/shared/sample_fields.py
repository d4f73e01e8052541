"""A dataset's `sample_fields`, for sources where a field costs a read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


class LazyFields(Mapping[str, Any]):
    """It lists the fields that the audit should look at, and reads any that is asked for."""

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
