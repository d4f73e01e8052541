"""What components are told while a run is restored from a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_restored = ContextVar("is_restored", default=False)
_has_new_loss = ContextVar("has_new_loss", default=False)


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


def loss_has_changed() -> bool:
    """In `load_state_dict`, whether the scores in the state were measured with another loss."""
    return _has_new_loss.get()


@contextmanager
def with_new_loss(is_new: bool) -> Iterator[None]:
    token = _has_new_loss.set(is_new)
    try:
        yield
    finally:
        _has_new_loss.reset(token)
