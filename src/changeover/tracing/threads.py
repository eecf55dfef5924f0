"""Keep a loader's threads under the watch that its own thread is under.

Torch's modes are per thread, and some loaders hand their copies to a pool. Unwatched, those would write
to the live weights. While any thread is inside `followed`, starting a thread and submitting to a pool are
patched; for every other thread the patches change nothing.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

_local = threading.local()
_lock = threading.Lock()
_patches = ExitStack()
_users = 0


def _patch() -> None:
    submit, start = ThreadPoolExecutor.submit, threading.Thread.start

    def submit_inline(pool: ThreadPoolExecutor, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if getattr(_local, "watch", None) is None:
            return submit(pool, task, *args, **kwargs)
        future: Future[Any] = Future()
        try:
            future.set_result(task(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    def start_watched(thread: threading.Thread) -> None:
        watch, run = getattr(_local, "watch", None), thread.run
        if watch is not None:

            def watched() -> None:
                _local.watch = watch
                with watch():
                    run()

            thread.run = partial(copy_context().run, watched)  # type: ignore[method-assign]
        start(thread)

    for owner, name, patch in (
        (ThreadPoolExecutor, "submit", submit_inline),
        (threading.Thread, "start", start_watched),
    ):
        _patches.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, patch)


@contextmanager
def followed(watch: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Enter `watch()` here and in the threads started from here. Pool tasks run at once, on this thread."""
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _patch()
    _local.watch = watch
    try:
        with watch():
            yield
    finally:
        _local.watch = None
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()
