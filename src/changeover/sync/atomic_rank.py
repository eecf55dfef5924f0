"""An engine rank whose transfers land beside the module. Only `write` and `learn` need the engine still."""

from typing import Any

from changeover.control import messages as m
from changeover.errors import ChangeoverError, MismatchError
from changeover.plan.catalogue import Catalogue
from changeover.plan.manifest import Manifest
from changeover.plan.pages import DELTA
from changeover.sync.destination import Destination, Landing
from changeover.sync.engine_rank import EngineRank
from changeover.sync.journal import Journal
from changeover.sync.slots import Slot, Slots
from changeover.transports.receive_executor import ReceiveExecutor


class AtomicRank(EngineRank):
    def __init__(self, on_host: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._on_host = on_host
        self.slots: Slots | Journal | None = None
        self._kind: type[Slots | Journal] = Slots
        self.landed: Slot | None = None
        """It holds a whole version that has yet to be applied."""
        self.may_look = True
        """At the module, during a transfer. An engine that unpacks its weights for an update shows
        another."""
        self.awake = True
        """Whether the module's memory can be read during the next transfer."""
        self.unlearned: Manifest | None = None
        """What the last transfer failed for want of a recipe for."""
        self._manifest: Manifest | None = None

    def learn(self) -> None:
        manifest, self.unlearned = self.unlearned, None
        if manifest is not None:
            self._destination = self._trace(manifest)

    def commit(self) -> None:
        """Every rank of the replica has the version, in its spare."""
        assert self.slots is not None
        self._begun, self.landed = False, self.slots.spare

    def keep_first(self, version: int | None) -> None:
        """Before the first write: make the module's own weights something to go back to, if they can be."""
        slots, destination = self.slots, self._current()
        if slots and slots.live is None and destination.reversible and not (self.broken or self.dropped()):
            with self._devices.current():
                self._devices.wait(self._timeout, all_streams=True)
                slots.live = slots.read_out(destination.targets())
            if slots.live is not None:
                slots.live.version = version

    def write(self, slot: Slot) -> None:
        """If it fails with `broken` set, the module is half written."""
        assert self.slots is not None
        destination = self._current()
        try:
            with self._devices.current():
                targets = destination.targets()
                # A forward pass that is still running, on whichever stream, must finish on the old weights.
                self._devices.wait(self._timeout, all_streams=True)
                self.broken = True
                destination.before_copies()
                self.slots.write(slot, targets)
                destination.after_copies()
                self._devices.wait(self._timeout)
        finally:
            destination.release()
        super().commit()
        self.count_write()

    def settle(self, slot: Slot) -> None:
        """The engine has taken what `write` wrote."""
        slots = self.slots
        assert slots is not None
        if slot is self.landed:
            slots.live, slots.before, self.landed = slot, slots.live, None
        elif slot is slots.before:
            slots.live, slots.before = slot, None

    def close(self) -> None:
        super().close()
        self.slots = self.landed = None

    def _current(self) -> Destination:
        """The recipe, which is learned again if the module has changed."""
        if self._destination is None or not self._destination.holds():
            assert self._manifest is not None
            slots, self._destination = self.slots, self._trace(self._manifest)
            if self.slots is not slots:
                raise ChangeoverError(
                    "the module now needs other weights than those that it has been sent; sync again"
                )
        return self._destination

    def _trace(self, manifest: Manifest) -> Destination:
        destination, self._manifest = super()._trace(manifest), manifest
        with self._devices.current():
            if not isinstance(self.slots, self._kind) or not self.slots.follow(destination):
                self.forget_plan()
                self.slots = self.landed = None
                self.slots = self._kind(destination, self._on_host, self._timeout)
        return destination

    def _learn(self, catalogue: Catalogue) -> Destination:
        if len(kinds := {Journal if holder.route == DELTA else Slots for holder in catalogue.holders}) > 1:
            raise MismatchError("only some trainer ranks send deltas; give delta= on all of them, or on none")
        self._kind = kinds.pop()
        suits = self._destination is not None and self._destination.suits(catalogue.manifest)
        if self._destination is None or not suits or not isinstance(self.slots, self._kind):
            if not self.may_look:
                self.unlearned = catalogue.manifest
                raise ChangeoverError("its loader has to be traced first, while it is still; sync again")
            self._destination = self._trace(catalogue.manifest)
        return self._destination

    def _landing(self, destination: Destination) -> Landing:
        assert self.slots is not None
        return self.slots

    def _check(self) -> m.Checked:
        self._begun, self.landed = True, None
        if self.may_look and self._destination is not None and not self._destination.holds():
            self._destination = None
        destination, executor = self._destination, self._executor
        if destination is None or executor is None or not executor.usable:
            return m.Checked(changed=True)
        self._rebind(destination, executor)
        return m.Checked(changed=False)

    def _rebind(self, destination: Destination, executor: ReceiveExecutor) -> None:
        executor.bind(self._landing(destination).targets())

    def _transfer(self, request: m.Transfer, destination: Destination, executor: ReceiveExecutor) -> None:
        slots = self.slots
        assert slots is not None
        executor.acquire()
        with slots.arriving(self.awake):
            self._fetch(request, slots, executor)

    def _apply(self, destination: Destination, executor: ReceiveExecutor) -> None:
        executor.release()
        self._waits.begin("commit")
