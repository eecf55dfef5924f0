"""A trainer rank's part in one plan: it shares its sources, fills its rings and takes checksums."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from changeover.control.messages import Attach, Lend, Sums
from changeover.control.peer import Peer
from changeover.control.switchboard import Switchboard
from changeover.kernels.program import Checksummer, checksummer
from changeover.memory.chunk import Chunk
from changeover.memory.devices import Devices, Mark
from changeover.plan.bundles import Taker
from changeover.plan.copies import Copy
from changeover.plan.routes import SLOTS, Lane
from changeover.plan.stream import as_read
from changeover.transports.exports import Exports, Parcel, Ring
from changeover.transports.rings import Audience, Packer
from changeover.transports.station import Exchange, Station

_NOWHERE = np.zeros(0, dtype=np.int64)


class Supply:
    def __init__(
        self, board: Switchboard, devices: Devices, links: Mapping[int, Peer], station: Station | None
    ) -> None:
        """`links` are the data links, by reader."""
        self._board, self._devices, self._links, self._station = board, devices, links, station
        self._rings: dict[Lane, Ring] = {}
        self._lent: dict[int, list[Chunk]] = {}
        self._packer = Packer(devices, ())
        self._summers: list[tuple[Checksummer, dict[Lane, np.ndarray]]] = []
        self._tasks: list[_Filling | Exchange] = []
        self._summed = False

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes that this step has passed through rings, and all that it will."""
        figures = [task.progress for task in self._tasks]
        return sum(done for done, _ in figures), sum(total for _, total in figures)

    def prepare(self, copies: Mapping[Lane, list[Copy]], verify: bool) -> None:
        for lane in copies:
            if lane.staged:
                user = self._devices.named[lane.source_device]
                self._rings[lane] = Ring(lane.ring_bytes, user, on_host=lane.on_host)
        self._packer = Packer(
            self._devices,
            ((lane, lane.source_device, copies[lane], ring) for lane, ring in self._rings.items()),
        )
        for name in {lane.source_device for lane in copies} if verify else ():
            distinct: dict[Copy, int] = {}  # readers often want the same bytes
            numbers = {
                lane: np.array(
                    [distinct.setdefault(as_read(c), len(distinct)) for c in found], dtype=np.int64
                )
                for lane, found in copies.items()
                if lane.source_device == name
            }
            self._summers.append(
                (checksummer(self._devices.named[name], list(distinct), read_back=False), numbers)
            )

    def attach(
        self,
        exports: Exports,
        direct: Mapping[int, Collection[int]],
        bundles: Sequence[Mapping[Taker, list[Copy]]],
    ) -> None:
        """Tell each reader where its rings are, the buffers that it reads directly, and its bundles."""
        shares: dict[int, dict[int, dict[int, list[Copy]]]] = defaultdict(lambda: defaultdict(dict))
        for number, bundle in enumerate(bundles):
            for (reader, lane), copies in bundle.items():
                shares[reader][number][lane] = copies
        for reader, link in self._links.items():
            parcel, places = Parcel(), {}
            for buffer in direct.get(reader, ()):
                segment, fd, offset = exports.places[buffer]
                places[buffer] = parcel.add(segment, fd), offset
            rings = {
                lane.number: parcel.add(ring.segment, ring.fd)
                for lane, ring in self._rings.items()
                if lane.reader == reader
            }
            self._lent[reader] = [exports.chunks[segment] for segment in parcel.segments if segment.lent]
            link.send(Attach(parcel.segments, places, rings, shares[reader]), parcel.descriptors)

    def bind(self, sources: np.ndarray) -> None:
        self._packer.bind(sources)
        if self._station is not None:
            self._station.bind(sources)
        for summer, _ in self._summers:
            summer.bind(sources, _NOWHERE)

    def sum_ahead(self) -> None:
        """Take the next step's checksums now. The sources mustn't change until it has run."""
        self._sum()
        self._summed = True

    def run(self, readers: Collection[int]) -> dict[int, str]:
        """One step. Returns the readers that failed on the way; the others aren't held up by them."""
        board, summed, self._summed = self._board, self._summed, False
        for reader, chunks in self._lent.items():
            if chunks and reader in readers:
                self._links[reader].send(Lend(), [chunk.descriptor() for chunk in chunks])
        tasks: list[_Filling | Exchange] = [self._station.step(readers)] if self._station else []
        if self._rings:
            audience = Audience(board, self._links, readers)
            tasks.append(_Filling(board, self._devices, self._packer, list(self._rings), audience))
        self._tasks = tasks
        if self._station is not None and not self._rings:  # checksums are free while the first slots travel
            while tasks[0].advance():
                pass
        else:
            board.drive(tasks)
        if not summed:
            self._sum()
        board.drive(tasks)
        if self._summers:
            self._devices.wait(board.timeout)
        sums: dict[int, dict[int, bytes]] = defaultdict(dict)
        for summer, numbers in self._summers:
            found = summer.checksums()
            for lane, chosen in numbers.items():
                sums[lane.reader][lane.number] = found[chosen].tobytes()
        for reader in sums.keys() & readers:
            self._links[reader].send(Sums(sums[reader]))
        return {reader: why for task in tasks for reader, why in task.audience.lost.items()}

    def close(self) -> None:
        while self._rings:
            self._rings.popitem()[1].close()

    def _sum(self) -> None:
        for summer, _ in self._summers:
            summer.run(0)


class _Filling:
    """The task of packing into each slot as soon as it is free, and announcing it as soon as it is full.

    Packing never waits for the previous pack, so the GPU always has work queued. Where both sides share
    a GPU, it then switches between their contexts once a ring, not once a slot.
    """

    def __init__(
        self, board: Switchboard, devices: Devices, packer: Packer, lanes: list[Lane], audience: Audience
    ) -> None:
        self._board, self._devices, self._packer, self._lanes = board, devices, packer, lanes
        self.audience = audience
        self._rounds, self._packed = max(lane.rounds for lane in lanes), 0
        self._in_flight: deque[Mark] = deque()

    @property
    def done(self) -> bool:
        return self._packed == self._rounds and not self._in_flight

    @property
    def progress(self) -> tuple[int, int]:
        lanes = self._lanes
        return sum(min(x.nbytes, self._packed * x.slot) for x in lanes), sum(x.nbytes for x in lanes)

    @property
    def pause(self) -> float | None:
        return self._in_flight[0].pause if self._in_flight else None

    def advance(self) -> bool:
        in_flight = self._in_flight
        if in_flight and in_flight[0].passed():
            round_ = self._packed - len(in_flight)
            in_flight.popleft()
            for lane in self._lanes:
                if round_ < lane.rounds:
                    self.audience.announce(lane.reader, lane.number, round_, lane.rounds)
        elif self._packed < self._rounds and len(in_flight) < SLOTS and self.audience.free(self._packed):
            self._packer.run(self._packed)
            in_flight.append(self._devices.mark(self._board.timeout))
            self._packed += 1
        else:
            return False
        return True
