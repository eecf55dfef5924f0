"""A transport moves the bytes of some lanes. To add one, subclass `Transport` in a file beside this one.

Planning, the data connections, failure detection and verification are the same for all. For each plan, every
rank gets a half of every transport, with the lanes that were routed to it, which may be none. A half's
methods run in the order in which they stand here.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

import numpy as np

from changeover.control.address import Address
from changeover.control.event_loop import Connection
from changeover.control.messages import PROTOCOL, Arrange, Contact, Hello, Keys, Lost, Message, Schedule
from changeover.control.waits import Task, Waits
from changeover.deltas.bases import Bases
from changeover.deltas.landing import DeltaLanding
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.routes import Lane, Route
from changeover.plan.stream import Stream
from changeover.plugins import import_all
from changeover.transports.exports import Exports

M = TypeVar("M", bound=Message)
Lanes = Mapping[Lane, list[Copy]]
_transports: dict[str, type["Transport"]] = {}


@dataclass(frozen=True)
class Context:
    """One rank in one plan."""

    address: Address
    waits: Waits
    devices: Devices
    plan: str
    gpu: str | None
    """The one from which it could use NCCL."""
    sizes: Sequence[int]
    """The bytes of each of its buffers."""
    bases: Bases | None = None
    """Of a trainer rank that sends deltas."""
    exports: Exports | None = None
    """Of a trainer rank: where the buffers lie that are read in place."""
    reader: int = 0
    name: str = ""
    processes: Mapping[int, str] = field(default_factory=dict)
    """Of an engine rank: its number and name, and the process of each trainer rank on its host."""
    journal: DeltaLanding | None = None
    """Of an atomic engine rank: it takes the deltas, in place of the weights."""

    def call(
        self, topic: str, node: int, name: str, contact: Contact, *, local: bool = False
    ) -> Connection | None:
        """Open a data connection from an engine rank. The other end finds it with `hear`."""
        address = self.address
        if (sock := address.connect_locally(contact) if local else address.connect(node, contact)) is None:
            return None
        connection, timeout = address.loop.add(sock, name), self.waits.timeout
        topic = f"{self.plan}/{topic}"
        try:
            connection.send(
                Hello(PROTOCOL, "data", self.reader, timeout=timeout, topic=topic, name=self.name)
            )
        except BaseException:  # no caller has it yet, to close it
            address.loop.drop(connection)
            raise
        return connection

    def hear(
        self, topic: str, readers: Collection[int], kind: type[M]
    ) -> tuple[dict[int, Connection], dict[int, M], Lost]:
        """The connections that these readers open, the first message on each, and those who fail."""
        callers = self.waits.callers(f"{self.plan}/{topic}", readers)
        peers = {reader: peer for reader, peer in callers.items() if isinstance(peer, Connection)}
        answers, faults = self.waits.gather(peers.values(), kind)
        heard = {reader: answers[peer] for reader, peer in peers.items() if peer in answers}
        return peers, heard, {n: faults[peers[n]] if n in peers else None for n in readers if n not in heard}


class Half:
    """What the two halves have in common."""

    aborted = False
    """It can't run another step, so a new plan is needed."""

    def __init__(self, context: Context, peers: Mapping[int, Connection], lanes: Lanes) -> None:
        """`peers` has a connection to the other end of each lane, by reader or by trainer rank."""
        self.context, self.waits, self.devices = context, context.waits, context.devices
        self.peers, self.lanes = peers, lanes
        self.lost: Lost = {}
        """The readers that it has given up on, in `prepare` or in this step. They must hold up no other."""

    def rendezvous(self, keys: Keys) -> Keys:
        """After `prepare`, with what other ranks have returned from this, until all say that they have
        joined."""
        return Keys({}, joined=True)

    def bind(self, addresses: np.ndarray) -> None:
        """Where this rank's buffers are. Called before the first step, and again if they may have moved."""

    def start(self, absent: Collection[int]) -> list[Task]:
        """One step's work. The `absent` readers take no part."""
        return []

    def checksums(self) -> Mapping[Lane, np.ndarray]:
        """If its transport is `summed_by` it: those that this step's copies took, once they have ended."""
        return {}

    def abort(self) -> None:
        """After a failure: end every transfer, without help from another rank."""

    def close(self) -> None:
        """Release everything. No kernel is running by now."""


class Sending(Half):
    def demands(self, request: Arrange) -> list[Stream]:
        """The rings that it needs. The coordinator sizes their slots, within `staging_bytes`."""
        return []

    def prepare(self, schedule: Schedule, streams: Sequence[Stream]) -> None:
        """Allocate, and tell the readers what they need to know. `streams` are its demands, sized."""


class Receiving(Half):
    @property
    def suspects(self) -> list[Copy]:
        """If it verifies by itself: the copies that may have written a NaN or an infinity just now."""
        return []

    def wire_bytes(self) -> int:
        """What the last step brought it over a network."""
        known = routes()
        return sum(lane.nbytes for lane in self.lanes if not known[lane.route].maps)

    def prepare(self, schedule: Schedule) -> None:
        """Hear from the trainer ranks, map and compile."""

    def acquire(self) -> None:
        """At each step, before the first write, so that a failure here leaves the engine whole."""

    def confirm(self) -> None:
        """Once the copies have ended: raise if what they read may have changed under them."""

    def release(self) -> None:
        """At the end of a step that succeeded."""


class Transport:
    routes: ClassVar[Sequence[Route]]
    sending: ClassVar[type[Sending]]
    receiving: ClassVar[type[Receiving]]
    summed_by: ClassVar[Literal["sending", "receiving", "both"] | None] = None
    """The half that reads the trainer's tensors, if it takes their checksums in the same pass. Otherwise the
    trainer reads them once more. If it is the engine's half, the trainer vouches for a sample of each copy,
    which it reads once its own half's tasks are done. With "both", the halves verify by themselves."""

    def __init_subclass__(cls) -> None:
        _transports[cls.__name__] = cls


def transports() -> dict[str, type[Transport]]:
    """By name, the farthest first, so that the network is at work while nearer bytes are copied."""
    import_all("changeover.transports")
    return dict(sorted(_transports.items(), key=lambda item: (-max(r.cost for r in item[1].routes), item[0])))


def routes() -> dict[str, Route]:
    return {route.name: route for one in reversed(transports().values()) for route in one.routes}
