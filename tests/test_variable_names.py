"""A loop's variable and a lambda's argument are named for what they hold."""

import re

from example_kit import ROOT

PRONOUN = r"(\(?\w+\)?, )*\(?(each|it|one|ones|some)\)?(, \(?\w+\)?)*"
VAGUE = re.compile(rf"\bfor {PRONOUN} in |\blambda {PRONOUN}:")


def test_no_variable_is_named_with_a_pronoun():
    folders = ("benchmarks", "docs", "pipetrain", "plugins", "tests")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    sources = {file: file.read_text("utf-8") for file in files if "stored" not in file.parts}
    assert {file: match[0] for file in sources if (match := VAGUE.search(sources[file]))} == {}
