"""What a factory's docstring says of it and of its options, for listings and editors."""

import inspect
from collections.abc import Callable
from typing import Any

import docstring_parser

from pipetrain.pipeline.signature import unwrapped


def summary_of(factory: Callable[..., Any]) -> str:
    """The first line."""
    return _docstring(factory).partition("\n")[0]


def details_of(factory: Callable[..., Any]) -> str:
    """The text between the first line and the list of options."""
    return docstring_parser.parse(_docstring(factory)).long_description or ""


def meanings_of(factory: Callable[..., Any]) -> dict[str, str]:
    """What it says of each option, on one line. Google's, NumPy's and Sphinx's styles all do."""
    described = docstring_parser.parse(_docstring(factory)).params
    return {each.arg_name: " ".join((each.description or "").split()) for each in described}


def _docstring(factory: Callable[..., Any]) -> str:
    return inspect.cleandoc(unwrapped(factory).__doc__ or "")
