"""What every trainer rank does when the coordinator asks. Rank 0 asks itself, too."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from msgspec import msgpack

from changeover.control import messages as m
from changeover.control.address import Address
from changeover.control.waits import PlanCut, Waits, out_of_turn
from changeover.deltas.bases import Bases
from changeover.errors import ChangeoverError, Fault, VerificationError
from changeover.layout.records import Layout
from changeover.memory.chunk import Chunk, chunks_at
from changeover.memory.devices import Devices
from changeover.plan.catalogue import Holder
from changeover.plan.routes import HOST
from changeover.sources.base import Source
from changeover.sources.shards import Shards
from changeover.sources.twins import Twins
from changeover.sync import residence
from changeover.sync.samples import Samples
from changeover.sync.skipping import Digests, Steady
from changeover.sync.snapshot import Snapshot
from changeover.sync.workspace import Workspace
from changeover.transports.base import Context, routes
from changeover.transports.exports import Exports, Ring, make_probe, process_name
from changeover.transports.send_executor import SendExecutor


@dataclass(frozen=True)
class Settings:
    rank: int
    ranks: int
    route: str | None
    staging_bytes: int | None
    base: str | None = None
    """Where the base of deltas is kept."""


class TrainerRank:
    def __init__(self, model: Source, settings: Settings, address: Address, waits: Waits) -> None:
        self._model, self._settings, self._address, self._waits = model, settings, address, waits
        self._route = routes()[settings.route] if settings.route else None
        self._shares = self._route is None or self._route.in_place
        self._shards: Shards | None = None
        self._workspace: Workspace | None = None
        self._digests: Digests | None = None
        self._steady = Steady()
        self._bases = Bases(settings.base == "host", settings.staging_bytes) if settings.base else None
        self._addresses = np.zeros(0, dtype=np.int64)
        self._devices = Devices(())
        self._exports = Exports()
        self._movers: set[str] = set()
        """Tensors that moved while an engine had them mapped. Mapping them anew each step costs more than
        staging, and the old mapping would keep their memory from being freed."""
        self._probes: dict[torch.device, tuple[Ring, m.Probe]] = {}
        self._executor: SendExecutor | None = None
        self._digest = self._writes = 0
        self._samples: Samples | None = None
        self._twins: Twins | None = None
        self._sampled: dict[str, int] = {}
        self._verify = False
        self._asleep: dict[int, Chunk] = {}
        self._readable = self._addresses
        """The addresses, but for the buffers that sleep: those are read from the host, and staged."""
        self.settled = False
        """As in `Sender._send`."""

    def answer(self, request: m.Message) -> m.Message:
        if isinstance(request, m.Check):
            return self._check(request)
        with self._devices.current():
            try:
                return self._work(request)
            except PlanCut as cut:
                self.abandon(cut.fault)
                return m.Stranded(cut.fault.on(self._waits.name))

    def _work(self, request: m.Message) -> m.Message:
        executor, workspace = self._executor, self._workspace
        match request:
            case m.Describe():
                return self._describe()
            case m.Survey() if workspace:
                workspace.survey(request.blocks)
                self._locate(self._addresses)
                return m.Done()
            case m.Listen() if workspace:
                return self._listen(request, workspace)
            case m.Arrange() if executor:
                return m.Demands(executor.demands(request))
            case m.Schedule() if executor and workspace:
                return self._prepare(request, executor, workspace)
            case m.Keys() if executor:
                return executor.rendezvous(request)
            case m.Measure() if workspace:
                with self._waits.interrupted_by(None):  # a Cut would leave collectives half done
                    return m.Maxima(workspace.measure())
            case m.Maxima() if workspace:
                workspace.scale(request.maxima)
                return m.Done()
            case m.Transfer() if executor and executor.prepared and workspace:
                sent = m.Sent(executor.transfer(request.absent))
                workspace.release()
                # Checksums that were taken during a write can agree with a copy of half of it.
                if self._verify and self._shards and self._shards.writes() != self._writes:
                    raise VerificationError(
                        "the model was written to while it was being copied and its checksums taken; "
                        "make sure that no other thread trains during a sync, then sync again"
                    )
                if self._verify:
                    self._model.confirm()
                return sent
        raise out_of_turn(request)

    @property
    def captures(self) -> bool:
        """From the first `capture` on, every sync sends a snapshot."""
        return isinstance(self._model, Snapshot)

    def capture(self) -> None:
        if not isinstance(self._model, Snapshot):
            self._model = Snapshot(self._model, self._waits, with_samples=self._settings.ranks > 1)
            if self._executor is not None and self._executor.prepared:
                self._admit(self._executor)
            self._shards = None
        self._model.capture()

    def abandon(self, fault: Fault) -> None:
        """After a failure, transfers may be half done."""
        if self._executor is not None:
            self._executor.abort()
        if self._workspace is not None:
            self._workspace.release()

    def close(self) -> None:
        self._forget_plan()
        while self._probes:
            self._probes.popitem()[1][0].close()
        self._shards = self._workspace = self._digests = self._samples = self._bases = None
        self._exports = Exports()
        if self.captures:
            self._model.model.clear()

    def _check(self, request: m.Check) -> m.Checked:
        source, timeout = self._shards, self._waits.timeout
        self._model.refresh(settled=self.settled)
        # The last optimizer step may still be running, on any stream. It can finish while we look.
        trained = self._devices.mark(timeout, all_streams=not self.settled)
        addresses = None if source is None else source.addresses()
        changed = addresses is None
        if source is None or addresses is None:
            addresses = self._relearn()
        elif residence.asleep(addresses, source.buffers) != self._asleep:
            addresses, changed = self._relearn(), True
        else:
            stale = set(self._exports.recycled())
            if addresses is not self._addresses:
                moved = set(np.flatnonzero(addresses != self._addresses).tolist())
                stale |= self._exports.places.keys() & moved
                # What was staged can be shared, now that it's adopted.
                if self._shares:
                    stale |= moved & chunks_at(addresses, lambda c: c.awake and c.shareable).keys()
            if stale:
                self._movers |= source.names_on(stale)
                addresses, changed = self._relearn(), True
        self._locate(addresses)
        if changed:  # the devices may be others now
            trained = self._devices.mark(timeout, all_streams=not self.settled)
        assert self._shards is not None
        self._writes = self._shards.writes() if self._verify else 0
        trained.wait()
        if self._twins is not None and not changed:
            with self._devices.current():
                changed = not self._twins.hold(self._readable)
        if request.with_samples and isinstance(self._model, Snapshot):
            self._sampled = self._model.sampled
        elif request.with_samples:
            with self._devices.current():
                self._samples = self._samples or Samples(self._shards)
                self._sampled = dict(
                    zip(self._samples.names, self._samples.take(self._readable), strict=True)
                )
        digests = {}
        if self._digests is not None:
            with self._devices.current():
                digests = self._digests.take(self._readable, self._devices, timeout)
        changed |= self._steady.update(digests)
        if self._devices.gpus:
            self._waits.spin()
        samples = (m.digest([*self._sampled]), m.digest(self._sampled)) if self._sampled else None
        return m.Checked(changed or self._executor is None or not self._executor.usable, samples)

    def _locate(self, addresses: np.ndarray) -> None:
        assert self._shards is not None and self._workspace is not None
        asleep = residence.asleep(addresses, self._shards.buffers)
        readable = self._workspace.locate(residence.readable(self._shards.inventory, addresses, asleep))
        if readable is not self._readable and self._executor is not None and self._executor.prepared:
            with self._devices.current():
                self._executor.bind(readable)
        self._addresses, self._asleep, self._readable = addresses, asleep, readable

    def _relearn(self) -> np.ndarray:
        old, self._shards, self._samples, self._sampled = self._shards, None, None, {}
        shared = self._exports.places if old is not None else {}
        entries = old.inventory.entries if old is not None else []
        before = {
            e.name: self._addresses[e.local.view.buffer] for e in entries if e.local.view.buffer in shared
        }
        self._forget_plan()
        self._exports, self._twins = Exports(), None
        source = self._model.learn()
        inventory = source.inventory
        for entry in inventory.entries:
            if before.get(entry.name) not in (None, inventory.addresses[entry.local.view.buffer]):
                self._movers.add(entry.name)
        self._devices = Devices({b.device for b in inventory.buffers if b.device.type != "meta"})
        self._workspace = Workspace(source, self._devices, self._waits)
        self._digests = Digests(steady, source.devices) if (steady := source.steady_pieces()) else None
        self._shards = source
        return inventory.addresses

    def _describe(self) -> m.ShardMetadata:
        source, settings = self._shards, self._settings
        assert source is not None and self._workspace is not None
        self._forget_plan()
        self._workspace.survey(None)
        self._locate(self._addresses)
        self._exports = Exports()
        inventory, insist = source.inventory, self._route is not None and self._route.in_place
        candidates = set(source.buffers) if self._shares else set()
        if not insist:
            movers = {e.local.view.buffer for e in inventory.entries if e.name in self._movers}
            candidates -= movers - chunks_at(self._addresses, bool).keys()  # in an arena they stay put
        storages = {
            buffer: storage for buffer, storage in inventory.storages().items() if buffer in candidates
        }
        shareable = self._exports.survey(storages, insist=insist)
        names = self._devices.names
        probed = self._devices.gpus if self._route is None or self._route.maps else []
        for device in probed:
            if device not in self._probes:
                self._probes[device] = make_probe(device)
        layout, self._twins = source.layout, None
        if isinstance(inventory.holder, Mapping):  # a module shows its ties
            self._twins = Twins(layout, self._readable, source.devices)
            layout = self._twins.layout
        layout = layout.without_absent() if settings.rank else layout
        self._digest = m.digest(msgpack.decode(m.encode(layout), type=Layout))  # as it should arrive
        places = [
            (names.get(device, HOST), buffer in shareable) for buffer, device in enumerate(source.devices)
        ]
        return m.ShardMetadata(
            layout=layout,
            holder=Holder.of(
                places, {name: source.tables[device] for device, name in names.items()}, settings.route
            ),
            neighbour=m.Neighbour(
                process_name(), {names[d]: self._probes[d][1] for d in probed}, self._gpu()
            ),
            contact=self._address.publish(),
            digests=self._steady.offered,
            samples=self._sampled,
            staging_bytes=settings.staging_bytes,
        )

    def _gpu(self) -> str | None:
        gpus = [name for name in self._devices.named if name != HOST]
        return gpus[0] if len(gpus) == 1 else None

    def _listen(self, request: m.Listen, workspace: Workspace) -> m.Done:
        if request.digest != self._digest:
            raise ChangeoverError("its layout was damaged on the way to trainer rank 0; sync again")
        place = self._address, self._waits, self._devices, request.plan, self._gpu(), workspace.sizes()
        self._executor = SendExecutor(Context(*place, bases=self._bases, exports=self._exports))
        lost = self._executor.listen(request)
        self._admit(self._executor)
        return m.Done(lost)

    def _admit(self, executor: SendExecutor) -> None:
        copies = chain.from_iterable(executor.lanes.values())
        self._model.admit(copies, self._workspace is not None and self._workspace.measures)

    def _prepare(self, schedule: m.Schedule, executor: SendExecutor, workspace: Workspace) -> m.Done:
        source = self._shards
        assert source is not None
        self._exports.share(source.inventory.storages(), executor.read_in_place())
        if (addresses := source.addresses()) is None:  # sharing moves host memory
            raise ChangeoverError("the model changed during send(); don't train while a sync is running")
        self._locate(addresses)
        self._verify, self._writes = schedule.verify, source.writes()
        return m.Done(executor.prepare(schedule, self._readable))

    def _forget_plan(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.close()
