"""Asks the plugins' starters which of them knows some data, and writes its pipeline as TOML."""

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
from pipetrain.pipeline.starter_options import call_starter
from pipetrain.pipeline.tree import as_toml_value

Tables = Mapping[str, Any]

# A starter gives a comment as the key "#" of a table.
_COMMENT = re.compile(r'^"#" = .*$', re.MULTILINE)


def installed_starters() -> dict[str, Factory]:
    host = Host()
    return {kind: it for name in host.namespaces for kind, it in host.plugin(name).starters.items()}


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
            raise InputError(host.plugin(namespace).complaint)
        raise InputError(f'--kind "{kind}" is not installed; {suggest(kind, starters)}')
    if data is not None and not data.exists():
        raise InputError(f"--data {data} does not exist")
    found: dict[str, Tables | InputError] = {}
    broken = []
    for name in [kind] if kind else starters:
        try:
            if (tables := call_starter(starters[name], data, target, settings)) is not None:
                found[name] = _in_toml_values(None if data is None else folder, tables)
        except InputError as error:  # The data is of this kind, and something is wrong with it.
            found[name] = error
        except Exception as error:  # It must not keep the other starters from the data.
            broken.append(f'the starter "{name}" failed: {type(error).__name__}: {error}')
    if not found and broken:
        raise InputError("\n".join(broken))
    if not found and kind:
        raise InputError(f"{data} does not hold what {kind} takes. {_purpose(starters[kind])}")
    if not found:
        known = "".join(f"\n  {name}: {_purpose(each)}" for name, each in starters.items())
        raise InputError(
            f"{data} holds no kind of data that is known here. Boxes and text need a plugin. "
            f"The installed kinds are:{known}"
        )
    priorities = {name: _priority(tables) for name, tables in found.items()}
    kind, *tied = (name for name in found if priorities[name] == max(priorities.values()))
    # Starters that read the same files raise the same error.
    if any(
        not isinstance(found[it], InputError) or str(found[it]) != str(found[kind]) for it in tied
    ):
        raise InputError(f"{data} fits several kinds; with --kind, {choices(found)}")
    if isinstance(tables := found.pop(kind), InputError):
        raise tables
    if target is not None and not _holds(tables, target):
        # It may have used the target in another form, as when it splits a list of columns.
        without = None
        with suppress(Exception):
            without = _in_toml_values(
                None if data is None else folder, call_starter(starters[kind], data, None, settings)
            )
        if without == tables:
            raise InputError(f"{kind} takes no --target")
    tables = {key: value for key, value in tables.items() if key != "priority"}
    text = _COMMENT.sub(lambda line: _as_comment(tomli.loads(line[0])["#"]), tomli_w.dumps(tables))
    return kind, f"{_as_comment(inspect.getdoc(starters[kind]) or kind)}\n\n{text}", *found


def _priority(found: Tables | InputError) -> float:
    """A starter that asks for a key has recognised the data, which counts for more than a fit."""
    if isinstance(found, InputError):
        return 0 if found.option is None else 0.5
    return float(found.get("priority", 0))


def _as_comment(text: str) -> str:
    # A column's name may hold control characters, which TOML forbids in a comment.
    lines = (re.sub(r"[\x00-\x1f\x7f]", " ", line) for line in text.split("\n"))
    wrapped = (part for line in lines for part in wrap(line, 98) or [""])
    return "\n".join(f"# {line}".rstrip() for line in wrapped)


def _purpose(starter: Factory) -> str:
    return (inspect.getdoc(starter) or "").partition("\n")[0]


def _holds(value: Any, text: str) -> bool:
    if isinstance(value, dict):
        return any(_holds(each, text) for key, each in value.items() if key != "use")
    return any(_holds(each, text) for each in value) if isinstance(value, list) else value == text


def _in_toml_values(folder: Path | None, tables: Any) -> Tables:
    if not isinstance(tables, Mapping):
        raise TypeError(f"it must return a dict or None, not {tables!r:.80}")
    if (written := as_toml_value(_with_paths_from(folder, tables))) is None:
        raise TypeError("its pipeline has a value that TOML cannot hold")
    return dict(written)


def _with_paths_from(folder: Path | None, value: Any) -> Any:
    """A pipeline's paths are relative to its file. A key whose value is None is left out."""
    if isinstance(value, Mapping):
        return {key: _with_paths_from(folder, it) for key, it in value.items() if it is not None}
    if isinstance(value, list | tuple):
        return [_with_paths_from(folder, each) for each in value]
    if not isinstance(value, Path):
        return value
    if folder is not None and not value.is_absolute():
        value = value.resolve()
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            value = Path(os.path.relpath(value, folder.resolve()))
    # A pipeline would take a leading ~ for the home folder.
    return f"./{value.as_posix()}" if str(value).startswith("~") else value.as_posix()
