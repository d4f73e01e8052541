"""Reads a factory's description, and those of its options, from its docstring."""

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
    """Each option's description, on one line. Google's, NumPy's and Sphinx's styles all work."""
    described = docstring_parser.parse(_docstring(factory)).params
    return {param.arg_name: " ".join((param.description or "").split()) for param in described}


def _docstring(factory: Callable[..., Any]) -> str:
    return inspect.cleandoc(unwrapped(factory).__doc__ or "")
