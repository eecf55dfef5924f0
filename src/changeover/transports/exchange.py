"""A rank's part in a plan's feeds: it packs and sends its own, and receives those it is the gateway of."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence

import torch

from changeover.background import may_spin
from changeover.control.event_loop import Connection
from changeover.control.messages import Keys, Lost, Message, Probe, Schedule, Segment, Size
from changeover.control.waits import Task
from changeover.memory.devices import Devices, Mark
from changeover.plan.copies import Copy
from changeover.plan.stream import SLOTS, Medium, Stream
from changeover.transports.base import Context
from changeover.transports.communicator import Communicator, Flight, Transfer
from changeover.transports.exports import Parcel, Ring, make_probe, process_name
from changeover.transports.rings import Audience, Packer

TOPIC = "gateway"
_CPU = torch.device("cpu")
_KEYS_SECONDS = 0.02


class Subscribe(Message, frozen=True):
    rounds: dict[int, list[int]]
    """By the number of a feed, the rounds that have something for this reader."""


class GatewayRings(Message, frozen=True):
    segments: list[Segment]
    rings: dict[int, Size]
    """The segment of each feed's ring."""
    process: str
    probes: dict[str, Probe]


class Exchange:
    def __init__(self, context: Context, schedule: Schedule) -> None:
        self._context, self._schedule = context, schedule
        self._waits, self._own = context.waits, schedule.node
        self._feeds: list[Stream] = []
        self._due: list[Stream] = []
        """Those whose gateways take part in this step."""
        self._readers: dict[int, list[tuple[int, Stream]]] = defaultdict(list)
        """By round, who wants which feed's slot."""
        self._rings: dict[int, Ring] = {}
        self._probe: Ring | None = None
        self.packer = Packer(context.devices, ())
        self._peers: dict[int, Connection] = {}
        self._communicators: dict[Medium, Communicator] = {}
        self._in_use = False
        """NCCL wouldn't stop, so its rings must stay."""

    def prepare(self, outgoing: Sequence[tuple[Stream, str, list[Copy]]]) -> Lost:
        """Each outgoing feed comes with the device of its sources, and the copies that pack it."""
        devices = self._context.devices
        users = [(feed, devices.named[name]) for feed, name, _ in outgoing]
        users += [(feed, self._device(feed.medium)) for feed in self._schedule.incoming]
        self._feeds = sorted((feed for feed, _ in users), key=lambda feed: feed.number)
        for feed, user in users:
            self._rings[feed.number] = Ring(feed.ring_bytes, user, on_host=feed.medium == "host")
        self.packer = Packer(devices, ((*one, self._rings[one[0].number]) for one in outgoing))
        return self._welcome()

    def rendezvous(self, theirs: Keys) -> Keys:
        """Answers once there is news, or after a moment, since another member may have some."""
        for medium, members in self._schedule.groups.items():
            if medium not in self._communicators:
                others = {node for f in self._feeds if f.medium == medium for node in (f.rank, f.gateway)}
                self._communicators[medium] = Communicator(
                    medium,
                    members,
                    self._own,
                    others - {self._own},
                    self._device(medium),
                    self._context.address,
                )
        deadline, groups = time.monotonic() + _KEYS_SECONDS, self._communicators.values()

        def news() -> Keys | None:
            joined = all(group.joining.landed() for group in groups)  # first, so that no key is missed
            keys = {key: value for group in groups for key, value in group.trade(theirs.keys).items()}
            return Keys(keys, joined) if keys or joined or time.monotonic() > deadline else None

        return self._waits.wait(news, poll=0.002)

    def step(self, absent: Collection[int]) -> tuple[Task, Lost]:
        self._due = [feed for feed in self._feeds if feed.gateway - self._schedule.trainers not in absent]
        audience = Audience(self._waits, self._peers, absent)
        return _Exchanging(self, self._context.devices, audience), audience.lost

    @property
    def rounds(self) -> int:
        return max((feed.rounds for feed in self._due), default=0)

    @property
    def polled(self) -> bool:
        return any(group.polled for group in self._communicators.values())

    def pack(self, round_: int) -> None:
        self.packer.run(round_)

    def packed_bytes(self, rounds: int) -> int:
        return sum(min(feed.nbytes, rounds * feed.slot) for feed in self._due if feed.rank == self._own)

    def start(self, round_: int) -> list[Flight]:
        flights = []
        for medium, group in self._communicators.items():
            due = [self._transfer(f, round_) for f in self._due if f.medium == medium and round_ < f.rounds]
            if due:
                flights.append(group.start(due))
        return flights

    def announce(self, round_: int, audience: Audience) -> None:
        for reader, feed in self._readers.get(round_, ()):
            audience.announce(reader, feed, round_)

    def abort(self) -> None:
        """End every transfer. Connections and rings stay, so that no other rank takes this one for dead."""
        while self._communicators:
            self._in_use |= not self._communicators.popitem()[1].close()

    def close(self) -> None:
        self.abort()
        while self._peers:
            self._waits.network.drop(self._peers.popitem()[1])
        rings = [*self._rings.values(), *filter(None, [self._probe])]
        self._rings, self._probe = {}, None
        for ring in rings if not self._in_use else ():
            ring.close()

    def _device(self, medium: Medium) -> torch.device:
        gpu = self._context.gpu
        return self._context.devices.named[gpu] if medium == "gpu" and gpu else _CPU

    def _transfer(self, feed: Stream, round_: int) -> Transfer:
        slot, sends = round_ % SLOTS, feed.rank == self._own
        part = self._rings[feed.number].part(
            slot * feed.slot, min(feed.slot, feed.nbytes - round_ * feed.slot)
        )
        return Transfer(part, feed.gateway if sends else feed.rank, sends, feed.number * SLOTS + slot)

    def _welcome(self) -> Lost:
        """Tell each reader where the rings are that this rank fills for it."""
        context, incoming = self._context, {feed.number: feed for feed in self._schedule.incoming}
        probes = {}
        if context.gpu and any(feed.medium == "gpu" for feed in incoming.values()):
            self._probe, probes[context.gpu] = make_probe(self._device("gpu"))
        self._peers, wishes, lost = context.hear(TOPIC, self._schedule.subscribers, Subscribe)
        for reader, wish in wishes.items():
            parcel, places = Parcel(), {}
            for number, rounds in wish.rounds.items():
                places[number] = parcel.add(self._rings[number].segment, self._rings[number].fd)
                for round_ in rounds:
                    self._readers[round_].append((reader, incoming[number]))
            self._peers[reader].send(
                GatewayRings(parcel.segments, places, process_name(), probes), parcel.descriptors
            )
        return lost


class _Exchanging(Task):
    """While a round is on the wire, the next is packed and the last is unpacked.

    Every node starts its rounds in order, each with all its sends and receives at once. So none can wait in a
    cycle.
    """

    background = True

    def __init__(self, exchange: Exchange, devices: Devices, audience: Audience) -> None:
        self._exchange, self._devices, self._audience = exchange, devices, audience
        self._rounds, self._landed, self._last_landing = exchange.rounds, 0, 0.0
        self._packs: deque[Mark] = deque()
        self._flights: deque[list[Flight]] = deque()

    @property
    def done(self) -> bool:
        return self._landed == self._rounds

    @property
    def progress(self) -> tuple[int, int]:
        return self._exchange.packed_bytes(self._landed), self._exchange.packed_bytes(self._rounds)

    @property
    def pause(self) -> float | None:
        if self._flights and self._exchange.polled:
            return 0 if may_spin() and time.monotonic() - self._last_landing < 0.2 else 0.001
        return self._packs[0].pause if self._packs and not self._packs[0].passed() else None

    def advance(self) -> bool:
        started = self._landed + len(self._flights)
        if self._flights and all(flight.landed(self._last_landing) for flight in self._flights[0]):
            self._flights.popleft()
            self._exchange.announce(self._landed, self._audience)
            self._landed, self._last_landing = self._landed + 1, time.monotonic()
        elif self._packs and self._packs[0].passed() and self._audience.free(started):
            self._packs.popleft()
            self._flights.append(self._exchange.start(started))
        elif started + len(self._packs) < min(self._rounds, self._landed + SLOTS):
            self._exchange.pack(started + len(self._packs))
            self._packs.append(self._devices.mark(self._audience.waits.timeout))
        else:
            return False
        return True
