"""Escapes users' text that a terminal would obey, or a spreadsheet would run as a formula."""

import re

# ASCII's and Latin-1's controls but for tab and line feed, and those that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Apostrophes count too, so that two different texts never become the same.
_LIKE_A_FORMULA = re.compile(r"'*[-=+@\t\r]")
_SIGNS_OR_A_NUMBER = re.compile(r"[-=+@/]+|[-+](\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?%?")
# Without digits, brackets or operators, "-ve" can call nothing and read no cell.
_SIGNED_WORDS = re.compile(r"[-+]([^\W\d_]| )+")


def escape_controls(text: str) -> str:
    r"""The text with its control characters spelt out, as in `\x1b`. Tabs and line feeds stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_formula(text: str) -> str:
    """The text, behind an apostrophe if it is a formula. Signs, numbers and "-ve" are safe."""
    if not _LIKE_A_FORMULA.match(text):
        return text
    is_harmless = _SIGNS_OR_A_NUMBER.fullmatch(text) or _SIGNED_WORDS.fullmatch(text)
    return text if is_harmless else f"'{text}"
