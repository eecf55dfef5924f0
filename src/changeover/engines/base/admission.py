"""The one admission policy: which requests run, wait or are refused, and what becomes of those in flight.

It runs on the engine's own scheduling loop and never blocks it. An operation that needs the engine at rest is
a generator, which yields while requests drain and is advanced by `poll`. Requests that arrive meanwhile are
held, and are admitted or refused once the engine has settled.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from changeover.engines.base.messages import InFlight
from changeover.errors import TimedOutError
from changeover.sync.wording import TIMEOUT

_NOTICE_SECONDS = 10.0
_log = logging.getLogger("changeover")
Operation = Iterator[None]
"""It answers its own caller, with its errors too."""


class Scheduler(ABC):
    """What the policy needs of an engine. If every rank runs a scheduler, they all give the same results."""

    @abstractmethod
    def admit(self, request: Any) -> None: ...

    @abstractmethod
    def refuse(self, request: Any, reason: str) -> None: ...

    @abstractmethod
    def running(self) -> bool:
        """Whether any request that was admitted is unfinished."""

    @abstractmethod
    def suspend(self, *, keep_kv: bool) -> bool:
        """Stop generating, and keep the requests. False if it has to be asked again on a later turn."""

    @abstractmethod
    def resume(self) -> None:
        """Go on generating."""

    @abstractmethod
    def abort(self, reason: str | None = None) -> None:
        """End every request. A suspended scheduler does so at once."""

    @abstractmethod
    def clear_caches(self) -> None:
        """Forget whatever older weights computed. Requests that were kept compute it again."""

    @abstractmethod
    def publish(self, version: int) -> None:
        """Make it the version that the engine's answers report."""

    def publish_lora(self, name: str, *, keep_cache: bool) -> bool:
        """Serve the adapter that the ranks have loaded. Unless `keep_cache`, new requests for it find nothing
        in the caches that an older version computed. False if that takes clearing them."""
        raise NotImplementedError

    def agree(self, flag: bool) -> bool:
        """Whether it is true for any of the schedulers that run in step with this one."""
        return flag

    def poll_within(self, seconds: float | None) -> None:  # noqa: B027
        """A loop that doesn't call `poll` on every turn has to when it becomes idle, and by this time.
        None takes that back."""


class Admission:
    def __init__(self, scheduler: Scheduler, *, paused: bool = False) -> None:
        self._scheduler = scheduler
        self.paused = paused
        """The user has paused the scheduler, by the engine's own route. That outlasts a sync."""
        self.refusal: str | None = None
        self.broken = False
        """Requests that were kept can't go on, and so are ended."""
        self.held: list[Any] = []
        self._operations: deque[Operation] = deque()
        self._suspended = self._polling = False
        self._reserved_until: float | None = None

    @property
    def closed(self) -> bool:
        return bool(self._operations) or self._reserved_until is not None

    def arrive(self, request: Any) -> None:
        if self.closed:
            self.held.append(request)
        elif self.refusal is not None:
            self._scheduler.refuse(request, self.refusal)
        else:
            self._scheduler.admit(request)

    def withdraw(self, aborted: Callable[[Any], bool]) -> None:
        self.held = [request for request in self.held if not aborted(request)]

    def submit(self, operation: Operation) -> None:
        """Operations run one at a time, in order, and as far as they can at once."""
        self._operations.append(operation)
        if len(self._operations) == 1:
            self.poll()

    def unpause(self) -> None:
        """The user's pause is over. Requests still don't run on memory that is released, or in an update."""
        self.paused, self._suspended = False, True
        self.settle()

    def reserve(self, seconds: float | None) -> None:
        """Stay closed between two operations, but not for ever if the second never comes. None ends that."""
        self._reserved_until = None if seconds is None else time.monotonic() + seconds

    @property
    def reserved(self) -> bool:
        return self._reserved_until is not None

    def rest(self, in_flight: InFlight, seconds: float, *, keep_kv: bool) -> Operation:
        """For an operation to `yield from`. It ends when no request is running, on any rank."""
        scheduler, start = self._scheduler, time.monotonic()
        notice = _NOTICE_SECONDS
        while not self._at_rest(in_flight, keep_kv):
            if scheduler.agree((waited := time.monotonic() - start) >= seconds):
                raise TimedOutError(
                    f"Requests were still running after {seconds:g} s, and nothing has changed; wait for "
                    f'them, or raise {TIMEOUT}, or give connect(in_flight="abort") or "keep"'
                )
            if waited >= notice:
                notice = waited + _NOTICE_SECONDS
                _log.info("engine: %.0f s into draining, waiting for requests in flight", waited)
            scheduler.poll_within(min(seconds, notice) - waited)
            yield

    def poll(self) -> None:
        """Advance the operations, and open if none is left."""
        if self._polling:  # an operation's own calls into the engine have led back here
            return
        self._polling = True
        try:
            while self._operations and not self._waits(self._operations[0]):
                self._operations.popleft()
        finally:
            self._polling = False
        if self._reserved_until is not None and not self._operations:
            if self._scheduler.agree(time.monotonic() >= self._reserved_until):
                self._reserved_until = None
            else:
                self._scheduler.poll_within(self._reserved_until - time.monotonic())
        if not self.closed:
            self._scheduler.poll_within(None)
        self.settle()

    def settle(self) -> None:
        """Make the scheduler agree with `refusal`, and deal with the requests that were held."""
        scheduler = self._scheduler
        if self.closed:
            return
        if self.broken and scheduler.running():
            self._suspend(keep_kv=False)
            scheduler.abort(self.refusal)
        if self._suspended and self.refusal is None:
            self._suspended = False
            if not self.paused:
                scheduler.resume()
        held, self.held = self.held, []
        for request in held:
            self.arrive(request)

    def _waits(self, operation: Operation) -> bool:
        try:
            return next(operation, False) is None
        except BaseException:
            self._operations.popleft()
            raise

    def _at_rest(self, in_flight: InFlight, keep_kv: bool) -> bool:
        if not self._scheduler.running():
            return True
        halted = self.paused or self._suspended  # such requests would never drain
        if in_flight == "abort":
            if halted:
                self._suspend(keep_kv=False)
            self._scheduler.abort()
            return not self._scheduler.running()
        return (halted or in_flight == "keep") and self._suspend(keep_kv=keep_kv)

    def _suspend(self, *, keep_kv: bool) -> bool:
        self._suspended = True
        return self._scheduler.suspend(keep_kv=keep_kv)
