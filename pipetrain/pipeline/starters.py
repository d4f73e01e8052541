"""For `init`: finds the starter that recognises the user's data, and writes its pipeline."""

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from textwrap import wrap
from typing import Any

import tomli
import tomli_w

from pipetrain.api.errors import InputError, choices, suggest
from pipetrain.host import Factory, Host
from pipetrain.pipeline.docstrings import summary_of
from pipetrain.pipeline.load import load_data_table
from pipetrain.pipeline.tree import as_toml_value

Tables = Mapping[str, Any]

# A starter gives a comment as the key "#" of a table.
_COMMENT = re.compile(r'^"#" = .*$', re.MULTILINE)


def installed_starters() -> dict[str, Factory]:
    host = Host()
    return {
        kind: starter
        for name in host.namespaces
        for kind, starter in host.plugin(name).starters.items()
    }


def starter_text(
    folder: Path,
    data: Path | None,
    kind: str | None,
    target: str | None,
    settings: Sequence[str] = (),
) -> tuple[str, str, *tuple[str, ...]]:
    """The kind that fits best, its pipeline for a file in `folder`, and the others that fit.

    `settings` are `--set` strings, for the keys of [data].
    """
    starters = installed_starters()
    if kind is not None and kind not in starters:
        host, namespace = Host(), kind.partition(".")[0]
        if namespace in host.namespaces and host.plugin(namespace).problem:
            raise InputError(host.plugin(namespace).error_message)
        raise InputError(f'--kind "{kind}" is not installed; {suggest(kind, starters)}')
    if data is not None and not data.exists():
        raise InputError(f"--data {data} does not exist")
    found: dict[str, Tables | InputError] = {}
    broken = []
    for name in [kind] if kind else starters:
        try:
            if (tables := _call_starter(starters[name], data, target, settings)) is not None:
                found[name] = _in_toml_values(None if data is None else folder, tables)
        except InputError as error:  # The data is of this kind, and something is wrong with it.
            found[name] = error
        except Exception as error:  # One broken starter must not stop the others.
            broken.append(f'the starter "{name}" failed: {type(error).__name__}: {error}')
    if not found and broken:
        raise InputError("\n".join(broken))
    if not found and kind:
        raise InputError(f"{data} does not hold what {kind} takes. {summary_of(starters[kind])}")
    if not found:
        known = "".join(f"\n  {name}: {summary_of(starter)}" for name, starter in starters.items())
        raise InputError(
            f"{data} holds no kind of data that is known here. Boxes and text need a plugin. "
            f"The installed kinds are:{known}"
        )
    priorities = {name: _priority(tables) for name, tables in found.items()}
    kind, *tied = (name for name in found if priorities[name] == max(priorities.values()))
    # Starters that read the same files raise the same error.
    others = [found[name] for name in tied]
    if any(not isinstance(other, InputError) or str(other) != str(found[kind]) for other in others):
        raise InputError(f"{data} fits several kinds; with --kind, {choices(found)}")
    if isinstance(tables := found.pop(kind), InputError):
        raise tables
    if target is not None and not _contains(tables, target):
        # The starter may have used the target in another form, as when it splits a list of columns.
        without = None
        with suppress(Exception):
            without = _in_toml_values(
                None if data is None else folder,
                _call_starter(starters[kind], data, None, settings),
            )
        if without == tables:
            raise InputError(f"{kind} takes no --target")
    tables = {key: value for key, value in tables.items() if key != "priority"}
    text = _COMMENT.sub(lambda line: _as_comment(tomli.loads(line[0])["#"]), tomli_w.dumps(tables))
    return kind, f"{_as_comment(inspect.getdoc(starters[kind]) or kind)}\n\n{text}", *found


def _call_starter(
    starter: Factory, path: Path | None, target: str | None, settings: Sequence[str]
) -> Any:
    """The starter's pipeline with these `--set`s in it, or None if it does not know the data."""
    takes_options = "options" in inspect.signature(starter).parameters

    def call(path: Path | None, options: Mapping[str, Any]) -> Any:
        return starter(path, target, options=options) if takes_options else starter(path, target)

    try:
        options = _data_options(call(None, {}), settings) if settings else {}
    except InputError:
        # The options are at fault only if the data is of this starter's kind.
        with suppress(InputError):
            if call(path, {}) is None:
                return None
        raise
    try:
        tables = call(path, options)
    except InputError as error:
        names_key = error.option not in (None, "target") or " = " in str(error)
        if not (takes_options and names_key):
            raise
        key = "KEY" if error.option in (None, "target") else error.option
        hint = f"init takes a key of [data] as --set data.{key}=VALUE"
        raise InputError(f"{error}\n{hint}", option=error.option) from None
    if tables is None or takes_options or not options:
        return tables
    return {**tables, "data": {**tables["data"], **options}}


def _data_options(blank: Mapping[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    """The checked and typed `--set` options. `blank` is the starter's pipeline for no data."""
    names = []
    for setting in settings:
        table, _, key = setting.partition("=")[0].strip().partition(".")
        if table != "data" or key in ("", "use", "path", "target"):
            raise InputError(
                f"--set {setting}: init takes only the options of the data, as in "
                "data.encoding=cp1252; change the rest in the file that it writes"
            )
        names.append(key.partition(".")[0])
    data = {key: value for key, value in blank["data"].items() if key != "#"}
    options = load_data_table(data, settings).options
    return {name: _relative_if_inside(options[name]) for name in names}


def _relative_if_inside(value: Any) -> Any:
    """A path below the working directory is written relative to the pipeline, as --data is."""
    is_near = isinstance(value, Path) and value.is_relative_to(Path.cwd())
    return value.relative_to(Path.cwd()) if is_near else value


def _priority(found: Tables | InputError) -> float:
    """A starter that asks for a key has recognised the data, which beats a plain match."""
    if isinstance(found, InputError):
        return 0 if found.option is None else 0.5
    return float(found.get("priority", 0))


def _as_comment(text: str) -> str:
    # A column's name may hold control characters, which TOML forbids in a comment.
    lines = (re.sub(r"[\x00-\x1f\x7f]", " ", line) for line in text.split("\n"))
    wrapped = (part for line in lines for part in wrap(line, 98) or [""])
    return "\n".join(f"# {line}".rstrip() for line in wrapped)


def _contains(value: Any, text: str) -> bool:
    if isinstance(value, dict):
        return any(_contains(item, text) for key, item in value.items() if key != "use")
    return (
        any(_contains(item, text) for item in value) if isinstance(value, list) else value == text
    )


def _in_toml_values(folder: Path | None, tables: Any) -> Tables:
    if not isinstance(tables, Mapping):
        raise TypeError(f"it must return a dict or None, not {tables!r:.80}")
    if (written := as_toml_value(_with_paths_from(folder, tables))) is None:
        raise TypeError("its pipeline has a value that TOML cannot hold")
    return dict(written)


def _with_paths_from(folder: Path | None, value: Any) -> Any:
    """A pipeline's paths are relative to its file. A key whose value is None is left out."""
    if isinstance(value, Mapping):
        return {
            key: _with_paths_from(folder, item) for key, item in value.items() if item is not None
        }
    if isinstance(value, list | tuple):
        return [_with_paths_from(folder, item) for item in value]
    if not isinstance(value, Path):
        return value
    if folder is not None and not value.is_absolute():
        value = value.resolve()
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            value = Path(os.path.relpath(value, folder.resolve()))
    # A pipeline would take a leading ~ for the home folder.
    return f"./{value.as_posix()}" if str(value).startswith("~") else value.as_posix()
