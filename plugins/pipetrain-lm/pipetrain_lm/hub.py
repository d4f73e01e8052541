"""Loads from the Hugging Face hub or a folder, without running any code that comes with a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipetrain import InputError


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides transformers' progress bars, which would break up the run's display."""
    from transformers.utils import logging

    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def load(kind: str, source: str, **options: Any) -> Any:
    """`kind` names one of transformers' Auto classes, which take seconds to import."""
    import transformers

    try:
        with without_progress_bars():
            return getattr(transformers, kind).from_pretrained(
                source, trust_remote_code=False, **options
            )
    except (OSError, ValueError) as error:
        raise InputError(f'"{source}" cannot be loaded: {str(error)[:400]}') from None


def end_tokens(source: str) -> list[int]:
    """The tokens at which transformers' `generate` stops for this model."""
    try:
        config = load("GenerationConfig", source)
    except InputError:
        config = load("AutoConfig", source).get_text_config()
    ends = getattr(config, "eos_token_id", None)
    return [ends] if isinstance(ends, int) else list(ends or ())
