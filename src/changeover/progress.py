"""Long work calls `progress()` often, so that other ranks can tell it from a hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[], None]] = ContextVar("changeover.progress", default=lambda: None)


def progress() -> None:
    """Cheap enough for inner loops. Outside a sync it does nothing."""
    _listener.get()()


@contextmanager
def reported_to(listener: Callable[[], None]) -> Iterator[None]:
    """On this thread, so that a trainer and an engine in one process each hear of their own work."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
