"""Keeps a spreadsheet from running a CSV file's text as a formula."""

import re

# Apostrophes count too, so that two different texts never become the same.
_LIKE_A_FORMULA = re.compile(r"'*[-=+@\t\r]")
_SIGNS_OR_A_NUMBER = re.compile(r"[-=+@/]+|[-+](\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?%?")
# Without digits, brackets or operators, "-ve" can call nothing and read no cell.
_SIGNED_WORDS = re.compile(r"[-+]([^\W\d_]| )+")


def escape_formula(text: str) -> str:
    """The text, behind an apostrophe if it is a formula. Signs, numbers and "-ve" are none."""
    if not _LIKE_A_FORMULA.match(text):
        return text
    is_harmless = _SIGNS_OR_A_NUMBER.fullmatch(text) or _SIGNED_WORDS.fullmatch(text)
    return text if is_harmless else f"'{text}"
