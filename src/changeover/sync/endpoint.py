"""What Sender and Receiver have in common: one call at a time, its status and report, and closing."""

import dataclasses
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

import torch.distributed as dist

from changeover.control.address import Address
from changeover.control.messages import Message, Written
from changeover.control.session import Answer
from changeover.control.status import Status
from changeover.control.waits import PeerError, Waits, fault_of
from changeover.errors import ChangeoverError, Fault, some
from changeover.interrupts import held
from changeover.progress import reported_to
from changeover.store.objects import Store
from changeover.sync.report import Report
from changeover.sync.timeline import Timeline

_log = logging.getLogger("changeover")


class Rank(Protocol):
    """This rank's own part in a sync."""

    def abandon(self, fault: Fault) -> None: ...

    def close(self) -> None: ...


def process_group(group: Any = None) -> tuple[int, int] | None:
    """This process's rank in a group, by default the whole job's, and the number of ranks there."""
    if group is None:
        return (
            (dist.get_rank(), dist.get_world_size())
            if dist.is_available() and dist.is_initialized()
            else None
        )
    if not isinstance(group, dist.ProcessGroup):
        raise ChangeoverError(f"group is {group!r:.80}; give a torch.distributed group that this rank is in")
    return group.rank(), group.size()


def _release(pid: int, steps: tuple[Callable[[], None], ...]) -> None:
    if os.getpid() == pid:  # a forked child must leave its parent's sockets and memory alone
        for step in steps:
            step()


class Endpoint:
    def __init__(self, address: Address, waits: Waits, own: Rank, *closers: Callable[[], None]) -> None:
        self._address, self._loop, self._waits, self._own = address, address.loop, waits, own
        self._busy, self._timeline = threading.Lock(), Timeline()
        self._nonfinite: set[str] = set()
        """At the last sync. A model may have infinities by design, and is then warned of once."""
        self._finalizer = weakref.finalize(self, _release, os.getpid(), (address.close, own.close, *closers))

    def status(self) -> Status:
        """The phase that this rank is in, how far it has got, and whom it is waiting for. For any thread."""
        status, store = self._waits.status(), self._address
        if isinstance(store, Store) and status.phase in ("fetch", "copy"):
            return dataclasses.replace(status, done_bytes=store.done_bytes, total_bytes=store.total_bytes)
        return status

    def close(self) -> None:
        """Let go of every connection, mapping and buffer. Closing twice is harmless."""
        if not self._busy.acquire(timeout=self._waits.timeout):
            raise ChangeoverError(
                f"{self._waits.name} is in the middle of a sync; close it once that has ended"
            )
        try:
            self._finalizer()
        finally:
            self._busy.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serves(self, fault: Fault) -> bool | None:
        return fault.engine_serves

    def _begin(self, phase: str) -> None:
        self._timeline.follow(phase)
        self._waits.begin(phase)

    def _answering(self, answer: Answer) -> Answer:
        def in_phase(request: Message) -> Message:
            if request.phase is not None:
                self._begin(request.phase)
            return answer(request)

        return in_phase

    @contextmanager
    def _turn(self) -> Iterator[None]:
        kind = type(self).__name__
        if not self._busy.acquire(blocking=False):
            raise ChangeoverError(
                f"this {kind} is already in a sync on another thread; call it from one at a time"
            )
        try:
            if not self._finalizer.alive:
                raise ChangeoverError(f"this {kind} is closed; make a new one")
            yield
        finally:
            self._waits.begin("idle")
            self._busy.release()

    @contextmanager
    def _call(self, patience: int = 1) -> Iterator[None]:
        waits = self._waits
        with self._turn():
            self._start, self._timeline = time.perf_counter(), Timeline()
            self._timeline.begin("meet")
            waits.begin("meet")
            with reported_to(waits.progress):
                try:
                    with held(patience):
                        yield
                except BaseException as error:
                    fault = fault_of(error, waits.name)
                    _log.info(
                        "%s: the sync failed in phase %s: %s", waits.name, waits.status().phase, fault.message
                    )
                    try:
                        self._own.abandon(fault)
                    finally:
                        self._loop.flush()
                    if not isinstance(error, Exception):
                        raise
                    failure = fault.error()
                    failure.engine_serves = self._serves(fault)
                    raise failure from (error.__cause__ if isinstance(error, PeerError) else error)

    def _report(self, version: int, planned: bool, written: Written) -> Report:
        self._timeline.end()
        seconds, nbytes = time.perf_counter() - self._start, sum(written.routes.values())
        _log.info(
            "%s: committed version %d, %s bytes by route, in %.3f s",
            self._waits.name,
            version,
            written.routes,
            seconds,
        )
        if not set(written.nonfinite) <= self._nonfinite:
            names = some(list(written.nonfinite))
            _log.warning("%s: version %d has NaN or infinite values in %s", self._waits.name, version, names)
        self._nonfinite = set(written.nonfinite)
        return Report(
            version=version,
            seconds=seconds,
            bytes=nbytes,
            routes=dict(written.routes),
            fallback=written.fallback,
            planned=planned,
            skipped_bytes=written.skipped_bytes,
            nonfinite=written.nonfinite,
            wire_bytes=written.wire_bytes,
            phases=self._timeline.phases,
        )
