"""Finds the factory that a `use` names."""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from textwrap import indent
from types import ModuleType
from typing import Any, NamedTuple

from pipetrain.api.errors import InputError, suggest
from pipetrain.hookspecs import STAGES
from pipetrain.host import CORE, Host
from pipetrain.pipeline import local_code
from pipetrain.pipeline.read import named_file
from pipetrain.pipeline.tree import LIVE, Live, Node

_FORMS = '"mlp", "vision.flip", "./net.py:Net" or "torch.optim:Adafactor"'


class FoundFactory(NamedTuple):
    """The factory that a `use` names."""

    factory: Callable[..., Any]
    use: str
    """The `use` as the resolved pipeline writes it."""
    stage: str | None


class FactoryFinder:
    """Finds factories in plugins, modules and local files, and notes which were used."""

    def __init__(self, folder: Path) -> None:
        self.code = local_code.LocalCode(folder)
        self.plugins: dict[str, str] = {}
        self._host = Host()

    def find(self, use: Node, stages: Collection[str]) -> FoundFactory:
        """The factory must be of one of `stages`, or of any if that is empty. Raises InputError."""
        found = self._find(use, stages)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(found.factory, torch.nn.Module):
            raise InputError(
                f'"{use.value}" is a {type(found.factory).__name__} that is already built; name '
                "its class, or a function that builds and returns it"
            )
        return found

    def _find(self, use: Node, stages: Collection[str]) -> FoundFactory:
        stage = next(iter(stages), None)
        name = use.value
        if isinstance(name, Live) and _is_factory(name.object):
            return FoundFactory(name.object, str(name), stage)
        if not isinstance(name, str) or not name:
            raise InputError(f"must name a component, as in {_FORMS}")
        if not name.isprintable():
            raise InputError("holds a control character; put backslashes in single quotes")
        if name.startswith(LIVE):
            raise InputError(
                f"this was a Python object ({name.removeprefix(LIVE).strip()}), which no file can "
                "hold; pass the object again in `overrides` from Python"
            )
        if name.endswith(".py"):
            raise InputError(f'add the class or function to use, as in "{name}:Net"')
        if ":" not in name:
            return self._from_plugin(name, stages or STAGES)
        source, _, attribute = name.rpartition(":")
        if source.endswith(".py"):
            module, copy = self._import_file(source, use.origin.folder)
            name = f"./{copy}:{attribute}"
        else:
            module = self._import_module(source)
        return FoundFactory(_attribute(module, attribute, source), name, stage)

    def _from_plugin(self, name: str, stages: Collection[str]) -> FoundFactory:
        name = name.removeprefix(f"{CORE}.")
        namespace = name.partition(".")[0] if "." in name.strip(".") else CORE
        if namespace not in self._host.namespaces:
            raise InputError(self._no_plugin(name, namespace))
        plugin = self._host.plugin(namespace)
        if plugin.problem:
            raise InputError(plugin.error_message)
        offering = [stage for stage in STAGES if name in plugin.factories[stage]]
        fitting = [stage for stage in offering if stage in stages]
        if len(fitting) > 1:
            raise InputError(
                f'"{name}" is among both the {" and the ".join(fitting)}; '
                "the option's annotation must say which it takes"
            )
        if not fitting:
            kind = "components" if len(stages) == len(STAGES) else " or ".join(stages)
            if offering:
                raise InputError(f'"{name}" is one of the {offering[0]}, not of the {kind}')
            hint = suggest(name, self._names(namespace, stages))
            raise InputError(f'"{name}" is not among the {kind}; {hint}')
        self.plugins[namespace] = plugin.origin
        return FoundFactory(plugin.factories[fitting[0]][name], name, fitting[0])

    def _names(self, namespace: str, stages: Collection[str]) -> list[str]:
        namespaces = self._host.builtin_namespaces if namespace == CORE else [namespace]
        offered = [plugin.factories for plugin in map(self._host.plugin, namespaces)]
        return [
            name for by_stage in offered for stage in stages for name in by_stage.get(stage, ())
        ]

    def _no_plugin(self, name: str, namespace: str) -> str:
        problem = f'no installed plugin has the namespace "{namespace}"'
        module, _, attribute = name.rpartition(".")
        if namespace in _distributions():
            return f'{problem}; to import it from Python, write "{module}:{attribute}"'
        hint = suggest(namespace, self._host.namespaces)
        return f"{problem}; install the distribution that provides it, or {hint}"

    def _import_file(self, source: str, folder: Path) -> tuple[ModuleType, str]:
        file = named_file(folder, source)
        try:
            file.open("rb").close()
        except OSError as error:
            near = [sibling.name for sibling in folder.glob("*.py")]
            hint = f"; {suggest(file.name, near)}" if near else ""
            raise InputError(f"cannot read {file}: {error.strerror}{hint}") from None
        with _importing(source):
            return self.code.load(file)

    def _import_module(self, source: str) -> ModuleType:
        if not all(part.isidentifier() for part in source.split(".")):
            raise InputError(f'"{source}" is neither a module nor a .py file; write like {_FORMS}')
        with _importing(source), local_code.without_arguments(source):
            module = importlib.import_module(source)
        package = source.partition(".")[0]
        for distribution in _distributions().get(package, [])[:1]:
            self.plugins[package] = f"{distribution} {metadata.version(distribution)}"
        return module


_distributions = functools.cache(metadata.packages_distributions)


def _is_factory(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | functools.partial)


def _attribute(module: ModuleType, dotted: str, source: str) -> Callable[..., Any]:
    found: Any = module
    for name in dotted.split("."):
        if not hasattr(found, name):
            known = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
            raise InputError(f'{source} has no "{name}"; {suggest(name, known)}')
        found = getattr(found, name)
    if not callable(found):
        raise InputError(f'"{dotted}" in {source} is not a class or a function')
    return found  # type: ignore[no-any-return]


@contextmanager
def _importing(source: str) -> Iterator[None]:
    """Turn a failed import into an InputError, with only the user's part of the traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(
                f'there is no module "{error.name}"; install it, or name a file as in '
                f'"./{source.rpartition(".")[2]}.py:NAME"'
            ) from None
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            frame for frame in report.stack if not _is_import_machinery(frame.filename)
        ]
        details = indent("".join(report.format()).rstrip(), "    ")
        if isinstance(error, SystemExit):
            details += (
                "\n    If it parses arguments or starts its work when it is imported, move that "
                'under `if __name__ == "__main__":`, and give the component parameters instead.'
            )
        raise InputError(f"importing {source} failed:\n{details}") from None


def _is_import_machinery(filename: str) -> bool:
    machinery = (__file__, local_code.__file__, importlib.__file__)
    return filename in machinery or filename.startswith("<frozen ")
