"""The nixl route: a trainer rank packs each lane into a ring, and the engine rank fetches each slot with
one-sided reads, into a ring of its own. Each pair of ranks connects by itself, and goes at its own pace.

Only the rings are registered with NIXL. A registration pins its memory, and goes stale if that moves, so the
weights themselves stay free to move and to sleep.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from changeover.background import may_spin
from changeover.control.messages import Arrange, Message, Schedule
from changeover.control.sockets import is_loopback
from changeover.control.waits import PeerError, Task
from changeover.errors import ChangeoverError, Fault, PeerLostError, TimedOutError
from changeover.memory.devices import Mark
from changeover.plan.routes import PCIE_COST, Lane, Route
from changeover.plan.stream import ALIGNMENT, SLOTS, Stream, unpacking
from changeover.progress import progress
from changeover.transports.base import Half, Receiving, Sending, Transport
from changeover.transports.exports import Ring
from changeover.transports.nixl_agent import ADVICE, MAX_READ_BYTES, Agent, Metadata, Place, library
from changeover.transports.rings import Audience, Batches, Drained, Fill, Filled, Packer

Steps = Iterator[bool]
"""Work that never waits. It yields whether it has done anything since it last did."""
_SPIN_SECONDS = 0.2


class RegisteredRings(Message, frozen=True):
    metadata: Metadata
    rings: dict[int, tuple[Place, Stream]]
    """By lane number."""


class Fetched(Message, frozen=True):
    """This reader has no more to read: in a step, or when it has tried its connection."""


class _Pairs(Task):
    """A rank's work with each of its peers, in turns, so that none waits for another. UCX doesn't wake the
    event loop, so this polls."""

    def __init__(
        self,
        half: Half,
        pairs: Iterable[Steps],
        figures: Callable[[], tuple[int, int]] = lambda: (0, 0),
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        self._left, self._figures, self._poll = list(pairs), figures, poll
        self._spins, self._moved = bool(half.devices.gpus) and may_spin(), time.monotonic()

    @property
    def done(self) -> bool:
        return not self._left

    @property
    def progress(self) -> tuple[int, int]:
        return self._figures()

    @property
    def pause(self) -> float:
        return 0 if self._spins and time.monotonic() - self._moved < _SPIN_SECONDS else 0.001

    def advance(self) -> bool:
        self._poll()
        turns = {steps: next(steps, None) for steps in self._left}
        self._left = [steps for steps, moved in turns.items() if moved is not None]
        if all(moved is False for moved in turns.values()):
            return False
        self._moved = time.monotonic()
        return True


class _Registered(Half):
    """It has an agent and rings if it has lanes."""

    _agent: Agent
    _memory: list[Ring] | None = None

    def abort(self) -> None:
        if self._memory is not None:
            self.aborted = True
            with self.devices.current():
                self._agent.close()

    def close(self) -> None:
        self.abort()
        with ExitStack() as stack:
            while self._memory:
                stack.callback(self._memory.pop().close)

    def _register(self, rings: Mapping[Lane, tuple[str, Stream]]) -> dict[Lane, Place]:
        """Each ring comes with its device. Those of a device are one allocation, and one registration."""
        self._agent, self._memory = Agent(loopback=is_loopback(self.context.address.own_ip())), []
        places: dict[Lane, Place] = {}
        for name in {name for name, _ in rings.values()}:
            progress()
            device = self.devices.named[name]
            sizes = {lane: stream.ring_bytes for lane, (on, stream) in rings.items() if on == name}
            self._memory.append(ring := Ring(sum(sizes.values()), device, on_host=False))
            self._agent.register(Place.on(device, ring.address), ring.segment.nbytes)
            starts = accumulate(sizes.values(), initial=ring.address)
            places |= {lane: Place.on(device, start) for lane, start in zip(sizes, starts, strict=False)}
        return places


class NixlSending(_Registered, Sending):
    def demands(self, request: Arrange) -> list[Stream]:
        self._wanted = [lane for lane in self.lanes if lane.reader in request.readers]
        return [Stream(x.nbytes, x.medium, x.rank, x.rank, (x.reader,)) for x in self._wanted]

    def prepare(self, schedule: Schedule, streams: Sequence[Stream]) -> None:
        self._streams: dict[int, dict[Lane, Stream]] = defaultdict(dict)
        self._packers: dict[int, Packer] = {}
        if not streams:
            return
        sized = dict(zip(self._wanted, streams, strict=True))
        places = self._register({lane: (lane.source_device, stream) for lane, stream in sized.items()})
        for lane, stream in sized.items():
            self._streams[lane.reader][lane] = stream
        metadata = self._agent.metadata()
        for reader, own in self._streams.items():
            rings = {lane.number: (places[lane], stream) for lane, stream in own.items()}
            self.peers[reader].send(RegisteredRings(metadata, rings))
            parts = ((s, x.source_device, self.lanes[x], places[x]) for x, s in own.items())
            self._packers[reader] = Packer(self.devices, parts, sums=schedule.verify)
            progress()
        self.waits.drive([_Pairs(self, map(self._serve, self._streams), poll=self._agent.serve)])

    def bind(self, addresses: np.ndarray) -> None:
        for packer in self._packers.values():
            packer.bind(addresses)

    def start(self, absent: Collection[int]) -> list[Task]:
        self._fills: dict[int, Fill] = {}
        self.lost = {}
        for reader in self._packers.keys() - set(absent):
            audience = Audience(self.waits, self.peers, absent)  # with one for all, all would go in step
            audience.lost = self.lost
            self._fills[reader] = Fill(self.devices, self._packers[reader], self._streams[reader], audience)
        pairs = [self._serve(reader, fill) for reader, fill in self._fills.items()]
        return [_Pairs(self, pairs, self._packed, self._agent.serve)] if pairs else []

    def checksums(self) -> Mapping[Lane, np.ndarray]:
        return {
            lane: sums
            for reader in self._fills
            for lane, sums in zip(self._streams[reader], self._packers[reader].checksums(), strict=True)
        }

    def _serve(self, reader: int, fill: Fill | None = None) -> Steps:
        """Until that reader has made its last read, or has failed."""
        while fill is not None and not fill.done:
            yield fill.advance()
            if reader in self.lost:
                return
        while (answer := self.waits.poll(self.peers[reader], Fetched)) is None:
            yield False
        if isinstance(answer, Fault):
            self.lost[reader] = answer

    def _packed(self) -> tuple[int, int]:
        figures = [fill.progress for fill in list(self._fills.values())]
        return sum(done for done, _ in figures), sum(total for _, total in figures)


class _Inlet(NamedTuple):
    """A reader's end of one lane."""

    stream: Stream
    theirs: Place
    ours: Place
    program: Batches


class NixlReceiving(_Registered, Receiving):
    _inlets: Mapping[int, Mapping[int, _Inlet]] = {}
    """By trainer rank and stream."""

    def prepare(self, schedule: Schedule) -> None:
        if not self.lanes:
            return
        offers = {rank: self.waits.expect(peer, RegisteredRings) for rank, peer in self.peers.items()}
        offered = {lane: _ring_of(lane, offers[lane.rank]) for lane in self.lanes}
        places = self._register({x: (x.target_device, stream) for x, (_, stream) in offered.items()})
        self._inlets = inlets = {rank: dict[int, _Inlet]() for rank in offers}
        for lane, (theirs, stream) in offered.items():
            program = Batches(self.devices, lane.target_device, unpacking(self.lanes[lane], stream.slot, 0))
            inlets[lane.rank][stream.number] = _Inlet(stream, theirs, places[lane], program)
            progress()
        self.waits.drive([_Pairs(self, [self._connect(rank, x.metadata) for rank, x in offers.items()])])

    def bind(self, addresses: np.ndarray) -> None:
        for inlets in self._inlets.values():
            for inlet in inlets.values():
                inlet.program.bind(np.array([inlet.ours.address], dtype=np.int64), addresses)

    def start(self, absent: Collection[int]) -> list[Task]:
        self._fetched, total = 0, sum(lane.nbytes for lane in self.lanes)
        return [_Pairs(self, map(self._fetch, self._inlets), lambda: (self._fetched, total))]

    def _connect(self, rank: int, metadata: bytes) -> Steps:
        """Read a little of each ring, so that a link which doesn't work is found before the first write."""
        with self._explained():
            self._agent.meet(rank, metadata)
            for inlet in self._inlets[rank].values():
                yield from self._read(rank, inlet, 0, ALIGNMENT)
        self.peers[rank].send(Fetched())

    def _fetch(self, rank: int) -> Steps:
        """Read each slot as soon as it is full and ours is free. Then give it back, and unpack it."""
        peer, inlets = self.peers[rank], self._inlets[rank]
        unpacked: dict[int, list[Mark]] = {number: [] for number in inlets}
        for _ in range(sum(inlet.stream.rounds for inlet in inlets.values())):
            while (filled := self.waits.poll(peer, Filled)) is None:
                yield False
            if isinstance(filled, Fault):
                raise PeerError(filled)
            inlet, marks, round_ = inlets.get(filled.stream), unpacked.get(filled.stream, []), filled.round
            if inlet is None or not len(marks) == round_ < inlet.stream.rounds:
                raise ChangeoverError(f"{peer.name} filled a slot out of order; sync again")
            while round_ >= SLOTS and not marks[round_ - SLOTS].passed():
                yield False
            stream = inlet.stream
            nbytes = min(stream.slot, stream.nbytes - round_ * stream.slot)
            with self._explained():
                yield from self._read(rank, inlet, round_ % SLOTS * stream.slot, nbytes)
            if round_ + SLOTS < stream.rounds:
                peer.send(Drained(stream.number, round_))
            inlet.program.run(round_)
            marks.append(self.devices.mark(self.waits.timeout))
            self._fetched += nbytes
        peer.send(Fetched())

    def _read(self, rank: int, inlet: _Inlet, start: int, nbytes: int) -> Steps:
        # A rank that is to blame is found within the timeout. Waiting longer leaves the naming to that.
        peer, seconds = self.peers[rank], 2 * self.waits.timeout
        for done in range(0, nbytes, MAX_READ_BYTES):
            self._agent.read(rank, inlet.theirs, inlet.ours, start + done, min(nbytes - done, MAX_READ_BYTES))
            deadline = time.monotonic() + seconds
            yield True
            while not self._agent.landed(rank):
                if fault := self.waits.trouble(peer, awaited=False):
                    raise PeerError(fault)
                if time.monotonic() > deadline:
                    raise TimedOutError(
                        f"a NIXL read from {peer.name} hasn't ended in {seconds:g} s, which is twice the "
                        f"timeout, though that rank is alive; {ADVICE}",
                        ranks=[peer.name],
                    )
                yield False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """NIXL knows only that a connection has ended, perhaps because another rank failed and that ended the
        sync. Our own connections can say why, so they get a moment to."""
        try:
            yield
        except PeerLostError:
            deadline = time.monotonic() + min(self.waits.timeout / 4, 1)
            while time.monotonic() < deadline:
                self.waits.idle()
                for peer in self.peers.values():
                    if fault := self.waits.trouble(peer, awaited=False):
                        raise PeerError(fault) from None
            raise


def _ring_of(lane: Lane, offer: RegisteredRings) -> tuple[Place, Stream]:
    place, stream = offer.rings.get(lane.number, (None, None))
    if place is None or stream is None or not 0 < stream.slot <= stream.nbytes == lane.nbytes:
        raise ChangeoverError(
            f"trainer rank {lane.rank} would send other bytes than were planned; sync again"
        )
    return place, stream


class Nixl(Transport):
    routes = (Route("nixl", PCIE_COST + 2, lambda path: True, selectable=True, maps=False, require=library),)
    sending, receiving = NixlSending, NixlReceiving
    summed_by = "sending"
