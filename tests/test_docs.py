"""The links, paths and names in the manual. `test_examples.py` runs its examples."""

import ast
import re
import subprocess

import pytest
import tomli
from example_kit import PAGES, ROOT, examples_on

DEVELOPMENT = (ROOT / "docs/development.md").read_text(encoding="utf-8")
QUOTED = set(re.findall(r"`([^`\n]+)`", DEVELOPMENT))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_shell_examples_for_clusters_parse():
    for example in examples_on(ROOT / "docs/processes.md"):
        if example.language == "sh":
            assert subprocess.run(["bash", "-n"], input=example.text, text=True).returncode == 0


def test_the_table_of_layers_matches_the_import_contract():
    project = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    table = DEVELOPMENT.partition("| Layer |")[2].partition("\n\n")[0]
    cells = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
    layers = [" | ".join(re.findall(r"`(\w+)", cell)) for cell in cells]
    assert layers == project["tool"]["importlinter"]["contracts"][0]["layers"]


def test_the_paths_on_the_development_page_exist():
    """A file's name without a folder may be that of any source file."""
    sources = [*ROOT.glob("pipetrain/**/*.py"), *ROOT.glob("plugins/*/pipetrain_*/*.py")]
    paths = {text for text in QUOTED if re.fullmatch(r"[\w./]*(/[\w.]*|\.py|\.md|\.toml)", text)}
    missing = {
        path
        for path in paths - {file.name for file in sources}
        if not (ROOT / path).exists() and not (ROOT / "pipetrain" / path).exists()
    }
    assert paths
    assert missing == set()


def test_the_names_on_the_development_page_are_defined():
    """Checks what can only be Python: `Class`, `Class.method`, `snake_case` and `CONSTANT`."""
    defined = {"__all__"}
    for file in ROOT.glob("pipetrain/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.ClassDef | ast.FunctionDef):
                methods = [child for child in node.body if isinstance(child, ast.FunctionDef)]
                defined |= {node.name, *(f"{node.name}.{method.name}" for method in methods)}
    names = {text for text in QUOTED if re.fullmatch(r"[A-Z]\w*(\.(?!md)\w+)?|\w*_\w*", text)}
    assert names
    assert names - defined == set()
