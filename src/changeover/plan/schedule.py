"""Size every ring of a plan within the staging budgets, and tell each rank of its own streams alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from changeover.plan.stream import ALIGNMENT, SLOTS, Medium, Stream
from changeover.progress import progress

GPU_RING_BYTES = 1 << 30
HOST_RING_BYTES = 64 << 20
_SMALL_RING_BYTES = 16 << 20
_LEAST_SLOT_BYTES = 256 << 10


def default_budget(load: int, most: int) -> int:
    return min(most, max(load // 4, _SMALL_RING_BYTES))


class Timetable:
    def __init__(self, demands: Sequence[Sequence[Stream]], budgets: Sequence[int | None]) -> None:
        """Both are by trainer rank. The least of the budgets also binds the readers that have rings."""
        streams = [stream for found in demands for stream in found]
        self.demanded: list[list[Stream]] = [[] for _ in demands]
        self.incoming: dict[int, list[Stream]] = {}
        """By gateway."""
        self.subscribers: dict[int, set[int]] = defaultdict(set)
        """By gateway, its readers."""
        self.gateways: dict[int, set[int]] = defaultdict(set)
        """By reader."""
        members: dict[Medium, set[int]] = defaultdict(set)
        for number, (stream, slot) in enumerate(zip(streams, _slots(streams, budgets), strict=True)):
            progress()
            sized = replace(stream, number=number, slot=slot, readers=())
            self.demanded[stream.rank].append(sized)
            if stream.fed:
                self.incoming.setdefault(stream.gateway, []).append(sized)
                self.subscribers[stream.gateway].update(stream.readers)
                members[stream.medium].update((stream.rank, stream.gateway))
        for gateway, readers in self.subscribers.items():
            for reader in readers:
                self.gateways[reader].add(gateway)
        self._groups = [(medium, nodes, sorted(nodes)) for medium, nodes in sorted(members.items())]

    def groups_of(self, node: int) -> dict[Medium, list[int]]:
        return {medium: ordered for medium, nodes, ordered in self._groups if node in nodes}


def _ring_owners(stream: Stream, trainers: int) -> tuple[int, ...]:
    if stream.fed:
        return stream.rank, stream.gateway
    return stream.rank, *(trainers + reader for reader in stream.readers)


def _slots(streams: Sequence[Stream], budgets: Sequence[int | None]) -> list[int]:
    """The largest slots with which no rank exceeds its budget.

    Shares follow the streams' lengths, so that they all finish in about the same number of rounds.
    """
    load: Counter[int] = Counter()
    count: Counter[int] = Counter()
    owners = [(stream, _ring_owners(stream, len(budgets))) for stream in streams]
    on_gpu = {node for stream, nodes in owners if stream.medium == "gpu" for node in nodes}
    networked = {node for _, nodes in owners if len(nodes) > 1 for node in nodes}
    for stream, nodes in owners:
        for node in nodes:
            load[node] += stream.nbytes
            count[node] += 1
    least, spare = min(filter(None, budgets), default=None), {}
    for node in load:
        most = GPU_RING_BYTES if node in on_gpu else HOST_RING_BYTES
        # Over a network, a round costs each end about as much as copying 10 MB does, so hosts have few.
        default = most if node in networked and node not in on_gpu else default_budget(load[node], most)
        budget = (budgets[node] if node < len(budgets) else least) or default
        # Every stream needs one aligned unit, however short it is. The rest is divided.
        spare[node] = max(budget // SLOTS - ALIGNMENT * count[node], 0)

    def share(nbytes: int, node: int) -> int:
        size = ALIGNMENT + spare[node] * nbytes // load[node]
        return size - size % (512 if size >= 1 << 16 else ALIGNMENT)

    sizes = [(s, min(s.nbytes, *[share(s.nbytes, node) for node in nodes])) for s, nodes in owners]
    # Feeds move in step. With the same number of rounds each, no link idles while another finishes.
    rounds = max((-(-stream.nbytes // size) for stream, size in sizes if stream.fed), default=1)
    return [
        min(size, max(-(-s.nbytes // (rounds * ALIGNMENT)) * ALIGNMENT, _LEAST_SLOT_BYTES)) if s.fed else size
        for s, size in sizes
    ]
