"""Ctrl-C can raise between any two lines, so work that mustn't stop halfway holds it back until a safe
point."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _Holder(threading.local):
    """Python runs signal handlers only on the main thread, so on any other this stays empty."""

    handler: Callable[[int, Any], Any] | None = None
    """The program's own."""
    pending, patience = 0, math.inf

    def __call__(self, number: int, frame: Any) -> None:
        self.pending += 1
        if self.pending > self.patience:  # what is stuck in the user's own code reaches no safe point
            safe_point()


_holder = _Holder()


def safe_point() -> None:
    """Let a Ctrl-C through, if one is being held back and the work may stop here."""
    if _holder.pending >= _holder.patience and _holder.handler is not None:
        _holder.pending = 0
        _holder.handler(signal.SIGINT, None)


@contextmanager
def held(patience: float = math.inf) -> Iterator[None]:
    """Until the outermost such block ends. `patience` presses stop it at a safe point, and one more at
    once."""
    before, handler = _holder.patience, None
    if _holder.handler is None and threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(signal.SIGINT)
    try:
        if callable(handler):
            _holder.handler = handler
            signal.signal(signal.SIGINT, _holder)
        _holder.patience = patience
        yield
    finally:
        _holder.patience = before
        if callable(handler):
            try:
                if signal.getsignal(signal.SIGINT) is _holder:  # or the handler has installed another
                    signal.signal(signal.SIGINT, handler)
            finally:
                _holder.handler, pending, _holder.pending = None, _holder.pending, 0
            if pending:
                handler(signal.SIGINT, None)
