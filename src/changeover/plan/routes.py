"""Choose how bytes travel between two devices, and divide the staging memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import msgspec

from changeover.layout.records import Record

Route = Literal["direct", "staged", "relay", "host", "network"]
"""direct: the engine reads the source. staged: it reads a ring beside the source. relay: it reads the
ring of the trainer rank on its own GPU, which got the bytes from their holder. host: it reads a ring in
pinned host memory, because nothing else reaches it. network: the bytes come from another host."""

HOST = "cpu"
SLOTS = 2
ALIGNMENT = 16
GPU_RING_BYTES = 1 << 30
HOST_RING_BYTES = 64 << 20
_SMALL_RING_BYTES = 16 << 20
Aligned = Annotated[int, msgspec.Meta(ge=0, le=1 << 44, multiple_of=ALIGNMENT)]
_NEAREST_FIRST = ("direct", "staged", "relay", "host", "network")


class Stream(Record, frozen=True, kw_only=True):
    """Bytes that pass through a ring, one slot in each round."""

    nbytes: Aligned
    slot: Aligned = 0

    @property
    def rounds(self) -> int:
        return -(-self.nbytes // self.slot) if self.slot else 0

    @property
    def ring_bytes(self) -> int:
        return self.slot * min(SLOTS, self.rounds)


class Lane(Stream, frozen=True):
    """All that goes by one route from one device of a trainer rank to one device of an engine rank."""

    reader: int
    number: int
    """Its position among its reader's lanes."""
    rank: int
    route: Route
    source_device: str
    target_device: str

    @property
    def staged(self) -> bool:
        """Whether it has a ring of its own, which both ends map."""
        return self.route in ("staged", "host")

    @property
    def fed(self) -> bool:
        """Whether its bytes travel in feeds, over torch.distributed."""
        return self.route in ("relay", "network")

    @property
    def on_host(self) -> bool:
        """Whether its ring is in host memory."""
        return self.route == "host" or HOST in (self.source_device, self.target_device)


@dataclass(frozen=True)
class Topology:
    """The trainer as one engine rank sees it. Devices are GPU UUIDs, or HOST."""

    reach: frozenset[tuple[str, str]]
    """The (trainer's GPU, own GPU) pairs for which mapping the former's memory has been seen to work."""
    relays: Mapping[int, str]
    """The trainer ranks on this host that can pass bytes to each other, and the GPU of each."""
    remote: frozenset[int] = frozenset()
    """The trainer ranks that only the network reaches."""

    def choose(self, rank: int, source: str, target: str, shareable: bool) -> Route:
        if rank in self.remote:
            return "network"
        if HOST in (source, target):
            return "direct" if shareable and source == target else "staged"
        if (source, target) in self.reach:
            return "direct" if shareable else "staged"
        relayable = self.relays.get(rank) == source and target in self.relays.values()
        return "relay" if relayable and (target, target) in self.reach else "host"

    def distance(self, rank: int, source: str, target: str, shareable: bool) -> int:
        route = self.choose(rank, source, target, shareable)
        if route != "network" and (source == HOST) != (target == HOST):
            route = "host"  # it crosses PCIe just the same
        return 2 * _NEAREST_FIRST.index(route) + (source != target)


def owners(gpus: Sequence[str | None]) -> dict[str, int]:
    """The first of the ranks on each GPU. Only it may use NCCL, which refuses a GPU twice in one group."""
    return {gpu: rank for rank, gpu in reversed(list(enumerate(gpus))) if gpu is not None}


class Demand(NamedTuple):
    """A stream that needs a ring on each of some stations."""

    nbytes: int
    stations: tuple[int, ...]
    on_cpu: bool


def default_budget(load: int, most: int) -> int:
    return min(most, max(load // 4, _SMALL_RING_BYTES))


def slot_sizes(demands: Sequence[Demand], budgets: Mapping[int, int | None]) -> list[int]:
    """The largest slots with which no station exceeds its budget.

    Shares follow the streams' lengths, so that they all finish in about the same number of rounds.
    """
    load: Counter[int] = Counter()
    count: Counter[int] = Counter()
    most: dict[int, int] = {}
    for nbytes, stations, on_cpu in demands:
        for station in stations:
            load[station] += nbytes
            count[station] += 1
            most[station] = max(most.get(station, 0), HOST_RING_BYTES if on_cpu else GPU_RING_BYTES)

    def share(nbytes: int, station: int) -> int:
        budget = budgets.get(station) or default_budget(load[station], most[station])
        # Every stream needs one aligned unit, however short it is. The rest is divided.
        spare = max(budget // SLOTS - ALIGNMENT * count[station], 0)
        size = ALIGNMENT + spare * nbytes // load[station]
        unit = 512 if size >= 1 << 16 else ALIGNMENT
        return size // unit * unit

    return [min(nbytes, *(share(nbytes, station) for station in stations)) for nbytes, stations, _ in demands]
