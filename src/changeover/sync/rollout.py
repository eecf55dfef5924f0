"""The block in which engines serve: one pair of transitions, for `with` and for `async with`."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from changeover.interrupts import held
from changeover.memory import cuda
from changeover.sync.report import Report

T = TypeVar("T")


class Rollout:
    """Gives the sync's Report, whose phases are those of the whole hand-over."""

    def __init__(self, enter: Callable[[], Report], leave: Callable[[BaseException | None], None]) -> None:
        self._enter, self._leave = enter, leave

    def __enter__(self) -> Report:
        report = None
        try:
            with held():
                report = self._enter()
        except BaseException as error:  # the program's handler of Ctrl-C may raise anything
            if report is not None:  # no block will follow, and so no __exit__
                self.__exit__(type(error), error, None)
            raise
        return report

    @held()
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    async def __aenter__(self) -> Report:
        with ThreadPoolExecutor(1, "changeover-rollout") as thread:
            entered = _in_thread(thread, self._enter)
            try:
                return await _finished(entered)
            except asyncio.CancelledError as error:
                if entered.exception() is None:  # no block will follow, and so no __aexit__
                    await self.__aexit__(type(error), error, None)
                raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with ThreadPoolExecutor(1, "changeover-rollout") as thread:
            await _finished(_in_thread(thread, lambda: self._leave(error)))


def _in_thread(thread: ThreadPoolExecutor, function: Callable[[], T]) -> "asyncio.Future[T]":
    """The event loop has to keep running: the requests that an engine drains may be its tasks. The thread
    gets this one's GPU and stream, and so opens no context on GPU 0."""
    on_gpu = torch.cuda.is_initialized() and torch.cuda.current_device() in (g.index for g in cuda.in_use())
    stream = torch.cuda.current_stream() if on_gpu else None

    def run() -> T:
        with contextlib.ExitStack() as stack:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                stack.enter_context(torch.cuda.stream(stream))
            return function()

    return asyncio.get_running_loop().run_in_executor(thread, run)


async def _finished(future: "asyncio.Future[T]") -> T:
    """A transition can't stop halfway, so a cancellation waits for it. Its own waits all have deadlines."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled from future.exception()
    return future.result()
