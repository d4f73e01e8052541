"""Hashes of the local code behind the loss and the monitored metrics.

A hash covers only the definitions that the component uses, so an edit to a comment, or to a
reporter in the same file, does not discard the run's best checkpoint.
"""

import ast
import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.training.state import RunState


def loss_digests(state: RunState) -> dict[str, str]:
    """The hashes, by each component's key."""
    plan, digests = state.plan, {}
    watched = set(_watched_metrics(plan.resolved))
    for component in state.parts.components:
        file, _, attribute = component.use.removeprefix("./").rpartition(":")
        is_scoring = component.section in ("losses", "step") or component.key in watched
        if file not in plan.code.files or not (is_scoring or component.section == "models"):
            continue
        source = "\n".join(_definitions(plan.code.files, file, attribute.partition(".")[0], set()))
        # A model may compute the loss, or a term of it.
        has_no_loss = plan.step.use != DEFAULT_STEP and not plan.sections["losses"]
        if is_scoring or has_no_loss or "add_loss" in source:
            digests[component.key] = hashlib.sha256(source.encode()).hexdigest()[:16]
    return digests


def _watched_metrics(pipeline: Mapping[str, Any]) -> Iterator[str]:
    """Read from the pipeline's text, since only rank 0 builds the savers."""
    for section in ("savers", "schedules"):
        for table in pipeline.get(section, {}).values():
            monitors = table.get("monitor", [])
            for text in monitors if isinstance(monitors, list) else [monitors]:
                yield f"metrics.{re.split(r'[ .]', str(text))[-1]}"


def _definitions(
    files: Mapping[str, Path], file: str, name: str | None, seen: set[tuple[str, int]]
) -> Iterator[str]:
    """The top-level statements that define `name`, or with None all, and those that they use."""
    statements = ast.parse(files[file].read_bytes()).body
    defined = [_defined_by(statement) for statement in statements]
    wanted = [name]
    while wanted:
        name = wanted.pop()
        for index, statement in enumerate(statements):
            if (file, index) in seen or not (name is None or {name, "*"} & defined[index]):
                continue
            seen.add((file, index))
            nodes = list(ast.walk(statement))
            wanted += [node.id for node in nodes if isinstance(node, ast.Name)]
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                yield ast.unparse(statement)
            for other, imported in _local_imports(files, nodes):
                yield from _definitions(files, other, imported, seen)


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
    return names


def _local_imports(
    files: Mapping[str, Path], nodes: list[ast.AST]
) -> Iterator[tuple[str, str | None]]:
    """Each file that these nodes import, with the name taken from it, or None for the module."""
    for file in files:
        path = PurePosixPath(file)
        module = path.parent.name if path.stem == "__init__" else path.stem
        for node in nodes:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            source = node.module if isinstance(node, ast.ImportFrom) else None
            for alias in node.names:
                if module in alias.name.split("."):
                    yield file, None
                elif source and source.rpartition(".")[2] == module:
                    yield file, None if alias.name == "*" else alias.name
