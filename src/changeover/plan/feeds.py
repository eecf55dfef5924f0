"""Arrange the bytes that go over torch.distributed: who receives them for whom, and in which slots.

A *station* is any rank: the trainer's have their own numbers, and the readers follow. A *feed* is a stream
from a trainer rank to a *gateway*, the station that receives it into a ring on its readers' host.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Literal

from msgspec.structs import replace

from changeover.layout.records import Record
from changeover.plan.bundles import Taker
from changeover.plan.routes import ALIGNMENT, HOST, Demand, Lane, Stream, owners, slot_sizes

Medium = Literal["gpu", "host"]
"""NCCL between rings on GPUs, or gloo between rings in host memory."""
MAX_PEERS = 32
"""NCCL keeps buffers for each peer, and they never sleep. Past this, feeds follow rails."""
_LEAST_SLOT_BYTES = 256 << 10


class Scope(IntEnum):
    """Whose rings a reader can map."""

    HOST = 0
    GPU = 1
    PROCESS = 2


class Seat(Record, frozen=True):
    host: str
    gpu: str | None
    """The one from which it could use NCCL."""
    scope: Scope = Scope.HOST


class Bundle(Record, frozen=True):
    """Bytes of one trainer rank that the same lanes all take."""

    takers: list[Taker]
    nbytes: int


class Section(Record, frozen=True):
    """A bundle's place in a feed."""

    bundle: int
    start: int
    nbytes: int
    readers: list[int]


class Feed(Stream, frozen=True):
    number: int
    rank: int
    source_device: str
    gateway: int
    medium: Medium
    sections: list[Section]

    def readers_by_round(self) -> dict[int, set[int]]:
        found: dict[int, set[int]] = defaultdict(set)
        for section in self.sections:
            for round_ in range(
                section.start // self.slot, -(-(section.start + section.nbytes) // self.slot)
            ):
                found[round_].update(section.readers)
        return found


class Network:
    def __init__(self, trainers: Sequence[Seat], readers: Mapping[int, Seat], lanes: Iterable[Lane]) -> None:
        self._ranks = len(trainers)
        self._seats = dict(enumerate(trainers)) | {self._ranks + n: seat for n, seat in readers.items()}
        self._lanes = {(lane.reader, lane.number): lane for lane in lanes if lane.fed}
        # Trainer ranks come first: where one shares a GPU with a reader, it receives for that reader.
        stations = list(self._seats)
        self._owners = {
            gpu: stations[index] for gpu, index in owners([s.gpu for s in self._seats.values()]).items()
        }
        self._trainers_on: dict[str, list[int]] = defaultdict(list)
        for rank, seat in enumerate(trainers):
            self._trainers_on[seat.host].append(rank)

    def pools(self, rank: int) -> list[list[Taker]]:
        """A trainer rank's lanes, grouped with those that could read one ring."""
        found: dict[object, list[Taker]] = defaultdict(list)
        for taker, lane in self._lanes.items():
            if lane.rank == rank:
                host = self._seats[self._ranks + lane.reader].host
                within = (lane.target_device == HOST, lane.target_device, taker)[self._scope(lane)]
                found[lane.source_device, host, within].append(taker)
        return list(found.values())

    def feeds(self, bundles: Sequence[Sequence[Bundle]]) -> list[Feed]:
        """From each trainer rank's bundles. Their slots aren't sized yet."""
        feeds = self._feeds(bundles, rails=False)
        crowded = max(map(len, peers(feeds, "gpu").values()), default=0) > MAX_PEERS
        return self._feeds(bundles, rails=True) if crowded else feeds

    def _feeds(self, bundles: Sequence[Sequence[Bundle]], *, rails: bool) -> list[Feed]:
        """On rails, all that a trainer rank sends to a host goes to one gateway there."""
        ends: dict[str, list[int]] = defaultdict(list)
        for station in sorted(self._owners.values()) if rails else ():
            ends[self._seats[station].host].append(station)
        found: dict[tuple[int, str, int, Medium], list[Section]] = defaultdict(list)
        for rank, offered in enumerate(bundles):
            for number, bundle in enumerate(offered):
                if lanes := [self._lanes[taker] for taker in bundle.takers if taker in self._lanes]:
                    gateway, medium = self._gateway(lanes)
                    if rails and medium == "gpu" and self._scope(lanes[0]) == Scope.HOST:
                        choices = ends[self._seats[gateway].host]
                        gateway = choices[rank % len(choices)]
                    sections = found[rank, lanes[0].source_device, gateway, medium]
                    start = sections[-1].start + sections[-1].nbytes if sections else 0
                    sections.append(Section(number, start, bundle.nbytes, sorted({x.reader for x in lanes})))
        return [
            Feed(number, *key, sections, nbytes=sections[-1].start + sections[-1].nbytes)
            for number, (key, sections) in enumerate(found.items())
        ]

    def _gateway(self, lanes: list[Lane]) -> tuple[int, Medium]:
        """Which of the takers' stations receives depends on the sender, so that they share the work."""
        lane = sorted(lanes, key=lambda lane: lane.reader)[lanes[0].rank % len(lanes)]
        station = self._ranks + lane.reader
        host, alone = self._seats[station].host, self._scope(lane) == Scope.PROCESS
        owner = self._owners.get(lane.target_device, lane.rank)
        usable = owner == station or (owner != lane.rank and not alone and self._seats[owner].host == host)
        if usable and self._owners.get(lane.source_device) == lane.rank:
            return owner, "gpu"
        # A trainer rank outlives any replica, so the group needn't change when one fails.
        neighbours = [] if alone else [rank for rank in self._trainers_on[host] if rank != lane.rank]
        return (neighbours[lane.reader % len(neighbours)] if neighbours else station), "host"

    def _scope(self, lane: Lane) -> Scope:
        seat = self._seats[self._ranks + lane.reader]
        if lane.route == "relay":
            return max(seat.scope, Scope.GPU)
        # Whoever asks for the network within one host wants no memory shared.
        return Scope.PROCESS if seat.host == self._seats[lane.rank].host else seat.scope


def peers(feeds: Iterable[Feed], medium: Medium) -> dict[int, set[int]]:
    """The members of a medium's group, and whom each exchanges bytes with."""
    found: dict[int, set[int]] = defaultdict(set)
    for feed in feeds:
        if feed.medium == medium:
            found[feed.rank].add(feed.gateway)
            found[feed.gateway].add(feed.rank)
    return found


def share_rings(
    lanes: Sequence[Lane], feeds: Sequence[Feed], budgets: Sequence[int | None]
) -> tuple[list[Lane], list[Feed]]:
    """Give each ring its slot size. `budgets` are the trainer ranks'; the least also binds gateways."""
    staged = [lane for lane in lanes if lane.staged]
    demands = [Demand(x.nbytes, (x.rank,), x.source_device == x.target_device == HOST) for x in staged]
    demands += [Demand(feed.nbytes, (feed.rank, feed.gateway), feed.medium == "host") for feed in feeds]
    least = min(filter(None, budgets), default=None)
    sizes = slot_sizes(demands, {feed.gateway: least for feed in feeds} | dict(enumerate(budgets)))
    slots, most = dict(zip(staged, sizes, strict=False)), sizes[len(staged) :]
    # Feeds move in step. With the same number of rounds each, no link idles while another finishes.
    rounds = max((-(-feed.nbytes // size) for feed, size in zip(feeds, most, strict=True)), default=1)
    even = [max(-(-feed.nbytes // (rounds * ALIGNMENT)) * ALIGNMENT, _LEAST_SLOT_BYTES) for feed in feeds]
    return (
        [replace(lane, slot=slots.get(lane, 0)) for lane in lanes],
        [replace(feed, slot=min(limits)) for feed, *limits in zip(feeds, most, even, strict=True)],
    )
