"""Choose how bytes travel between two devices, and divide the staging memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from changeover.layout.records import Record

Route = Literal["direct", "staged", "relay", "host"]
"""direct: the engine reads the source. staged: it reads a ring beside the source. relay: it reads the
ring of the trainer rank on its own GPU, which got the bytes from their holder. host: it reads a ring in
pinned host memory, because nothing else reaches it."""

HOST = "cpu"
SLOTS = 2
ALIGNMENT = 16
GPU_RING_BYTES = 1 << 30
HOST_RING_BYTES = 64 << 20
_SMALL_RING_BYTES = 16 << 20


class Lane(Record, frozen=True):
    """All that goes by one route from one device of a trainer rank to one device of an engine rank."""

    reader: int
    number: int
    """Its position among its reader's lanes."""
    rank: int
    route: Route
    via: int
    """The trainer rank whose memory the reader maps: `rank` itself, unless the lane is relayed."""
    source_device: str
    target_device: str
    nbytes: int
    """Its length as a stream through a ring."""
    slot: int = 0
    """The bytes in each slot of its ring."""

    @property
    def rounds(self) -> int:
        return -(-self.nbytes // self.slot) if self.slot else 0

    @property
    def ring_bytes(self) -> int:
        return self.slot * min(SLOTS, self.rounds)

    @property
    def on_host(self) -> bool:
        """Whether its ring is in host memory."""
        return self.route == "host" or HOST in (self.source_device, self.target_device)


@dataclass(frozen=True)
class Topology:
    """The host as one engine rank sees it. Devices are GPU UUIDs, or HOST."""

    reach: frozenset[tuple[str, str]]
    """The (trainer's GPU, own GPU) pairs for which mapping the former's memory has been seen to work."""
    relays: Mapping[int, str]
    """The trainer ranks that can pass bytes to each other, and the GPU of each."""

    def choose(self, rank: int, source: str, target: str, shareable: bool) -> tuple[Route, int]:
        """The route, and the trainer rank that the reader gets the bytes from."""
        if HOST in (source, target):
            return ("direct" if shareable and source == target else "staged"), rank
        if (source, target) in self.reach:
            return ("direct" if shareable else "staged"), rank
        if self.relays.get(rank) == source and (target, target) in self.reach:
            for other, device in self.relays.items():
                if device == target:
                    return "relay", other
        return "host", rank

    def distance(self, rank: int, source: str, target: str, shareable: bool) -> int:
        route, _ = self.choose(rank, source, target, shareable)
        if (source == HOST) != (target == HOST):
            route = "host"  # it crosses PCIe just the same
        return 2 * ("direct", "staged", "relay", "host").index(route) + (source != target)


def relay_ranks(devices: Sequence[str | None]) -> dict[int, str]:
    """The ranks that may form a communicator, from each rank's GPU. None may be in it twice."""
    first = {device: rank for rank, device in reversed(list(enumerate(devices))) if device is not None}
    return (
        {rank: device for device, rank in sorted(first.items(), key=lambda item: item[1])}
        if len(first) > 1
        else {}
    )


def share_rings(lanes: Sequence[Lane], budgets: Sequence[int | None]) -> list[Lane]:
    """Give each lane with a ring its slot size, so that no trainer rank exceeds its budget.

    Shares follow the lanes' lengths, so that they all finish in about the same number of rounds.
    """
    load: Counter[int] = Counter()
    count: Counter[int] = Counter()
    most: dict[int, int] = {}
    for lane in lanes:
        if lane.route != "direct":
            for rank in {lane.rank, lane.via}:
                load[rank] += lane.nbytes
                count[rank] += 1
                on_cpu = lane.source_device == lane.target_device == HOST
                most[rank] = max(most.get(rank, 0), HOST_RING_BYTES if on_cpu else GPU_RING_BYTES)

    def share(lane: Lane, rank: int) -> int:
        budget = budgets[rank] or min(most[rank], max(load[rank] // 4, _SMALL_RING_BYTES))
        # Every lane needs one aligned unit, however short it is. The rest is divided.
        spare = max(budget // SLOTS - ALIGNMENT * count[rank], 0)
        size = ALIGNMENT + spare * lane.nbytes // load[rank]
        unit = 512 if size >= 1 << 16 else ALIGNMENT
        return size // unit * unit

    return [
        lane
        if lane.route == "direct"
        else msgspec.structs.replace(
            lane, slot=min(share(lane, lane.rank), share(lane, lane.via), lane.nbytes)
        )
        for lane in lanes
    ]
