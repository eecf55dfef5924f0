"""An engine rank's side of an atomic link: it receives on a thread of its own, and writes when told to."""

from collections.abc import Callable

from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.messages import LinkConfig
from changeover.engines.base.state import Guard
from changeover.errors import ChangeoverError, describe
from changeover.sync.prefetcher import Prefetcher
from changeover.sync.receiver import Receiver
from changeover.sync.slots import Slot


class _Unwritten(Exception):
    """Leaves the adapter's `updating` as a failure does, so that it repacks nothing."""


class AtomicUpdates:
    def __init__(self, receiver: Receiver, adapter: EngineAdapter, guard: Guard, config: LinkConfig) -> None:
        self._adapter, self._guard, self._config = adapter, guard, config
        self._prefetcher = Prefetcher(receiver, config.timeout)
        self._rank = self._prefetcher.rank

    @property
    def untraced(self) -> bool:
        return self._rank.unlearned is not None

    def prefetch(self) -> None:
        self._rank.awake = self._guard.weights_awake
        self._prefetcher.start()

    def stop(self) -> BaseException | None:
        return self._prefetcher.stop()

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
        return self._prefetcher.before()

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
