"""The direct route: the engine maps the trainer's own tensors, and one kernel copies from them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import compress

import numpy as np
from msgspec.structs import replace

from changeover.control.event_loop import Connection
from changeover.control.messages import Lost, Message, Schedule, Segment, Size
from changeover.control.waits import Task, Waits
from changeover.errors import Fault, VerificationError
from changeover.kernels.program import Program, check_bounds, copier, summing_copier
from changeover.memory.chunk import Chunk
from changeover.memory.devices import Mark
from changeover.plan.copies import Copy
from changeover.plan.routes import Lane, Route
from changeover.plan.stream import Stream
from changeover.transports.base import Receiving, Sending, Transport
from changeover.transports.exports import Exports, Parcel
from changeover.transports.imports import Imports, Window, borrowed, descriptors_of


class SharedBuffers(Message, frozen=True):
    segments: list[Segment]
    buffers: dict[int, tuple[Size, Size]]
    """The segment and offset of each."""


class Lend(Message, frozen=True):
    """It carries a descriptor for each segment that is `fresh`."""

    fresh: list[bool]
    """For each segment that is lent. If it isn't, the mapping that the reader has kept is still right."""
    stay: list[bool]
    """The reader may keep it mapped after this step."""


class Copied(Message, frozen=True):
    """In a verified sync: the reader is done with the trainer's tensors."""


class DirectSending(Sending):
    def prepare(self, schedule: Schedule, streams: Sequence[Stream]) -> None:
        exports, read = self.context.exports, defaultdict[int, set[int]](set)
        assert exports is not None
        for lane, copies in self.lanes.items():
            read[lane.reader].update(copy.source.buffer for copy in copies)
        self._verify = schedule.verify
        self._lent: dict[int, list[Chunk]] = {}
        self._kept: dict[int, dict[Chunk, int]] = {}
        """By reader: the chunks that it keeps mapped, and how often each had slept by then."""
        for reader, buffers in read.items():
            parcel, places = Parcel(), {}
            for buffer in buffers:
                segment, fd, offset = exports.places[buffer]
                places[buffer] = parcel.add(segment, fd), offset
            self._lent[reader] = [exports.chunks[segment] for segment in parcel.segments if segment.lent]
            self.peers[reader].send(SharedBuffers(parcel.segments, places), parcel.descriptors)

    def start(self, absent: Collection[int]) -> list[Task]:
        for reader, chunks in self._lent.items():
            if chunks and reader not in absent:
                fresh = [self._kept.get(reader, {}).get(chunk) != chunk.sleeps for chunk in chunks]
                descriptors = [chunk.descriptor() for chunk in compress(chunks, fresh)]
                self.peers[reader].send(Lend(fresh, [chunk.stays for chunk in chunks]), descriptors)
                self._kept[reader] = {chunk: chunk.sleeps for chunk in chunks if chunk.stays}
                for chunk in chunks:
                    chunk.mapped_elsewhere = chunk.stays
        self.lost, exports = {}, self.context.exports
        peers = {reader: peer for reader, peer in self.peers.items() if reader not in absent}
        return (
            [_Vouching(self.waits, peers, exports, self.lost)] if self._verify and peers and exports else []
        )


class _Vouching(Task):
    """While the readers copy, make sure that what they have mapped is still our memory. Then wait for them,
    so that a write at any time during their copies shows in the samples and the version counters."""

    background = True

    def __init__(self, waits: Waits, peers: dict[int, Connection], exports: Exports, lost: Lost) -> None:
        self._waits, self._peers, self._exports, self._lost, self._looked = waits, peers, exports, lost, False

    @property
    def done(self) -> bool:
        return not self._peers

    def advance(self) -> bool:
        if not self._looked and self._exports.recycled(thorough=True):
            raise VerificationError(
                "memory that the engine has mapped was freed, and other memory put at its address; sync again"
            )
        self._looked, before = True, len(self._peers)
        for reader, peer in list(self._peers.items()):
            if (answer := self._waits.poll(peer, Copied)) is not None:
                del self._peers[reader]
                if isinstance(answer, Fault):
                    self._lost[reader] = answer
        return len(self._peers) < before


class DirectReceiving(Receiving):
    _imports: Imports | None = None

    def prepare(self, schedule: Schedule) -> None:
        self._imports = imports = Imports()
        self._windows: dict[int, list[list[Window]]] = {}
        """By trainer rank, for each segment that it lends: a window for each of our devices that reads it."""
        self._verify = schedule.verify
        self._places: dict[Lane, slice] = {}
        """Of each lane's copies among its device's."""
        by_device: dict[str, list[Copy]] = defaultdict(list)
        for rank in self.peers:
            self._map(rank, imports, by_device)
        named = self.devices.named
        self._programs = {
            name: summing_copier(named[name], copies) if self._verify else copier(named[name], [copies])
            for name, copies in by_device.items()
        }

    def bind(self, addresses: np.ndarray) -> None:
        assert self._imports is not None
        for program in self._programs.values():
            program.bind(self._imports.addresses, addresses)

    def acquire(self) -> None:
        """Map the chunks that the trainer lends for this step."""
        self._leaving: list[Window] = []
        for rank, segments in self._windows.items():
            lend = self.waits.expect(self.peers[rank], Lend)
            with borrowed(self.peers[rank], sum(lend.fresh)) as fds:
                unclaimed = iter(fds)
                for windows, fresh, stays in zip(segments, lend.fresh, lend.stay, strict=True):
                    fd = next(unclaimed) if fresh else None
                    for window in windows:
                        window.open(fd)
                    self._leaving += [] if stays else windows

    def start(self, absent: Collection[int]) -> list[Task]:
        return [_Copying(self, list(self._programs.values()), self._verify)] if self.lanes else []

    def checksums(self) -> Mapping[Lane, np.ndarray]:
        sums = {name: program.checksums() for name, program in self._programs.items()}
        return {lane: sums[lane.target_device][place] for lane, place in self._places.items()}

    def release(self) -> None:
        """Unmap those that are about to sleep, so that their sleep really frees the memory."""
        for window in self._leaving:
            window.shut()

    def close(self) -> None:
        if self._imports is not None:
            self._imports.close()

    def _map(self, rank: int, imports: Imports, by_device: dict[str, list[Copy]]) -> None:
        shared = self.waits.expect(self.peers[rank], SharedBuffers)
        windows: dict[int, list[Window]] = {
            n: [] for n, segment in enumerate(shared.segments) if segment.lent
        }
        if windows:
            self._windows[rank] = list(windows.values())
        mapped: dict[tuple[int, str], int] = {}

        def source(number: int, offset: int, name: str) -> int:
            segment, device = shared.segments[number], self.devices.named[name]
            if (number, name) not in mapped and segment.lent:
                windows[number].append(imports.window(segment, device))
                mapped[number, name] = windows[number][-1].address
            elif (number, name) not in mapped:
                mapped[number, name] = imports.map(segment, fds[number], self.context.processes[rank], device)
            return imports.number(mapped[number, name] + offset, segment.nbytes - offset)

        with descriptors_of(self.peers[rank], shared.segments) as fds:
            for lane, copies in self.lanes.items():
                if lane.rank == rank:
                    name = lane.target_device
                    ours = {b: source(*shared.buffers[b], name) for b in {c.source.buffer for c in copies}}
                    found = [
                        replace(c, source=replace(c.source, buffer=ours[c.source.buffer])) for c in copies
                    ]
                    check_bounds(found, "source", imports.sizes)
                    self._places[lane] = slice(len(by_device[name]), len(by_device[name]) + len(found))
                    by_device[name] += found


class _Copying(Task):
    done = False

    def __init__(self, half: Receiving, programs: list[Program], tells: bool) -> None:
        self._half, self._programs, self._tells = half, programs, tells
        self._mark: Mark | None = None

    @property
    def progress(self) -> tuple[int, int]:
        nbytes = sum(lane.nbytes for lane in self._half.lanes)
        return nbytes * self.done, nbytes

    @property
    def pause(self) -> float | None:
        return self._mark.pause if self._mark else None

    def advance(self) -> bool:
        half = self._half
        if self._mark is None:
            for program in self._programs:
                program.run(0)
            self._mark = half.devices.mark(half.waits.timeout) if self._tells else None
        elif self._mark.passed():
            half.waits.network.broadcast(half.peers.values(), Copied())
            self._mark = None
        else:
            return False
        self.done = self._mark is None
        return True


class Direct(Transport):
    routes = (
        Route("direct", 0, lambda path: path.mappable and path.shareable, selectable=True, in_place=True),
    )
    sending, receiving = DirectSending, DirectReceiving
    summed_by = "receiving"
