"""Keeps a spreadsheet from running a CSV file's text as a formula."""

import re

# Apostrophes count too, so that two different texts never become the same.
_LIKE_A_FORMULA = re.compile(r"'*[-=+@\t\r]")
_SIGNS_OR_A_NUMBER = re.compile(r"[-=+@/]+|[-+](\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?%?")


def escape_formula(text: str) -> str:
    """The text, behind an apostrophe if it is a formula. Signs alone, and numbers, are none."""
    if _LIKE_A_FORMULA.match(text) and not _SIGNS_OR_A_NUMBER.fullmatch(text):
        return f"'{text}"
    return text
