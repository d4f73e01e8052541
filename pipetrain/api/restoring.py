"""Tells a model's factory that its first weights would only be replaced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_restored = ContextVar("is_restored", default=False)


def weights_from_checkpoint() -> bool:
    """In a model's factory, whether a checkpoint is about to replace all of its state dict."""
    return _is_restored.get()


@contextmanager
def restoring(is_restored: bool) -> Iterator[None]:
    token = _is_restored.set(is_restored)
    try:
        yield
    finally:
        _is_restored.reset(token)
