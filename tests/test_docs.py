"""The links in the README and the manual. `test_examples.py` runs their examples."""

import re
import subprocess

import pytest
from example_kit import PAGES, ROOT, examples_on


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
