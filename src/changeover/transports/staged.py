"""The staged routes: the trainer packs into a ring of its own, and the engine maps that and unpacks it.

The ring is beside the source. If the engine can't map memory there, the host route puts it in pinned memory.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from changeover.control.messages import Arrange, Message, Schedule, Segment, Size
from changeover.control.waits import PeerError, Task
from changeover.plan.routes import HOST, PCIE_COST, Lane, Route
from changeover.plan.stream import Stream
from changeover.transports.base import Receiving, Sending, Transport
from changeover.transports.exports import Parcel, Ring
from changeover.transports.imports import descriptors_of
from changeover.transports.rings import Audience, Drain, Fill, Packer, Unpacker


class SharedRings(Message, frozen=True):
    segments: list[Segment]
    rings: dict[int, tuple[Size, Stream]]
    """By lane number, its segment and its stream."""


class StagedSending(Sending):
    rings: Sequence[Ring] = ()

    def demands(self, request: Arrange) -> list[Stream]:
        return [Stream(x.nbytes, x.medium, x.rank, x.rank) for x in self.lanes]

    def prepare(self, schedule: Schedule, streams: Sequence[Stream]) -> None:
        self._streams = dict(zip(self.lanes, streams, strict=True))
        self.rings = rings = list[Ring]()
        for lane, stream in self._streams.items():
            on_host = lane.route == "host" or HOST in (lane.source_device, lane.target_device)
            rings.append(Ring(stream.ring_bytes, self.devices.named[lane.source_device], on_host=on_host))
            if lane.source_device == HOST != lane.target_device:
                rings[-1].part(0, stream.ring_bytes).zero_()  # pinning would clear its pages on one core
        parts = list(zip(self.lanes, streams, rings, strict=True))
        self._packer = Packer(
            self.devices,
            ((s, x.source_device, self.lanes[x], ring) for x, s, ring in parts),
            sums=schedule.verify,
        )
        for reader, peer in self.peers.items():
            parcel = Parcel()
            own = {
                x.number: (parcel.add(ring.segment, ring.fd), s) for x, s, ring in parts if x.reader == reader
            }
            peer.send(SharedRings(parcel.segments, own), parcel.descriptors)

    def bind(self, addresses: np.ndarray) -> None:
        self._packer.bind(addresses)

    def start(self, absent: Collection[int]) -> list[Task]:
        audience = Audience(self.waits, self.peers, absent)
        self.lost = audience.lost
        return [Fill(self.devices, self._packer, self._streams, audience)] if self.lanes else []

    def checksums(self) -> Mapping[Lane, np.ndarray]:
        return dict(zip(self.lanes, self._packer.checksums(), strict=True))

    def close(self) -> None:
        rings, self.rings = self.rings, ()
        with ExitStack() as stack:
            for ring in rings:
                stack.callback(ring.close)


class StagedReceiving(Receiving):
    unpacker: Unpacker | None = None

    def prepare(self, schedule: Schedule) -> None:
        self.unpacker = unpacker = Unpacker(self.waits, self.devices, PeerError)
        for rank, peer in self.peers.items():
            shared = self.waits.expect(peer, SharedRings)
            with descriptors_of(peer, shared.segments) as fds:
                for lane, copies in self.lanes.items():
                    if lane.rank == rank:
                        number, stream = shared.rings[lane.number]
                        ring = shared.segments[number], fds[number], self.context.processes[rank]
                        unpacker.add(peer, stream, ring, {lane.target_device: [(0, copies)]})

    def bind(self, addresses: np.ndarray) -> None:
        assert self.unpacker is not None
        self.unpacker.bind(addresses)

    def start(self, absent: Collection[int]) -> list[Task]:
        return [Drain(self.unpacker)] if self.unpacker and self.lanes else []

    def confirm(self) -> None:
        assert self.unpacker is not None
        self.unpacker.confirm()

    def close(self) -> None:
        if self.unpacker is not None:
            self.unpacker.imports.close()


class Staged(Transport):
    routes = (
        Route("staged", 1, lambda path: path.mappable, selectable=True),
        Route("host", PCIE_COST, lambda path: path.local),
    )
    sending, receiving = StagedSending, StagedReceiving
    summed_by = "sending"
