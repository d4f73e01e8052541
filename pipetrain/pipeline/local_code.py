"""Imports the code beside a pipeline, without touching `sys.path`.

Each load makes each folder a fresh package under this module, so no pipeline sees another's
`layers.py` or an older one. The package's name spells out its folder, which lets a spawned
process import it when it unpickles a dataset.
"""

import ast
import builtins
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from operator import eq
from pathlib import Path, PurePosixPath
from types import CodeType, ModuleType
from typing import Any
from urllib.parse import unquote

__path__: list[str] = []

_COPIES = "code"
_loads = itertools.count()


class LocalCode:
    """The local files of one pipeline."""

    def __init__(self, home: Path) -> None:
        self.files: dict[str, Path] = {}
        """By the relative path of their copies in a run's folder."""
        self._home = home.resolve()
        self._load = next(_loads)
        self._destinations: dict[Path, PurePosixPath] = {}

    def load(self, file: Path) -> tuple[ModuleType, str]:
        """The file's module, and the relative path of its copy."""
        file = file.parent.resolve() / file.name
        module = self._import(file.parent, [file.stem])
        destination = self._destination(file.parent)
        if str(destination / file.name) not in self.files:
            for source in _with_imports(file):
                self.files[str(destination / source.relative_to(file.parent).as_posix())] = source
        return module, str(destination / file.name)

    def load_copy(self, copy: str) -> ModuleType:
        """The module of one of `files`, imported as the pipeline's own code would import it."""
        file = self.files[copy]
        roots = [folder for folder in self._destinations if file.is_relative_to(folder)]
        root = max(roots, key=lambda folder: len(folder.parts))
        is_package = file.name == "__init__.py" and file.parent != root
        stem = file.parent if is_package else file.with_suffix("")
        return self._import(root, stem.relative_to(root).parts)

    def copy_of(self, module: str) -> str | None:
        """The key in `files` of a module's source, even if its folder has since moved."""
        if not module.startswith(f"{__name__}."):
            return None
        stem = _locate(module)[1]
        sources = [stem.with_name(f"{stem.name}.py"), stem / "__init__.py"]
        # Copies keep their places relative to each other, so the longest common suffix wins.
        shared = {
            copy: sum(itertools.takewhile(bool, map(eq, file.parts[::-1], source.parts[::-1])))
            for copy, file in self.files.items()
            for source in sources
            if file.name == source.name
        }
        return max(shared, key=lambda copy: (shared[copy], -copy.count("/")), default=None)

    def _import(self, root: Path, parts: Sequence[str]) -> ModuleType:
        names = [part.replace("%", "%25").replace(".", "%2E") for part in parts]
        package = f"{__name__}.{os.fsencode(root).hex()}_{self._load}"
        return importlib.import_module(".".join([package, *names]))

    def _destination(self, folder: Path) -> PurePosixPath:
        """Where in a run's folder a folder's files are copied. Files in code/ keep their paths."""
        if folder not in self._destinations:
            inside = folder.is_relative_to(self._home)
            parts = folder.relative_to(self._home).parts if inside else (f"_{folder.name}",)
            destination = PurePosixPath(_COPIES, *(parts[1:] if parts[:1] == (_COPIES,) else parts))
            if destination in self._destinations.values():
                destination /= f"_{len(self._destinations)}"
            self._destinations[folder] = destination
        return self._destinations[folder]


@contextmanager
def without_arguments(script: str) -> Iterator[None]:
    """Code that parses its command line on import gets its defaults, and not pipetrain's flags.

    If the program is the user's own script, the arguments may be meant for that code, and stay.
    """
    outer, program = sys.argv, Path(sys.argv[0] if sys.argv else "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(program.parts)
    if program.suffix != ".py" or is_installed or program.parent.name == "pipetrain":
        sys.argv = [script]
    try:
        yield
    finally:
        sys.argv = outer


def _locate(module: str) -> tuple[Path, Path]:
    """The folder that a local module's name spells out, and its own path without a suffix."""
    token, *parts = module.removeprefix(f"{__name__}.").split(".")
    root = Path(os.fsdecode(bytes.fromhex(token.partition("_")[0])))
    return root, root.joinpath(*map(unquote, parts))


def _source_of(stem: Path) -> Path | None:
    candidates = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
    return next((file for file in candidates if file.is_file()), None)


def _is_sibling(name: str, root: Path, importer: Path) -> bool:
    """Whether `import name` means a file or folder in `root`."""
    if name in sys.stdlib_module_names or name == "pipetrain":
        return False
    source = _source_of(root / name)
    if source is not None and (source != importer or source.name == "__init__.py"):
        return True
    # A plain folder such as data/ or wandb/ must not hide an installed package.
    return (root / name).is_dir() and importlib.util.find_spec(name) is None


def _with_imports(file: Path) -> list[Path]:
    """The file, and every file in its folder that it imports, directly or not."""
    found = [file]
    for importer in found:
        for stem in _imported_stems(importer, file.parent):
            source = _source_of(stem)
            if source and source not in found and source.is_relative_to(file.parent):
                found.append(source)
    return found


def _imported_stems(importer: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(importer.read_bytes(), importer)):
        if isinstance(node, ast.Import):
            level, names = 0, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            level, names = node.level, [prefix + alias.name for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            if level or _is_sibling(parts[0], root, importer):
                start = importer.parents[level - 1] if level else root
                yield from (start.joinpath(*parts[: end + 1]) for end in range(len(parts)))


class _Loader(SourceFileLoader):
    """Runs a local file so that its imports of the files beside it stay in its own package."""

    def __init__(self, name: str, file: Path, package: str, root: Path) -> None:
        super().__init__(name, str(file))
        self._package, self._root = package, root

    def get_code(self, fullname: str) -> CodeType:
        # Never from __pycache__, which misses an edit of the same size within a second.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        with without_arguments(self.path):
            super().exec_module(module)

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """The `import` statement of local code, which finds its siblings in their own package."""
        top = name.partition(".")[0]
        if level or not _is_sibling(top, self._root, Path(self.path)):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]


class _Finder:
    """Finds local files by their generated module names, as a spawned worker must to unpickle."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        root, stem = _locate(name)
        if stem != root and (source := _source_of(stem)):
            package = ".".join(name.split(".")[: __name__.count(".") + 2])
            loader = _Loader(name, source, package, root)
            return importlib.util.spec_from_file_location(name, source, loader=loader)
        return ModuleSpec(name, None, is_package=True) if stem.is_dir() else None


sys.meta_path.insert(0, _Finder())
