"""Arrange the bytes that go over torch.distributed: who receives them for whom.

A *node* is any rank: the trainer's have their own numbers, and the readers follow. A *feed* is a stream from
a trainer rank to a *gateway*, the node that receives it into a ring on its readers' host. Each trainer rank
arranges its own feeds, from the placement of every node.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from changeover.layout.records import Record
from changeover.plan.bundles import bundle
from changeover.plan.copies import Copy
from changeover.plan.routes import HOST, Lane
from changeover.plan.stream import Medium, Stream, stream_bytes
from changeover.progress import progress

MAX_PEERS = 32
"""NCCL keeps buffers for each peer, and they never sleep. Past this, feeds follow rails."""


class Scope(IntEnum):
    """Whose rings a reader can map."""

    HOST = 0
    GPU = 1
    PROCESS = 2


class Placement(Record, frozen=True):
    host: str
    gpu: str | None
    """The one from which it could use NCCL."""
    scope: Scope = Scope.HOST
    cumem: bool = True
    """Whether NCCL may use virtual memory there. Members on one host must agree, and engines often turn it
    off."""


class Feed(NamedTuple):
    stream: Stream
    device: str
    """Of its sources."""
    bundles: list[dict[Lane, list[Copy]]]
    """In the order in which they are sent. All lanes of one bundle read the same bytes."""


def owners(gpus: Sequence[str | None]) -> dict[str, int]:
    """The first of the ranks on each GPU. Only it may use NCCL, which refuses a GPU twice in one group."""
    return {gpu: rank for rank, gpu in reversed(list(enumerate(gpus))) if gpu is not None}


class Cluster:
    def __init__(self, trainers: Sequence[Placement], readers: Mapping[int, Placement]) -> None:
        self._ranks = len(trainers)
        self._nodes = dict(enumerate(trainers)) | {self._ranks + n: one for n, one in readers.items()}
        # Trainer ranks come first: where one shares a GPU with a reader, it receives for that reader.
        nodes = list(self._nodes)
        self.owners = {gpu: nodes[n] for gpu, n in owners([one.gpu for one in self._nodes.values()]).items()}
        first: dict[str, int] = {}
        for gpu, node in sorted(self.owners.items(), key=lambda item: item[1]):
            own = self._nodes[node]
            if own.cumem != self._nodes[other := first.setdefault(own.host, node)].cumem:
                self.owners[gpu] = other  # which receives for it, where it can
        self._trainers_on: dict[str, list[int]] = defaultdict(list)
        self._owners_on: dict[str, list[int]] = defaultdict(list)
        for rank, one in enumerate(trainers):
            self._trainers_on[one.host].append(rank)
        for node in sorted(set(self.owners.values())):
            self._owners_on[self._nodes[node].host].append(node)

    def feeds(
        self, lanes: Mapping[Lane, list[Copy]], least: Mapping[str, Scope], *, rails: bool
    ) -> list[Feed]:
        """For one trainer rank's lanes. On `rails`, all that it sends to a host goes to one gateway there.

        `least` has the scope that a route imposes on a reader on the trainer rank's own host.
        """
        pools: dict[tuple[str, str, Scope, object], dict[Lane, list[Copy]]] = defaultdict(dict)
        for lane, copies in lanes.items():
            if (reader := self._nodes.get(self._ranks + lane.reader)) is not None:
                local = reader.host == self._nodes[lane.rank].host
                scope = max(reader.scope, least[lane.route]) if local else reader.scope
                sharers = (lane.target_device == HOST, lane.target_device, lane)[scope]
                pools[lane.source_device, reader.host, scope, sharers][lane] = copies
        found: dict[tuple[int, str, int, Medium], list[dict[Lane, list[Copy]]]] = defaultdict(list)
        for (device, host, scope, _), pool in pools.items():
            progress()
            for shared in bundle(pool):
                rank = next(iter(shared)).rank
                gateway, medium = self._gateway(list(shared), scope)
                if rails and medium == "gpu" and scope == Scope.HOST:
                    gateway = self._owners_on[host][rank % len(self._owners_on[host])]
                found[rank, device, gateway, medium].append(shared)
        feeds = []
        for (rank, device, gateway, medium), bundles in found.items():
            nbytes = sum(stream_bytes(next(iter(shared.values()))) for shared in bundles)
            readers = tuple(sorted({lane.reader for shared in bundles for lane in shared}))
            feeds.append(Feed(Stream(nbytes, medium, rank, gateway, readers), device, bundles))
        return feeds

    def _gateway(self, lanes: list[Lane], scope: Scope) -> tuple[int, Medium]:
        """Which of the readers' nodes receives depends on the sender, so that they share the work."""
        lane = sorted(lanes, key=lambda lane: lane.reader)[lanes[0].rank % len(lanes)]
        node = self._ranks + lane.reader
        host, alone = self._nodes[node].host, scope == Scope.PROCESS
        owner = self.owners.get(lane.target_device, lane.rank)
        maps = scope == Scope.HOST or (not alone and self._nodes[owner].gpu == lane.target_device)
        usable = owner == node or (owner != lane.rank and maps and self._nodes[owner].host == host)
        own = (
            self.owners.get(lane.source_device) == lane.rank
            and self._nodes[lane.rank].gpu == lane.source_device
        )
        if usable and own:
            return owner, "gpu"
        # A trainer rank outlives any replica, so the group needn't change when one fails.
        neighbours = [] if alone else [rank for rank in self._trainers_on[host] if rank != lane.rank]
        return (neighbours[lane.reader % len(neighbours)] if neighbours else node), "host"


def needs_rails(
    trainers: Sequence[Placement], readers: Mapping[int, Placement], fed: Mapping[int, Sequence[int]]
) -> bool:
    """Whether any GPU could otherwise have too many NCCL peers. `fed` has each reader's trainer ranks."""
    peers: dict[int, set[int]] = defaultdict(set)
    gpus = Cluster(trainers, readers).owners
    for reader, ranks in fed.items():
        if (owner := gpus.get(readers[reader].gpu or "")) is not None:
            for rank in ranks:
                peers[rank].add(owner)
                peers[owner].add(rank)
                if max(len(peers[rank]), len(peers[owner])) > MAX_PEERS:
                    return True
    return False
