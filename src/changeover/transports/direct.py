"""The direct route: the engine maps the trainer's own tensors, and one kernel copies from them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from changeover.control.messages import Message, Schedule, Segment, Size
from changeover.control.waits import Task
from changeover.kernels.program import Program, check_bounds, copier
from changeover.memory.chunk import Chunk
from changeover.plan.copies import Copy
from changeover.plan.routes import Route
from changeover.plan.stream import Stream
from changeover.transports.base import Receiving, Sending, Transport
from changeover.transports.exports import Parcel
from changeover.transports.imports import Imports, Window, borrowed, descriptors_of


class SharedBuffers(Message, frozen=True):
    segments: list[Segment]
    buffers: dict[int, tuple[Size, Size]]
    """The segment and offset of each."""


class Lend(Message, frozen=True):
    """It carries a descriptor for each segment that is lent, in their order."""


class DirectSending(Sending):
    def prepare(self, schedule: Schedule, streams: Sequence[Stream]) -> None:
        exports, read = self.context.exports, defaultdict[int, set[int]](set)
        assert exports is not None
        for lane, copies in self.lanes.items():
            read[lane.reader].update(copy.source.buffer for copy in copies)
        self._lent: dict[int, list[Chunk]] = {}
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
                self.peers[reader].send(Lend(), [chunk.descriptor() for chunk in chunks])
        return []


class DirectReceiving(Receiving):
    _imports: Imports | None = None

    def prepare(self, schedule: Schedule) -> None:
        self._imports = imports = Imports()
        self._windows: dict[int, list[list[Window]]] = {}
        """By trainer rank, for each segment that it lends: a window for each of our devices that reads it."""
        by_device: dict[str, list[Copy]] = defaultdict(list)
        for rank in self.peers:
            self._map(rank, imports, by_device)
        self._programs = [copier(self.devices.named[name], [copies]) for name, copies in by_device.items()]

    def bind(self, addresses: np.ndarray) -> None:
        assert self._imports is not None
        for program in self._programs:
            program.bind(self._imports.addresses, addresses)

    def acquire(self) -> None:
        """Map the chunks that the trainer lends for this step."""
        for rank, segments in self._windows.items():
            self.waits.expect(self.peers[rank], Lend)
            with borrowed(self.peers[rank], len(segments)) as fds:
                for fd, windows in zip(fds, segments, strict=True):
                    for window in windows:
                        window.open(fd)

    def start(self, absent: Collection[int]) -> list[Task]:
        return [_Copying(self._programs, sum(lane.nbytes for lane in self.lanes))] if self.lanes else []

    def release(self) -> None:
        """Unmap them. The trainer's sleep then really frees the memory."""
        for segments in self._windows.values():
            for windows in segments:
                for window in windows:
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
                    by_device[name] += found


class _Copying(Task):
    done = False

    def __init__(self, programs: list[Program], nbytes: int) -> None:
        self._programs, self._nbytes = programs, nbytes

    @property
    def progress(self) -> tuple[int, int]:
        return self._nbytes * self.done, self._nbytes

    def advance(self) -> bool:
        for program in self._programs:
            program.run(0)
        self.done = True
        return True


class Direct(Transport):
    routes = (
        Route("direct", 0, lambda path: path.mappable and path.shareable, selectable=True, in_place=True),
    )
    sending, receiving = DirectSending, DirectReceiving
