"""Calls into transformers' loading and saving."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from typing import Any

from transformers.utils import logging

from pipetrain import InputError


@contextmanager
def quietly() -> Iterator[None]:
    """Hides progress bars, and the warning about a head that is meant to be new."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(ERROR)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def load(auto_class: Any, source: str, **options: Any) -> Any:
    """Code that comes with a model is never run."""
    try:
        with quietly():
            return auto_class.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f'"{source}" cannot be loaded: {str(error)[:400]}') from None
