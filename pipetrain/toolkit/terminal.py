"""Keeps a terminal from obeying the control characters in a name or a cell."""

import re

# ASCII's and Latin-1's controls but for tab and line feed, and those that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    r"""The text with its control characters spelt out, as in `\x1b`. Tabs and line feeds stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
