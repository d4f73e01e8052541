"""Only records/paths.py spells the names in a run's folder."""

import ast
import re
from pathlib import Path, PurePosixPath

import pytest

import pipetrain
from pipetrain.records import paths

PACKAGE = Path(pipetrain.__file__).parent
# The layers below records/ cannot import it, and the toolkit has only to recognise a run.
HOST = ["cli", "testing", "sweeps", "dashboard", "analysis", "diagnostics", "training"]
HOST += ["inference", "build", "data", "checkpoints", "distributed", "records", "torch_utils"]
NAMES = {PurePosixPath(value).name for name, value in vars(paths).items() if name.isupper()} - {
    paths.CHECKPOINT_SUFFIX
}
# Elsewhere these are also plain words, such as the key "images".
WORDS = {name for name in NAMES if "." not in name}
PATH_CALLS = {"Path", "glob", "rglob", "joinpath", "with_name"}
NOT_IN_A_RUN = {("cli/init.py", "pipeline.toml")}  # The user's own pipeline.


def spelled_paths(source):
    """The strings in `source` that name a file of a run, or are used as the path of its folder."""
    nodes = list(ast.walk(ast.parse(source)))
    as_paths = set()
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            as_paths |= {node.left, node.right}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in PATH_CALLS:
            as_paths |= set(node.args)
        elif isinstance(node, ast.Assign):
            as_paths |= {node.value} if re.search("FOLDER|DIR", ast.unparse(node)) else set()
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            names = NAMES if node in as_paths or "/" in node.value[1:] else NAMES - WORDS
            if names & set(node.value.split("/")) or node.value.endswith(paths.CHECKPOINT_SUFFIX):
                yield node.value


@pytest.mark.parametrize(
    "source",
    [
        'folder / "checkpoints"',
        'name = "checkpoints/best.pt"',
        'open(f"{folder}/stats.h5")',
        'folder.glob("*.pt")',
        'Path(folder, "evaluations")',
        'FOLDER = "profiles"',
    ],
)
def test_each_way_to_spell_a_path_is_found(source):
    assert list(spelled_paths(source))


def test_no_other_module_of_the_host_spells_a_path_in_a_runs_folder():
    found = {
        (file.relative_to(PACKAGE).as_posix(), text)
        for layer in HOST
        for file in (PACKAGE / layer).rglob("*.py")
        if file != Path(paths.__file__)
        for text in spelled_paths(file.read_text(encoding="utf-8"))
    }
    assert found - NOT_IN_A_RUN == set()
