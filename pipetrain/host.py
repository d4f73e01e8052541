"""Finds plugins through entry points, and imports each only when its namespace is asked for."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pluggy

from pipetrain import hookspecs
from pipetrain.api.errors import suggest

CORE = "core"
_HOOKS = [f"pipetrain_{stage}" for stage in hookspecs.STAGES]

Factory = Callable[..., Any]


@dataclass(frozen=True)
class Plugin:
    namespace: str
    distribution: str
    version: str
    factories: Mapping[str, Mapping[str, Factory]] = field(default_factory=dict)
    """By stage, then by the name that a pipeline's `use` takes."""
    problem: str | None = None

    @property
    def origin(self) -> str:
        return f"{self.distribution} {self.version}"

    @property
    def complaint(self) -> str:
        return f'the plugin "{self.namespace}" ({self.origin}) is broken: {self.problem}'


class Host:
    def __init__(self) -> None:
        self._claims: dict[str, list[metadata.EntryPoint]] = defaultdict(list)
        for entry in metadata.entry_points(group="pipetrain"):
            self._claims[entry.name].append(entry)
        self._loaded: dict[str, list[Plugin]] = {}

    @property
    def namespaces(self) -> list[str]:
        return sorted(self._claims, key=lambda name: (name != CORE, name))

    @property
    def builtin_namespaces(self) -> list[str]:
        return [name for name in self.namespaces if any(map(_is_ours, self._claims[name]))]

    def plugin(self, namespace: str) -> Plugin:
        return self.claimants(namespace)[0]

    def claimants(self, namespace: str) -> list[Plugin]:
        """Every plugin that claims the namespace, with the one that holds it first."""
        if namespace not in self._loaded:
            entries = sorted(self._claims[namespace], key=lambda entry: not _is_ours(entry))
            rivals = " and ".join(sorted(_distribution(entry)[0] for entry in entries))
            clash = f'{rivals} both claim the namespace "{namespace}"; uninstall one'
            self._loaded[namespace] = [
                _load(entry)
                if len(entries) == 1 or _is_ours(entry)
                else Plugin(namespace, *_distribution(entry), problem=clash)
                for entry in entries
            ]
        return self._loaded[namespace]


def _distribution(entry: metadata.EntryPoint) -> tuple[str, str]:
    assert entry.dist is not None
    return entry.dist.name, entry.dist.version


def _is_ours(entry: metadata.EntryPoint) -> bool:
    return _distribution(entry)[0] == "pipetrain"


def _load(entry: metadata.EntryPoint) -> Plugin:
    try:
        factories = factories_of(entry.load(), entry.name)
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {error}{_place(error, entry.module)}"
        return Plugin(entry.name, *_distribution(entry), problem=problem)
    return Plugin(entry.name, *_distribution(entry), factories)


def _place(error: BaseException, module: str) -> str:
    """The last line of the plugin's own code that the error passed through."""
    package = module.partition(".")[0]
    places = [
        f" (at {frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    return places[-1] if places else ""


def factories_of(module: object, namespace: str) -> dict[str, dict[str, Factory]]:
    """Call a plugin's hooks. It has a manager to itself, so its faults stay its own."""
    manager = pluggy.PluginManager("pipetrain")
    manager.add_hookspecs(hookspecs)
    manager.register(module, namespace)
    for name in dir(module):
        marked = manager.parse_hookimpl_opts(module, name)
        hook = marked and (marked.get("specname") or name)
        if marked and hook not in _HOOKS:
            raise TypeError(f"{hook} is not a hook; {suggest(str(hook), _HOOKS)}")
        if name in _HOOKS and not marked:
            raise TypeError(f"{name} lacks the decorator @pipetrain.hookimpl")

    prefix = "" if namespace == CORE else f"{namespace}."
    found: dict[str, dict[str, Factory]] = {stage: {} for stage in hookspecs.STAGES}
    for stage, hook in zip(hookspecs.STAGES, _HOOKS, strict=True):
        # Called one by one, since pluggy would pass over a hook that forgot its `return`.
        for implementation in getattr(manager.hook, hook).get_hookimpls():
            offered = implementation.function()
            if not isinstance(offered, Mapping) or not all(
                isinstance(name, str) and callable(factory) for name, factory in offered.items()
            ):
                raise TypeError(f"{hook} must return {{name: factory}}, not {offered!r:.80}")
            found[stage] |= {prefix + name: factory for name, factory in offered.items()}
    return found


def unmet(origins: Iterable[str]) -> Iterator[str]:
    """How what is installed differs from the `Plugin.origin`s that a run recorded."""
    for origin in dict.fromkeys(origins):
        distribution, _, version = origin.rpartition(" ")
        try:
            installed = metadata.version(distribution)
        except metadata.PackageNotFoundError:
            yield f"The run was made with {origin}, which is not installed."
        else:
            if installed != version:
                yield f"The run was made with {origin}, and {installed} is installed."
