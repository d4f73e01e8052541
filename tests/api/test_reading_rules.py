"""The tables of rules by which stored runs keep their behaviour."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

from pipetrain.api.reading import LATEST, reading_as
from pipetrain.toolkit import ReadingRule, Rule

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "pipetrain", *sorted(ROOT.glob("plugins/*/pipetrain_*/"))]


class TextRule(ReadingRule):
    STRIP = 2, "Texts are stripped."
    LOWERCASE = 3, "Texts are lowercased."


def test_a_run_follows_the_rules_up_to_the_version_that_it_began_with():
    def followed():
        return [rule for rule in TextRule if rule.applies()]

    assert followed() == [TextRule.STRIP, TextRule.LOWERCASE]
    with reading_as({"reading_version": 2}):
        assert followed() == [TextRule.STRIP]
    with reading_as({}):
        assert followed() == []


def test_a_given_version_overrides_that_of_the_current_run():
    assert not TextRule.LOWERCASE.applies(2)
    with reading_as({"reading_version": 1}):
        assert TextRule.LOWERCASE.applies(3)


def numbered_comparisons(source):
    """The comparisons that order a reading version, or set it against a number."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Compare):
            continue
        sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
        has_number = any(re.fullmatch(r"[\d(\[{][\d, )\]}]*", side) for side in sides)
        is_ordered = any(isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for op in node.ops)
        is_named = any("reading_version" in side for side in sides)
        may_be_named = any(re.search(r"\bversion$", side) for side in sides)
        if (is_named and (has_number or is_ordered)) or (may_be_named and has_number):
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "source",
    [
        "reading_version() < 3",
        "2 <= state.data.reading_version",
        "attributes.get('reading_version', 1) in (1, 2)",
        "reading_version() < LATEST",
        "hints.version == 2",
    ],
)
def test_the_search_finds_each_form_of_comparison(source):
    assert list(numbered_comparisons(source)) == [source]


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_no_source_compares_a_reading_version_with_a_number(package):
    found = [
        f"{file.relative_to(ROOT)}: {comparison}"
        for file in package.rglob("*.py")
        if "version" in (source := file.read_text(encoding="utf-8"))
        for comparison in numbered_comparisons(source)
    ]
    assert not found, "add a rule to the table, and ask whether it applies"


def tables():
    yield pytest.param(Rule, ROOT / "pipetrain", id="Rule")
    for package in PACKAGES:
        if (package / "rules.py").exists():
            for name, table in vars(import_module(f"{package.name}.rules")).items():
                if table in ReadingRule.__subclasses__():
                    yield pytest.param(table, package, id=name)


@pytest.mark.parametrize(("table", "package"), list(tables()))
def test_every_rule_is_asked_and_came_with_a_known_version(table, package):
    source = "\n".join(file.read_text(encoding="utf-8") for file in package.rglob("*.py"))
    assert set(re.findall(rf"\b{table.__name__}\.([A-Z]\w+)", source)) == set(table.__members__)
    as_condition = rf"\b(?:if|and|or|not) {table.__name__}\.\w+\b(?!\.)"
    assert not re.findall(as_condition, source), "a rule is always true; call its applies()"
    assert all(1 < rule.since <= LATEST for rule in table)
