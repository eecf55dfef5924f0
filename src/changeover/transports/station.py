"""A rank's part in a plan's feeds: it packs and sends its own, and receives those it is the gateway of."""

import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from changeover.control.messages import Keys, Probe, Schedule, Taps
from changeover.control.peer import Peer
from changeover.control.switchboard import Severed, Switchboard
from changeover.memory.devices import Devices, Mark
from changeover.plan.copies import Copy
from changeover.plan.feeds import Feed, Medium, peers
from changeover.plan.routes import SLOTS
from changeover.transports.exports import Parcel, Ring, make_probe, process_name
from changeover.transports.rings import Audience, Packer
from changeover.transports.wire import Flight, Transfer, Wire

_CPU = torch.device("cpu")
_KEYS_SECONDS = 0.02


class Station:
    def __init__(self, schedule: Schedule, board: Switchboard, devices: Devices, gpu: str | None) -> None:
        self._schedule, self._board, self._devices, self._gpu = schedule, board, devices, gpu
        self._own = schedule.station
        self._feeds = [feed for feed in schedule.feeds if self._own in (feed.rank, feed.gateway)]
        self._readers = {f.number: f.readers_by_round() for f in self._feeds if f.gateway == self._own}
        self._rings: dict[int, Ring] = {}
        self._probe: Ring | None = None
        self._packer = Packer(devices, ())
        self._links: dict[int, Peer] = {}
        self._wires: dict[Medium, Wire] = {}
        self._in_use = False
        """NCCL wouldn't stop, so its rings must stay."""
        self.severed = False

    def prepare(self, bundles: Sequence[list[Copy]]) -> dict[int, str]:
        """`bundles` has the copies that pack each of this rank's. Returns the readers that didn't come."""
        named, sent = self._devices.named, []
        for feed in self._feeds:
            user = named[feed.source_device] if feed.rank == self._own else self._device(feed.medium)
            self._rings[feed.number] = ring = Ring(feed.ring_bytes, user, on_host=feed.medium == "host")
            if feed.rank == self._own:
                copies = [copy for section in feed.sections for copy in bundles[section.bundle]]
                sent.append((feed, feed.source_device, copies, ring))
        self._packer = Packer(self._devices, sent)
        return self._welcome()

    def bind(self, sources: np.ndarray) -> None:
        self._packer.bind(sources)

    def join(self, theirs: Keys) -> Keys:
        """Answers once there is news, or after a moment, since another member may have some."""
        for medium, members in self._schedule.groups.items():
            if medium not in self._wires:
                others = list(peers(self._feeds, medium)[self._own])
                self._wires[medium] = Wire(
                    medium, members, self._own, others, self._device(medium), self._board
                )
        deadline, wires = time.monotonic() + _KEYS_SECONDS, self._wires.values()

        def news() -> Keys | None:
            joined = all(wire.joining.landed() for wire in wires)  # before the keys, so that none is missed
            keys = {key: value for wire in wires for key, value in wire.trade(theirs.keys).items()}
            return Keys(keys, joined) if keys or joined or time.monotonic() > deadline else None

        return self._board.wait(news, poll=0.002)

    def step(self, readers: Collection[int]) -> "Exchange":
        if self.severed:
            raise Severed("its process group has been aborted")
        return Exchange(self, self._board, self._devices, Audience(self._board, self._links, readers))

    @property
    def rounds(self) -> int:
        return max((feed.rounds for feed in self._feeds), default=0)

    @property
    def polled(self) -> bool:
        return any(wire.polled for wire in self._wires.values())

    def pack(self, round_: int) -> None:
        self._packer.run(round_)

    def packed_bytes(self, rounds: int) -> int:
        return sum(min(feed.nbytes, rounds * feed.slot) for feed in self._feeds if feed.rank == self._own)

    def start(self, round_: int) -> list[Flight]:
        flights = []
        for medium, wire in self._wires.items():
            due = [self._transfer(f, round_) for f in self._feeds if f.medium == medium and round_ < f.rounds]
            if due:
                flights.append(wire.start(due))
        return flights

    def announce(self, round_: int, audience: Audience) -> None:
        for feed in self._feeds:
            for reader in self._readers.get(feed.number, {}).get(round_, ()):
                audience.announce(reader, feed.number, round_, feed.rounds)

    def sever(self) -> None:
        """End every transfer. Links and rings stay, so that no other rank takes this one for dead."""
        self.severed = True
        while self._wires:
            self._in_use |= not self._wires.popitem()[1].close()

    def close(self) -> None:
        self.sever()
        while self._links:
            self._board.drop(self._links.popitem()[1])
        rings = [*self._rings.values(), *filter(None, [self._probe])]
        self._rings, self._probe = {}, None
        for ring in rings if not self._in_use else ():
            ring.close()

    def _device(self, medium: Medium) -> torch.device:
        return self._devices.named[self._gpu] if medium == "gpu" and self._gpu else _CPU

    def _transfer(self, feed: Feed, round_: int) -> Transfer:
        slot, sends = round_ % SLOTS, feed.rank == self._own
        part = self._rings[feed.number].part(
            slot * feed.slot, min(feed.slot, feed.nbytes - round_ * feed.slot)
        )
        return Transfer(part, feed.gateway if sends else feed.rank, sends, feed.number * SLOTS + slot)

    def _welcome(self) -> dict[int, str]:
        """Tell each reader where the rings are that this rank fills for it."""
        read: dict[int, list[Feed]] = {}
        for feed in self._feeds:
            for reader in {r for s in feed.sections for r in s.readers} if feed.gateway == self._own else ():
                read.setdefault(reader, []).append(feed)
        probes: Mapping[str, Probe] = {}
        if self._gpu and any(feed.medium == "gpu" for feeds in read.values() for feed in feeds):
            self._probe, probe = make_probe(self._device("gpu"))
            probes = {self._gpu: probe}
        names, self._links = self._schedule.readers, self._board.callers("tap", self._schedule.plan, read)
        for reader, link in self._links.items():
            link.name, parcel = names[reader], Parcel()
            rings = {f.number: self._rings[f.number] for f in read[reader]}
            places = {number: parcel.add(ring.segment, ring.fd) for number, ring in rings.items()}
            link.send(Taps(parcel.segments, places, process_name(), dict(probes)), parcel.descriptors)
        return {reader: never_came(names[reader]) for reader in read.keys() - self._links.keys()}


def never_came(name: str) -> str:
    return f"{name} never connected; give every rank the same address, and let all hosts reach each other"


class Exchange:
    """The task of one step. While a round is on the wire, the next is packed and the last is unpacked.

    Every station starts its rounds in order, each with all its sends and receives at once. So none can wait
    in a cycle.
    """

    def __init__(self, station: Station, board: Switchboard, devices: Devices, audience: Audience) -> None:
        self._station, self._board, self._devices, self.audience = station, board, devices, audience
        self._rounds, self._landed, self._last_landing = station.rounds, 0, 0.0
        self._packs: deque[Mark] = deque()
        self._flights: deque[list[Flight]] = deque()

    @property
    def done(self) -> bool:
        return self._landed == self._rounds

    @property
    def progress(self) -> tuple[int, int]:
        return self._station.packed_bytes(self._landed), self._station.packed_bytes(self._rounds)

    @property
    def pause(self) -> float | None:
        if self._flights and self._station.polled:
            return 0.001 if time.monotonic() - self._last_landing > 0.2 else 0
        return self._packs[0].pause if self._packs and not self._packs[0].passed() else None

    def advance(self) -> bool:
        started = self._landed + len(self._flights)
        if self._flights and all(flight.landed(self._last_landing) for flight in self._flights[0]):
            self._flights.popleft()
            self._station.announce(self._landed, self.audience)
            self._landed, self._last_landing = self._landed + 1, time.monotonic()
        elif self._packs and self._packs[0].passed() and self.audience.free(started):
            self._packs.popleft()
            self._flights.append(self._station.start(started))
        elif started + len(self._packs) < min(self._rounds, self._landed + SLOTS):
            self._station.pack(started + len(self._packs))
            self._packs.append(self._devices.mark(self._board.timeout))
        else:
            return False
        return True
