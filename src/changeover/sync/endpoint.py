"""What Sender and Receiver have in common: one call at a time, and closing."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch.distributed as dist

from changeover.control.switchboard import PeerError, Switchboard, reason_for
from changeover.errors import ChangeoverError
from changeover.progress import reported_to


def process_group() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def _release(pid: int, steps: tuple[Callable[[], None], ...]) -> None:
    if os.getpid() == pid:  # a forked child must leave its parent's sockets and memory alone
        for step in steps:
            step()


class Party:
    def __init__(self, name: str, board: Switchboard, *release: Callable[[], None]) -> None:
        """`release` runs once: at close, at collection or at exit."""
        self._name, self._board = name, board
        self._busy = threading.Lock()
        self._finalizer = weakref.finalize(self, _release, os.getpid(), release)

    def close(self) -> None:
        """Let go of every link, mapping and buffer. Closing twice is harmless."""
        if not self._busy.acquire(timeout=self._board.timeout):
            raise ChangeoverError(f"{self._name} is in the middle of a sync; close it once that has ended")
        try:
            self._finalizer()
        finally:
            self._busy.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _call(self, abandon: Callable[[str], None]) -> Iterator[None]:
        kind = type(self).__name__
        if not self._busy.acquire(blocking=False):
            raise ChangeoverError(
                f"this {kind} is already in a sync on another thread; call it from one at a time"
            )
        try:
            if not self._finalizer.alive:
                raise ChangeoverError(f"this {kind} is closed; make a new one")
            self._board.start()
            try:
                with reported_to(self._board.tick):
                    yield
            except BaseException as error:
                reason = reason_for(error, self._name)
                try:
                    abandon(reason)
                finally:
                    self._board.flush()
                if not isinstance(error, Exception):
                    raise
                raise ChangeoverError(reason) from (None if isinstance(error, PeerError) else error)
        finally:
            self._busy.release()
