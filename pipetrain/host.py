"""Finds plugins through entry points, and imports each only when its namespace is asked for."""

import ast
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import machinery, metadata, util
from pathlib import Path
from typing import Any

import pluggy

from pipetrain import hookspecs
from pipetrain.api.domain import Domain
from pipetrain.api.errors import InputError, suggest

CORE = "core"
_HOOKS = [name for name in vars(hookspecs) if name.startswith("pipetrain_")]

Factory = Callable[..., Any]


@dataclass(frozen=True)
class Plugin:
    """What one plugin offers, or the `problem` that kept it from loading."""

    namespace: str
    distribution: str
    version: str
    factories: Mapping[str, Mapping[str, Factory]] = field(default_factory=dict)
    """By stage, then by the name that a pipeline's `use` takes."""
    preprocessors: Mapping[str, str] = field(default_factory=dict)
    """Each class as `module:Class`, by the name that runs store."""
    commands: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    starters: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """By the name that `init --kind` takes."""
    domains: Mapping[str, Domain] = field(default_factory=dict)
    problem: str | None = None

    @property
    def origin(self) -> str:
        return f"{self.distribution} {self.version}"

    @property
    def error_message(self) -> str:
        return f'the plugin "{self.namespace}" ({self.origin}) is broken: {self.problem}'

    def command(self, name: str) -> Any:
        """One of `commands`, as typer runs it."""
        import typer

        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        try:
            app.command(name)(self.commands[name])
            return typer.main.get_command(app)
        except Exception as error:
            raise InputError(f'typer cannot read "{name}" of {self.origin}: {error}') from None


class Host:
    """The installed plugins, by namespace (their entry point's name). Imported on first use."""

    def __init__(self) -> None:
        self._entries: dict[str, list[metadata.EntryPoint]] = defaultdict(list)
        for entry in metadata.entry_points(group="pipetrain"):
            self._entries[entry.name].append(entry)
        self._loaded: dict[str, list[Plugin]] = {}

    @property
    def namespaces(self) -> list[str]:
        return sorted(self._entries, key=lambda name: (name != CORE, name))

    @property
    def builtin_namespaces(self) -> list[str]:
        return [name for name in self.namespaces if any(map(_is_builtin, self._entries[name]))]

    def plugin(self, namespace: str) -> Plugin:
        return self.claimants(namespace)[0]

    def claimants(self, namespace: str) -> list[Plugin]:
        """Every plugin that claims the namespace. The first plugin is the one in use."""
        if namespace not in self._loaded:
            entries = sorted(self._entries[namespace], key=lambda entry: not _is_builtin(entry))
            distributions = " and ".join(sorted(_distribution(entry)[0] for entry in entries))
            problem = f'{distributions} both claim the namespace "{namespace}"; uninstall one'
            self._loaded[namespace] = [
                _load(entry)
                if len(entries) == 1 or _is_builtin(entry)
                else Plugin(namespace, *_distribution(entry), problem=problem)
                for entry in entries
            ]
        return self._loaded[namespace]

    def commands_in_source(self, namespace: str) -> list[str | None]:
        """The commands' names as the plugin's source spells them, found without importing it.

        None stands for names that only an import can find.
        """
        source = _source(self._entries[namespace][0].module)
        if b"pipetrain_commands" not in source:
            return []
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            return [None]
        return [
            str(key.value) if isinstance(key, ast.Constant) else None
            for hook in ast.walk(tree)
            if isinstance(hook, ast.FunctionDef) and hook.name == "pipetrain_commands"
            for table in ast.walk(hook)
            if isinstance(table, ast.Dict)
            for key in table.keys
        ] or [None]


def command_conflict(command: str, plugins: Sequence[Plugin]) -> str | None:
    """A message if more than one of the plugins offers the command."""
    distributions = [plugin.distribution for plugin in plugins if command in plugin.commands]
    problem = f'{" and ".join(distributions)} both offer the command "{command}"; uninstall one'
    return problem if len(distributions) > 1 else None


def _source(module: str) -> bytes:
    """A module's source, or nothing if it has none. Not even its package is imported."""
    package, *parts = module.split(".")
    try:
        spec = util.find_spec(package)
        for part in parts:
            spec = spec and machinery.PathFinder.find_spec(part, spec.submodule_search_locations)
        return Path(spec.origin).read_bytes() if spec and spec.origin else b""
    except (ImportError, OSError, ValueError):
        return b""


def _distribution(entry: metadata.EntryPoint) -> tuple[str, str]:
    assert entry.dist is not None
    fields = entry.dist.metadata  # Each use parses the file, README and all.
    return fields["Name"], fields["Version"]


def _is_builtin(entry: metadata.EntryPoint) -> bool:
    return _distribution(entry)[0] == "pipetrain"


def _load(entry: metadata.EntryPoint) -> Plugin:
    try:
        return read_plugin(entry.load(), entry.name, *_distribution(entry))
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {error}{_error_location(error, entry.module)}"
        return Plugin(entry.name, *_distribution(entry), problem=problem)


def _error_location(error: BaseException, module: str) -> str:
    """The last line of the plugin's own code that the error passed through."""
    package = module.partition(".")[0]
    locations = [
        f" (at {frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    return locations[-1] if locations else ""


def read_plugin(module: object, namespace: str, distribution: str, version: str) -> Plugin:
    """Calls a plugin's hooks. Each plugin has its own manager, so a fault affects no other."""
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

    def call_hook(kind: str, expected: str, is_valid: Callable[[Any], bool]) -> dict[str, Any]:
        hook = f"pipetrain_{kind}"
        found: dict[str, Any] = {}
        # Not called through pluggy, which would skip a hook that forgot its `return`.
        for implementation in getattr(manager.hook, hook).get_hookimpls():
            given = implementation.function()
            if not isinstance(given, Mapping) or not all(
                isinstance(name, str) and is_valid(value) for name, value in given.items()
            ):
                raise TypeError(f"{hook} must return {{name: {expected}}}, not {given!r:.80}")
            found |= given
        return found if kind == "commands" else {prefix + name: found[name] for name in found}

    factories = {stage: call_hook(stage, "factory", callable) for stage in hookspecs.STAGES}
    paths = call_hook(
        "preprocessors", '"module:Class"', lambda path: isinstance(path, str) and ":" in path
    )
    commands = call_hook("commands", "function", callable)
    starters = call_hook("starters", "function", callable)
    domains = call_hook("domains", "Domain()", lambda value: isinstance(value, Domain))
    return Plugin(namespace, distribution, version, factories, paths, commands, starters, domains)


def version_differences(origins: Iterable[str]) -> Iterator[str]:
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
