"""No file imports itself by way of others, even inside a function or under TYPE_CHECKING."""

import graphlib
from pathlib import Path

import grimp
import pytest

PLUGINS = Path(__file__).parents[1].glob("plugins/*/pipetrain_*/__init__.py")


def import_cycle(package):
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


@pytest.mark.parametrize("package", ["pipetrain", *sorted(file.parent.name for file in PLUGINS)])
def test_no_files_import_each_other(package):
    assert import_cycle(package) is None


def test_a_cycle_through_a_function_and_type_checking_is_found(tmp_path, monkeypatch):
    package = tmp_path / "knot"
    package.mkdir()
    (package / "__init__.py").write_text("def load():\n    import knot.part\n")
    (package / "part.py").write_text("import typing\nif typing.TYPE_CHECKING:\n    import knot\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "knot.part imports knot" in import_cycle("knot")
