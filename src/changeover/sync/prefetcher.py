"""Runs an atomic Receiver's `prefetch` on a thread, for an engine that goes on serving."""

from changeover.background import Background
from changeover.errors import TimedOutError
from changeover.sync.receiver import Receiver
from changeover.sync.slots import Slot


class Prefetcher:
    def __init__(self, receiver: Receiver, timeout: float) -> None:
        self._receiver, self._timeout = receiver, timeout
        self._thread: Background[int] | None = None
        self.rank = receiver._atomic("prefetch")
        self.rank.may_look = False

    def start(self) -> None:
        self.stop()
        self.rank.landed = self.rank.unlearned = None
        self._thread = Background(self._receiver.prefetch)

    def stop(self) -> BaseException | None:
        """End the thread, and return its failure."""
        if (thread := self._thread) is None:
            return None
        self._receiver._waits.cancelled = True
        if not thread.join(self._timeout):
            raise TimedOutError(f"Its last sync hasn't ended in {self._timeout:g} s. See the engine's log.")
        self._receiver._waits.cancelled, self._thread = False, None
        return thread.exception()

    def before(self) -> Slot:
        """The version to roll back to, which no transfer is overwriting."""
        self.stop()
        return self._receiver._before()
