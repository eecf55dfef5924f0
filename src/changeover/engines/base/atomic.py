"""An engine rank's side of an atomic link: it receives on a thread of its own, and writes when told to."""

from collections.abc import Callable

from changeover.background import Background
from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.messages import LinkConfig
from changeover.engines.base.state import Guard
from changeover.errors import ChangeoverError, TimedOutError, describe
from changeover.sync.receiver import Receiver
from changeover.sync.slots import Slot


class _Unwritten(Exception):
    """Leaves the adapter's `updating` as a failure does, so that it repacks nothing."""


class AtomicUpdates:
    def __init__(self, receiver: Receiver, adapter: EngineAdapter, guard: Guard, config: LinkConfig) -> None:
        self._receiver, self._adapter, self._guard, self._config = receiver, adapter, guard, config
        self._rank = receiver._atomic("prefetch")
        self._rank.may_look = False
        self._thread: Background[int] | None = None

    @property
    def untraced(self) -> bool:
        return self._rank.unlearned is not None

    def prefetch(self) -> None:
        self.stop()
        self._rank.landed = self._rank.unlearned = None
        self._thread = Background(self._receiver.prefetch)

    def stop(self) -> BaseException | None:
        """End the thread, and return its failure."""
        if (thread := self._thread) is None:
            return None
        self._receiver._waits.cancelled = True
        if not thread.join(self._config.timeout):
            raise TimedOutError(
                f"Its last sync hasn't ended in {self._config.timeout:g} s. See the engine's log."
            )
        self._receiver._waits.cancelled, self._thread = False, None
        return thread.exception()

    def landed(self, version: int | None) -> None:
        if (error := self.stop()) is not None and not self.untraced:
            raise error
        if not self.untraced and (self._rank.landed is None or self._rank.landed.version != version):
            raise ChangeoverError(f"Version {version} hasn't arrived. Sync again.")

    def learn(self) -> None:
        def trace() -> None:
            self._rank.learn()
            raise _Unwritten

        if self.untraced:
            try:
                self._update(trace, None)
            except _Unwritten:
                return

    def apply(self, version: int | None) -> None:
        self.landed(version)
        assert self._rank.landed is not None
        if not self._adapter.repacks and self._guard.state == "serving":
            self._rank.keep_first(self._guard.version)
        self._switch(self._rank.landed)

    def check_rollback(self) -> Slot:
        self.stop()
        return self._receiver._before()

    def rollback(self, version: int | None) -> None:
        if version in (None, self._guard.version):
            self._switch(self.check_rollback())

    def _switch(self, slot: Slot) -> None:
        """If that fails half way, the engine gets the version that it had, in an update of its own."""
        rank, served = self._rank, self._guard.refusal is None
        try:
            self._update(lambda: rank.write(slot), slot.version)
        except Exception as error:
            live = rank.slots and rank.slots.live
            if served and live and self._guard.state == "broken":
                try:
                    self._update(lambda: rank.write(live), live.version)
                except Exception as again:
                    raise ChangeoverError(f"{describe(error)}; and then, in going back: {again}") from error
            raise
        rank.settle(slot)

    def _update(self, write: Callable[[], object], version: int | None) -> None:
        written = done = False

        def wrote() -> bool:
            return written or self._rank.broken

        self._rank.broken = False  # the Guard remembers
        self._guard.begin_update()
        try:
            with self._adapter.updating(self._config, wrote):
                write()
                written = True
            done = True
        finally:
            self._guard.end_sync(version if done else None, wrote=wrote())
