"""Work that runs on another thread, beside training or serving."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_yielding = ContextVar("changeover.yielding", default=False)


class Background(Future[T]):
    """Work on a daemon thread, so that a peer which never answers can't keep this process from exiting."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self.seen = False
        """Somebody has asked how it ended, or will be told."""
        self.set_running_or_notify_cancel()
        self._released = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=[work], name="changeover-background", daemon=True
        )
        try:
            self._thread.start()
        finally:
            self._released.set()

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.seen = super().exception(timeout), True
        return error

    def add_done_callback(self, fn: Callable[[Future[T]], Any]) -> None:
        self.seen = True
        super().add_done_callback(fn)

    def join(self, seconds: float | None) -> bool:
        """Whether the work, and its thread, have ended."""
        if self._thread is not threading.current_thread():  # as it is in a callback
            self._thread.join(seconds)
        return self.done()

    def _run(self, work: Callable[[], T]) -> None:
        self._released.wait()  # or `start` couldn't return until the work first let go of the interpreter
        try:
            result = work()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)


class Pending:
    """The one call that an object has left running."""

    def __init__(self) -> None:
        self._future: Background[Any] | None = None
        self.awaited = False
        """The next call is waiting for it."""

    def start(self, work: Callable[[], T]) -> Future[T]:
        self.awaited, self._future = False, Background(work)
        return self._future

    def settle(self, everywhere: Callable[[Callable[[], None]], object] = lambda step: step()) -> None:
        """Wait for it, and raise its failure if nobody has looked. Its own waits all have deadlines.

        After a failure, `everywhere` runs the step that may raise it, and can raise it on other ranks too.
        """
        if (future := self._future) is not None:
            self.awaited = True
            future.join(None)
            self._future = None
            seen, error = future.seen, future.exception()

            def tell() -> None:
                if error is not None and not seen:
                    raise error

            try:
                if error is not None:
                    everywhere(tell)
            except BaseException as raised:
                raised.add_note("That was the earlier call with wait=False. This call has sent nothing.")
                raise


@contextmanager
def yielding() -> Iterator[None]:
    """Waits on this thread sleep where they would spin, since the program needs the interpreter."""
    token = _yielding.set(True)
    try:
        yield
    finally:
        _yielding.reset(token)


def may_spin() -> bool:
    return not _yielding.get()
