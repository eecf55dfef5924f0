"""What every trainer rank does when the leader asks. Rank 0 asks itself, too."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.kernels.program import check_bounds
from changeover.memory.chunk import Chunk, chunks_at
from changeover.memory.devices import Devices
from changeover.plan.copies import refuse_dequantising
from changeover.plan.routes import HOST
from changeover.sync import residence
from changeover.sync.source import Holder, Source, bring_up_to_date
from changeover.sync.timeline import Timeline
from changeover.transport.exports import Exports, Ring, make_probe, process_name
from changeover.transport.messages import (
    Begin,
    Checked,
    Describe,
    Go,
    Message,
    Offer,
    Planned,
    Probe,
    Pull,
    Schedule,
    Sent,
)
from changeover.transport.peer import Peer
from changeover.transport.relay import Relay
from changeover.transport.supply import Supply
from changeover.transport.switchboard import Switchboard


@dataclass(frozen=True)
class Settings:
    rank: int
    ranks: int
    ignore: Sequence[str]
    route: str | None
    staging_bytes: int | None
    from_files: bool = False


class TrainerRank:
    def __init__(self, holder: Callable[[], Holder], settings: Settings, board: Switchboard) -> None:
        self._holder, self._settings, self._board = holder, settings, board
        self._source: Source | None = None
        self._addresses = np.zeros(0, dtype=np.int64)
        self._devices = Devices(())
        self._exports = Exports()
        self._movers: set[str] = set()
        """Tensors that moved while an engine had them mapped. Mapping them anew each step costs more than
        staging, and the old mapping would keep their memory from being freed."""
        self._probes: dict[torch.device, tuple[Ring, Probe]] = {}
        self._links: dict[int, Peer] = {}
        self._supply: Supply | None = None
        self._relay: Relay | None = None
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
            match request:
                case Describe():
                    return self._offer(request)
                case Schedule():
                    return self._prepare(request)
                case Go() if self._supply is not None:
                    return Sent(self._supply.run(request.readers))
        raise ChangeoverError(f"the leader sent {type(request).__name__} out of turn; sync again")

    def abandon(self, reason: str) -> None:
        """After a failure, transfers between trainer ranks may be half done."""
        if self._relay is not None:
            self._relay.close(failed=True)
            self._relay = None

    def close(self) -> None:
        self._forget_plan()
        if self._relay is not None:
            self._relay.close(failed=False)
        while self._probes:
            self._probes.popitem()[1][0].close()
        self._source, self._exports = None, Exports()

    @property
    def progress(self) -> tuple[int, int]:
        """As `Supply.progress`. Another thread may ask."""
        return supply.progress if (supply := self._supply) is not None else (0, 0)

    def _check(self) -> Checked:
        holder, source, board = self._holder(), self._source, self._board
        bring_up_to_date(holder, settled=self._settled)
        # The last optimizer step may still be running, on any stream. It can finish while we look.
        trained = self._devices.mark(board.timeout, all_streams=not self._settled)
        addresses = None if source is None else source.addresses(holder)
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
                if self._settings.route != "staged":  # what was staged can be shared, now that it's adopted
                    stale |= moved & chunks_at(addresses, lambda c: c.awake and c.shareable).keys()
            if stale:
                self._movers |= source.names_on(stale)
                addresses, changed = self._relearn(holder), True
        self._locate(addresses)
        if changed:  # the devices may be others now
            trained = self._devices.mark(board.timeout, all_streams=not self._settled)
        trained.wait(board.tick)
        if self._devices.gpus:
            board.hurry()
        return Checked(changed)

    def _locate(self, addresses: np.ndarray) -> None:
        assert self._source is not None
        asleep = residence.asleep(addresses, self._source.buffers)
        readable = residence.readable(self._source.inventory, addresses, asleep)
        if readable is not self._readable and self._supply is not None:
            with self._devices.current():
                self._supply.bind(readable)
        self._addresses, self._asleep, self._readable = addresses, asleep, readable

    def _relearn(self, holder: Holder) -> np.ndarray:
        old, self._source = self._source, None
        shared = self._exports.places if old is not None else {}
        entries = old.inventory.entries if old is not None else []
        before = {
            e.name: self._addresses[e.local.view.buffer] for e in entries if e.local.view.buffer in shared
        }
        self._forget_plan()
        self._exports = Exports()
        source = Source(holder, self._settings.ignore, self._board.tick)
        inventory = source.inventory
        for entry in inventory.entries:
            if before.get(entry.name) not in (None, inventory.addresses[entry.local.view.buffer]):
                self._movers.add(entry.name)
        self._devices = Devices({b.device for b in inventory.buffers if b.device.type != "meta"})
        self._source = source
        return inventory.addresses

    def _offer(self, request: Describe) -> Offer:
        source, settings = self._source, self._settings
        assert source is not None
        self._forget_plan()
        self._exports = Exports()
        inventory, insist = source.inventory, settings.route == "direct"
        candidates = set() if settings.route == "staged" else set(source.buffers)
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
        gpus = [name for name in self._devices.named if name != HOST]
        return Offer(
            layout=source.layout,
            devices=[self._devices.names.get(buffer.device, HOST) for buffer in inventory.buffers],
            shareable=[buffer in shareable for buffer in range(len(inventory.buffers))],
            probes={self._devices.names[device]: self._probes[device][1] for device in self._devices.gpus},
            samples=source.samples(self._asleep.keys()) if request.with_samples else {},
            process=process_name(),
            relay=gpus[0] if len(gpus) == 1 and settings.ranks > 1 else None,
            route=settings.route,
            staging_bytes=settings.staging_bytes,
        )

    def _prepare(self, schedule: Schedule) -> Planned:
        source, rank, board = self._source, self._settings.rank, self._board
        assert source is not None
        lanes = [lane for lane in schedule.lanes if rank in (lane.rank, lane.via)]
        self._links = self._find_links(schedule, {lane.reader for lane in lanes})
        # A reader that has failed by now tells the leader itself. The others go on without it.
        pulls, _ = board.gather(self._links.values(), Pull)
        copies = {
            lane: pulls[link].copies[lane.number]
            for lane in lanes
            if lane.rank == rank and (link := self._links[lane.reader]) in pulls
        }
        sizes = [
            b.nbytes if number in source.buffers else 0 for number, b in enumerate(source.inventory.buffers)
        ]
        direct: dict[int, set[int]] = defaultdict(set)
        for lane, found in copies.items():
            check_bounds(found, "source", sizes)
            if self._settings.from_files:
                refuse_dequantising(found)
            if lane.route == "direct":
                direct[lane.reader].update(copy.source.buffer for copy in found)

        self._exports.share(source.inventory.storages(), set().union(*direct.values()), board.tick)
        addresses = source.addresses(self._holder())  # sharing moves host memory
        if addresses is None:
            raise ChangeoverError("the model changed during send(); don't train while a sync is running")
        self._locate(addresses)

        if schedule.relays and (self._relay is None or self._relay.ranks != schedule.relays):
            if self._relay is not None:
                self._relay.close(failed=False)
            own = (device for name, device in self._devices.named.items() if name != HOST)
            self._relay = Relay(schedule.relays, next(own) if rank in schedule.relays else None, board)
        with ExitStack() as unless_done:
            supply = Supply(rank, board, self._devices, self._links, self._relay)
            unless_done.callback(supply.close)
            supply.prepare(lanes, copies, schedule.verify)
            supply.bind(self._readable)
            self._supply = supply
            unless_done.pop_all()
        for reader in self._links:
            supply.attach(reader, self._exports, direct[reader])
        return Planned()

    def _find_links(self, schedule: Schedule, readers: set[int]) -> dict[int, Peer]:
        """The readers connected before they answered the leader, so their links are waiting for us."""
        deadline = time.monotonic() + self._board.timeout

        def found() -> dict[int, Peer] | None:
            greetings = [(peer.hello, peer) for peer in self._board.peers if peer.hello]
            links = {
                h.rank or 0: peer for h, peer in greetings if h.role == "data" and h.plan == schedule.plan
            }
            if readers <= links.keys():
                return {reader: links[reader] for reader in sorted(readers)}
            if time.monotonic() > deadline:
                absent = schedule.readers[min(readers - links.keys())]
                raise ChangeoverError(f"{absent} never connected; give every rank the same address")
            return None

        links = self._board.wait(found)
        for reader, link in links.items():
            link.name = schedule.readers[reader]
        for peer in list(self._board.peers):
            if peer.hello.role == "data" and peer not in links.values() if peer.hello else peer.gone:
                self._board.drop(peer)
        return links

    def _forget_plan(self) -> None:
        if self._supply is not None:
            self._supply.close()
        for link in self._links.values():
            self._board.drop(link)
        self._supply, self._links = None, {}
