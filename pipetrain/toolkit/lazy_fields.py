"""A dataset's `sample_fields`, for sources where reading a field is slow."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


class LazyFields(Mapping[str, Any]):
    """Reads each field on first use, with `read(name)`.

    It lists only the `known` fields and the `listed` names, which are those that `[split]` looks
    at by default. Any other field that `read` can give may still be asked for by name.
    """

    def __init__(
        self,
        read: Callable[[str], Any],
        listed: Iterable[str] = (),
        known: Mapping[str, Any] | None = None,
    ) -> None:
        self._read, self._values = read, dict(known or {})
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
