"""The routes over torch.distributed. A trainer rank sends a feed to a gateway, whose ring the readers map.

On the network route the gateway is on another host. On the relay route it is the trainer rank on the reader's
own GPU, because the reader can't map the GPU that holds the source. Any rank can be a gateway.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from changeover.control.event_loop import Connection
from changeover.control.messages import Arrange, Keys, Message, Schedule, Size
from changeover.control.waits import PlanCut, Task
from changeover.errors import ChangeoverError, Fault
from changeover.kernels.program import check_bounds
from changeover.plan.copies import Copy
from changeover.plan.feeds import Cluster, Scope
from changeover.plan.routes import PCIE_COST, Route
from changeover.plan.stream import Stream, rounds_of, stream_bytes
from changeover.transports import imports
from changeover.transports.base import Half, Receiving, Sending, Transport
from changeover.transports.exchange import TOPIC, Exchange, GatewayRings, Subscribe
from changeover.transports.rings import Drain, Sections, Unpacker

_LEAST_SCOPES = {"relay": Scope.GPU, "network": Scope.PROCESS}
"""Whoever asks for the network within one host wants no memory shared."""


class FeedSections(Message, frozen=True):
    feeds: list[tuple[Stream, list[tuple[Size, int, list[Copy]]]]]
    """Those that one reader has a part in. Each part has a start, a lane's number, and copies as they are
    sent."""


class _Member(Half):
    """Of the plan's process groups, if this rank sends a feed or is a gateway."""

    _exchange: Exchange | None = None

    def rendezvous(self, keys: Keys) -> Keys:
        return self._exchange.rendezvous(keys) if self._exchange else super().rendezvous(keys)

    def start(self, absent: Collection[int]) -> list[Task]:
        if self._exchange is None:
            return []
        if self.aborted:
            raise PlanCut(Fault("its process group has been aborted"))
        task, self.lost = self._exchange.step(absent)
        return [task]

    def abort(self) -> None:
        if self._exchange is not None:
            self.aborted = True
            self._exchange.abort()

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()

    def _join(self, schedule: Schedule, outgoing: Sequence[tuple[Stream, str, list[Copy]]]) -> None:
        if schedule.groups:
            self._exchange = Exchange(self.context, schedule)
            self.lost = self._exchange.prepare(outgoing)


class CollectiveSending(_Member, Sending):
    def demands(self, request: Arrange) -> list[Stream]:
        cluster = Cluster(request.trainers, request.readers) if self.lanes else None
        self._feeds = cluster.feeds(self.lanes, _LEAST_SCOPES, rails=request.rails) if cluster else []
        return [feed.stream for feed in self._feeds]

    def prepare(self, schedule: Schedule, streams: Sequence[Stream]) -> None:
        outgoing = []
        parts: dict[int, dict[int, list[tuple[int, int, list[Copy]]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for index, (feed, stream) in enumerate(zip(self._feeds, streams, strict=True)):
            packed, start = [], 0
            for bundle in feed.bundles:
                for lane, copies in bundle.items():
                    parts[lane.reader][index].append((start, lane.number, copies))
                packed += copies
                start += stream_bytes(copies)
            outgoing.append((stream, feed.device, packed))
        for reader, found in parts.items():
            self.peers[reader].send(FeedSections([(streams[index], own) for index, own in found.items()]))
        self._join(schedule, outgoing)

    def bind(self, addresses: np.ndarray) -> None:
        if self._exchange is not None:
            self._exchange.packer.bind(addresses)


class CollectiveReceiving(_Member, Receiving):
    _unpacker: Unpacker | None = None
    _gateways: dict[int, Connection] | None = None

    def prepare(self, schedule: Schedule) -> None:
        self._unpacker = Unpacker(self.waits, self.devices, PlanCut)  # a gateway's failure isn't ours
        self._gateways = gateways = dict[int, Connection]()
        try:
            for node, (name, contact) in schedule.gateways.items():  # first, since they wait for it
                if not (peer := self.context.call(TOPIC, node, name, contact, local=bool(contact.local))):
                    raise PlanCut(Fault(f"{name} takes no connection from its own host"), Scope.PROCESS)
                gateways[node] = peer
            feeds = self._hear_sections()
        except PlanCut:
            for peer in gateways.values():
                peer.send(Subscribe({}))
            raise
        for node, peer in gateways.items():
            own = [(stream, sections) for stream, sections in feeds if stream.gateway == node]
            peer.send(Subscribe({stream.number: _rounds(stream, sections) for stream, sections in own}))
        self._join(schedule, ())
        for node, peer in gateways.items():
            self._map(self._unpacker, peer, [feed for feed in feeds if feed[0].gateway == node])

    def bind(self, addresses: np.ndarray) -> None:
        assert self._unpacker is not None
        self._unpacker.bind(addresses)

    def start(self, absent: Collection[int]) -> list[Task]:
        drains = [Drain(self._unpacker, background=True)] if self._unpacker and self.lanes else []
        return [*super().start(absent), *drains]

    def confirm(self) -> None:
        assert self._unpacker is not None
        self._unpacker.confirm()

    def close(self) -> None:
        if self._unpacker is not None:
            self._unpacker.imports.close()
        while self._gateways:
            self.waits.network.drop(self._gateways.popitem()[1])
        super().close()

    def _hear_sections(self) -> list[tuple[Stream, Sections]]:
        lanes = {lane.number: lane for lane in self.lanes}
        left = {lane: sum(copy.nbytes for copy in copies) for lane, copies in self.lanes.items()}
        feeds = []
        for peer in self.peers.values():
            for stream, parts in self.waits.expect(peer, FeedSections).feeds:
                sections: Sections = defaultdict(list)
                for start, number, copies in parts:
                    check_bounds(copies, "target", self.context.sizes)
                    if (
                        stream.gateway in (self._gateways or ())
                        and start + stream_bytes(copies) <= stream.nbytes
                    ):
                        sections[lanes[number].target_device].append((start, copies))
                        left[lanes[number]] -= sum(copy.nbytes for copy in copies)
                feeds.append((stream, sections))
        if missing := [lane.rank for lane, nbytes in left.items() if nbytes]:
            raise ChangeoverError(
                f"trainer rank {missing[0]} would send other bytes than were planned; sync again"
            )
        return feeds

    def _map(self, unpacker: Unpacker, gateway: Connection, feeds: list[tuple[Stream, Sections]]) -> None:
        shared = self.waits.expect(gateway, GatewayRings, PlanCut)
        with imports.descriptors_of(gateway, shared.segments) as fds:
            for device in {name for stream, sections in feeds if stream.medium == "gpu" for name in sections}:
                for gpu, probe in shared.probes.items():
                    if not imports.reaches(self.devices.named[device], gpu, probe, shared.process):
                        fault = Fault(f"{device} can't map the memory of {gateway.name} on {gpu}")
                        raise PlanCut(fault, Scope.PROCESS if gpu == device else Scope.GPU)
            for stream, sections in feeds:
                number = shared.rings[stream.number]
                unpacker.add(
                    gateway, stream, (shared.segments[number], fds[number], shared.process), sections
                )


def _rounds(stream: Stream, sections: Sections) -> list[int]:
    parts = (part for found in sections.values() for part in found)
    return sorted({round_ for start, copies in parts for round_ in rounds_of(copies, stream.slot, start)})


class Collective(Transport):
    routes = (
        Route("network", PCIE_COST + 1, lambda path: True, selectable=True, fed=True, maps=False),
        Route("relay", 2, lambda path: path.relayable, fed=True),
    )
    sending, receiving = CollectiveSending, CollectiveReceiving
