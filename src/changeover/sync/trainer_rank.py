"""What every trainer rank does when the leader asks. Rank 0 asks itself, too."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch

from changeover.control.address import Address
from changeover.control.messages import (
    Begin,
    Bundles,
    Checked,
    Describe,
    Go,
    Keys,
    Maxima,
    Measure,
    Message,
    Offer,
    Planned,
    Pool,
    Probe,
    Schedule,
    Sent,
    Stranded,
    Surveyed,
)
from changeover.control.switchboard import Severed
from changeover.errors import ChangeoverError
from changeover.memory.chunk import Chunk, chunks_at
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy, refuse_dequantising
from changeover.plan.routes import HOST, Lane
from changeover.sources.base import Source
from changeover.sources.shards import Shards
from changeover.sync import residence
from changeover.sync.skipping import Digests, Steady
from changeover.sync.timeline import Timeline
from changeover.sync.workspace import Workspace
from changeover.transports.exports import Exports, Ring, make_probe, process_name
from changeover.transports.pulls import Pulls
from changeover.transports.station import Station
from changeover.transports.supply import Supply


@dataclass(frozen=True)
class Settings:
    rank: int
    ranks: int
    ignore: Sequence[str]
    route: str | None
    staging_bytes: int | None
    from_files: bool = False


class TrainerRank:
    def __init__(self, holder: Source, settings: Settings, address: Address) -> None:
        self._holder, self._settings, self._address, self._board = holder, settings, address, address.board
        self._source: Shards | None = None
        self._workspace: Workspace | None = None
        self._digests: Digests | None = None
        self._steady = Steady()
        self._addresses = np.zeros(0, dtype=np.int64)
        self._devices = Devices(())
        self._exports = Exports()
        self._movers: set[str] = set()
        """Tensors that moved while an engine had them mapped. Mapping them anew each step costs more than
        staging, and the old mapping would keep their memory from being freed."""
        self._probes: dict[torch.device, tuple[Ring, Probe]] = {}
        self._pulls = Pulls(self._board)
        self._supply: Supply | None = None
        self._station: Station | None = None
        self._asleep: dict[int, Chunk] = {}
        self._readable = self._addresses
        """The addresses, but for the buffers that sleep: those are read from the host, and staged."""
        self._timeline, self._settled = Timeline(), False

    def start(self, timeline: Timeline, settled: bool) -> None:
        self._timeline, self._settled = timeline, settled

    def answer(self, request: Message) -> Message:
        self._timeline.follow(request)
        if isinstance(request, Begin):
            return self._check()
        with self._devices.current():
            try:
                return self._work(request)
            except Severed as error:
                self.abandon(str(error))
                return Stranded(f"trainer rank {self._settings.rank}: {error}")

    def _work(self, request: Message) -> Message:
        match request:
            case Describe():
                return self._offer(request)
            case Pool():
                self._wanted(request)
                return Bundles(self._pulls.pool(request.pools), self._pulls.lost)
            case Schedule():
                return self._prepare(request)
            case Keys():
                return self._station.join(request) if self._station else Keys({}, joined=True)
            case Surveyed() if self._workspace is not None:
                self._workspace.survey(request.survey)
                self._locate(self._addresses)
                return Planned({})
            case Measure() if self._workspace is not None:
                self._board.watch = None  # a Cut would leave the trainer's collectives half done
                return Maxima(self._workspace.measure())
            case Maxima() if self._workspace is not None:
                self._workspace.scale(request.maxima)
                return Planned({})
            case Go() if self._supply is not None and self._workspace is not None:
                sent = Sent(self._supply.run(request.readers))
                self._workspace.release()
                return sent
        raise ChangeoverError(f"the leader sent {type(request).__name__} out of turn; sync again")

    def abandon(self, reason: str) -> None:
        """After a failure, transfers may be half done."""
        if self._station is not None:
            self._station.sever()
        if self._workspace is not None:
            self._workspace.release()

    def close(self) -> None:
        self._forget_plan()
        while self._probes:
            self._probes.popitem()[1][0].close()
        self._source = self._workspace = self._digests = None
        self._exports = Exports()

    @property
    def progress(self) -> tuple[int, int]:
        """As `Supply.progress`. Another thread may ask."""
        return supply.progress if (supply := self._supply) is not None else (0, 0)

    def _check(self) -> Checked:
        holder, source, board = self._holder, self._source, self._board
        holder.refresh(settled=self._settled)
        # The last optimizer step may still be running, on any stream. It can finish while we look.
        trained = self._devices.mark(board.timeout, all_streams=not self._settled)
        addresses = None if source is None else source.addresses()
        changed = addresses is None
        if source is None or addresses is None:
            addresses = self._relearn(holder)
        elif residence.asleep(addresses, source.buffers) != self._asleep:
            addresses, changed = self._relearn(holder), True
        else:
            stale = set(self._exports.recycled())
            if addresses is not self._addresses:
                moved = set(np.flatnonzero(addresses != self._addresses).tolist())
                stale |= self._exports.places.keys() & moved
                # What was staged can be shared, now that it's adopted.
                if self._settings.route in (None, "direct"):
                    stale |= moved & chunks_at(addresses, lambda c: c.awake and c.shareable).keys()
            if stale:
                self._movers |= source.names_on(stale)
                addresses, changed = self._relearn(holder), True
        self._locate(addresses)
        if changed:  # the devices may be others now
            trained = self._devices.mark(board.timeout, all_streams=not self._settled)
        trained.wait()
        digests = {}
        if self._digests is not None:
            with self._devices.current():
                digests = self._digests.take(self._readable, self._devices, board)
        changed |= self._steady.update(digests)
        if self._devices.gpus:
            board.hurry()
        return Checked(changed or (self._station is not None and self._station.severed))

    def _locate(self, addresses: np.ndarray) -> None:
        assert self._source is not None and self._workspace is not None
        asleep = residence.asleep(addresses, self._source.buffers)
        readable = self._workspace.locate(residence.readable(self._source.inventory, addresses, asleep))
        if readable is not self._readable and self._supply is not None:
            with self._devices.current():
                self._supply.bind(readable)
        self._addresses, self._asleep, self._readable = addresses, asleep, readable

    def _relearn(self, holder: Source) -> np.ndarray:
        old, self._source = self._source, None
        shared = self._exports.places if old is not None else {}
        entries = old.inventory.entries if old is not None else []
        before = {
            e.name: self._addresses[e.local.view.buffer] for e in entries if e.local.view.buffer in shared
        }
        self._forget_plan()
        self._exports = Exports()
        source = holder.learn()
        inventory = source.inventory
        for entry in inventory.entries:
            if before.get(entry.name) not in (None, inventory.addresses[entry.local.view.buffer]):
                self._movers.add(entry.name)
        self._devices = Devices({b.device for b in inventory.buffers if b.device.type != "meta"})
        self._workspace = Workspace(source, self._devices, self._board)
        self._digests = Digests(steady, source.devices) if (steady := source.steady_pieces()) else None
        self._source = source
        return inventory.addresses

    def _offer(self, request: Describe) -> Offer:
        source, settings = self._source, self._settings
        assert source is not None and self._workspace is not None
        self._forget_plan()
        self._workspace.survey(None)
        self._locate(self._addresses)
        self._exports = Exports()
        inventory, insist = source.inventory, settings.route == "direct"
        candidates = set(source.buffers) if settings.route in (None, "direct") else set()
        if not insist:
            movers = {e.local.view.buffer for e in inventory.entries if e.name in self._movers}
            candidates -= movers - chunks_at(self._addresses, bool).keys()  # in an arena they stay put
        storages = {
            buffer: storage for buffer, storage in inventory.storages().items() if buffer in candidates
        }
        shareable = self._exports.survey(storages, insist=insist)
        for device in self._devices.gpus:
            if device not in self._probes:
                self._probes[device] = make_probe(device)
        return Offer(
            layout=source.layout.without_absent() if settings.rank else source.layout,
            devices=[self._devices.names.get(device, HOST) for device in source.devices],
            shareable=[buffer in shareable for buffer in range(len(source.devices))],
            tables={name: source.tables[device] for name, device in self._devices.named.items()},
            digests=self._steady.offered,
            probes={self._devices.names[device]: self._probes[device][1] for device in self._devices.gpus},
            samples=source.samples(self._asleep.keys()) if request.with_samples else {},
            process=process_name(),
            contact=self._address.publish(),
            gpu=self._gpu(),
            route=settings.route,
            staging_bytes=settings.staging_bytes,
        )

    def _gpu(self) -> str | None:
        gpus = [name for name in self._devices.named if name != HOST]
        return gpus[0] if len(gpus) == 1 else None

    def _wanted(self, request: Pool | Schedule) -> Mapping[Lane, list[Copy]]:
        assert self._workspace is not None
        return self._pulls.hear(request, self._workspace.sizes())

    def _prepare(self, schedule: Schedule) -> Planned:
        source, board, pulls = self._source, self._board, self._pulls
        assert source is not None
        copies = self._wanted(schedule)
        direct: dict[int, set[int]] = defaultdict(set)
        for lane, found in copies.items():
            if self._settings.from_files:
                refuse_dequantising(found)
            if lane.route == "direct":
                direct[lane.reader].update(copy.source.buffer for copy in found)

        self._exports.share(source.inventory.storages(), set().union(*direct.values()))
        addresses = source.addresses()  # sharing moves host memory
        if addresses is None:
            raise ChangeoverError("the model changed during send(); don't train while a sync is running")
        self._locate(addresses)

        lost = dict(pulls.lost)
        if schedule.groups:
            self._station = Station(schedule, board, self._devices, self._gpu())
            lost |= self._station.prepare(pulls.packed)
        with ExitStack() as unless_done:
            supply = Supply(board, self._devices, pulls.links, self._station)
            unless_done.callback(supply.close)
            supply.prepare(copies, schedule.verify)
            supply.bind(self._readable)
            self._supply = supply
            unless_done.pop_all()
        supply.attach(self._exports, direct, pulls.bundles)
        # The readers now map and pin, which leaves our cores idle. A transform's scales may be yet to come.
        if not self._devices.gpus and not any(copy.transform for found in copies.values() for copy in found):
            supply.sum_ahead()
        return Planned(lost)

    def _forget_plan(self) -> None:
        for part in (self._station, self._supply, self._pulls):
            if part is not None:
                part.close()
        self._station, self._supply, self._pulls = None, None, Pulls(self._board)
