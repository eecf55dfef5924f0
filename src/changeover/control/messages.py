"""What ranks say to each other. Messages are typed data: decoding one runs no code of the sender's.

Trainer rank 0 is the coordinator. Each other rank says Ready when it enters `send` or `receive`, and then
answers the coordinator's requests:

              Request    Answer
    prepare   Check      Checked         are the tensors still the ones planned for?
              Describe   ShardMetadata   trainer ranks: what do you hold?             |
              Plan       ReadPlan        engine ranks: learn your layout, and plan    |
              Survey     Done            trainer ranks: which blocks to measure       | only when
              Listen     Done            trainer ranks: hear your readers' Pulls      | something
              Arrange    Demands         trainer ranks: which rings do you need?      | has changed
              Schedule   Done            share, map and compile                       |
              Keys       Keys            until the process groups have formed         |
              Measure    Maxima          trainer ranks: gather adapters, and measure blocks
              Maxima     Done            trainer ranks: turn the maxima into scales
    transfer  Transfer   Sent, Written   the first write. An engine rank then applies what has arrived.
    commit    Commit     Committed       engine ranks
              Finish                     trainer ranks

Anyone may say Failed, Heartbeat or Bye at any time. When a process group can't go on, the coordinator says
Cut. Ranks that are still at work answer Stranded, and it plans again for the replicas that are left.

An engine rank also has a data connection to each trainer rank that it reads, for each transport. That starts
with Pull, and carries Sums at each step. A transport declares any further messages in its own file.
"""

import os
import zlib
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Union

import msgspec

from changeover.errors import Fault
from changeover.layout.boxes import Box
from changeover.layout.records import Layout, Record
from changeover.plan.catalogue import Holder
from changeover.plan.copies import Copy
from changeover.plan.feeds import Placement, Scope
from changeover.plan.routes import Lane
from changeover.plan.scales import Blocks
from changeover.plan.stream import Medium, Stream

PROTOCOL = 5
MAX_RANKS = 1 << 16
MAX_NAMED = 1000
"""Tensors that a report names."""
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
Size = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]
Lost = dict[int, Fault | None]
"""The readers that a rank gave up on, and why. With None, the reader never connected."""
encode = msgspec.msgpack.encode


@cache
def _decoder() -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(Union[tuple(Message.__subclasses__())])  # noqa: UP007


def decode(body: bytes) -> "Message":
    return _decoder().decode(body)


def digest(value: object) -> int:
    """By which one rank checks that another has understood it."""
    return zlib.crc32(encode(value))


class Message(msgspec.Struct, tag=True, frozen=True):
    """A subclass can be sent as soon as it is declared. Its name must be unique."""

    phase: ClassVar[str | None] = None
    """The phase of a sync that this request begins."""

    def __init_subclass__(cls) -> None:
        _decoder.cache_clear()


class Hello(Message, frozen=True):
    """The first message on a connection."""

    protocol: int
    role: Literal["trainer", "engine", "relay", "data"]
    rank: Rank | None = None
    """A trainer's rank; an engine's rank in its own process group; for data, the reader's number."""
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] | None = None
    """The number of ranks in the trainer, or in the replica."""
    replica: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    pid: Size = 0
    endpoint: str = ""
    """Unique to its Sender or Receiver, whose older connection a new one replaces."""
    host: str = ""
    timeout: Seconds | None = None
    token: tuple[bool, str] = (False, "")
    """For a directory: whether it was given `token=`, and a hash of that or of CHANGEOVER_TOKEN."""
    group: str = ""
    """The same for the ranks of one process group."""
    served: bool = False
    """It had committed a version before it made this connection."""
    direct: bool = False
    """Its host's relay doesn't work."""
    topic: str = ""
    """For data: the plan, and what the connection is for."""
    name: str = ""
    """For data: what the coordinator calls the reader."""

    def describe(self, ip: str = "") -> str:
        """What its sender is called in errors."""
        if self.role == "trainer":
            return f"trainer rank {self.rank}"
        rank = "" if self.rank is None else f" {self.rank}"
        replica = "" if self.replica is None else f" of replica {self.replica!r}"
        return f"engine rank{rank} (pid {self.pid}{ip and ' at '}{ip}){replica}"


class Heartbeat(Message, frozen=True):
    busy: bool
    """Its sender has worked since the last one, and not just waited."""
    timeout: Seconds
    """Its sender's, which tells the other end how often to send its own."""


class Bye(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    fault: Fault


class Ready(Message, frozen=True):
    version: int | None = None
    broken: bool = False


class Reroute(Message, frozen=True):
    """The job is large, so connect again through your host's relay."""


class Check(Message, frozen=True):
    phase = "check"
    with_samples: bool = False


class Checked(Message, frozen=True):
    changed: bool
    samples: tuple[int, int] | None = None
    """Of a trainer rank: a digest of its replicated tensors' names, and one of their samples."""


class Describe(Message, frozen=True):
    phase = "plan"


class Segment(Record, frozen=True):
    """Memory that can be mapped: a GPU allocation, or with no handle, the message's next descriptor."""

    nbytes: Size
    handle: bytes = b""
    address: int = 0
    """For a reader in the same process, which can't open the handle."""
    lent: bool = False
    """It is an arena's chunk. Its descriptor comes at each step, and is given up before Written."""


class Probe(Record, frozen=True):
    """A small allocation on a GPU, and the bytes that it starts with."""

    segment: Segment
    content: bytes


class Contact(Record, frozen=True):
    """Where a rank listens. With a directory for an address, a trainer rank needs none of this."""

    host: str = ""
    """The same for all ranks that can share memory."""
    local: str = ""
    """The name of an abstract Unix socket."""
    ip: str = ""
    """Empty for the host in the address."""
    port: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)] = 0
    cumem: bool = msgspec.field(default_factory=lambda: os.environ.get("NCCL_CUMEM_ENABLE") != "0")
    """As in `Placement`."""


class Neighbour(Record, frozen=True):
    """What only the readers on a trainer rank's host need to know of it."""

    process: str
    probes: dict[str, Probe]
    gpu: str | None
    """The one from which it could use NCCL."""


class ShardMetadata(Message, frozen=True):
    layout: Layout
    holder: Holder
    neighbour: Neighbour
    contact: Contact
    digests: dict[str, bytes]
    """Of the tensors that an engine may leave out if it holds them. They last as long as the plan."""
    samples: dict[str, int]
    """Hashes by which to tell replicas from shards that look like them."""
    staging_bytes: int | None


class Plan(Message, frozen=True):
    """The same for all readers on a host."""

    phase = "plan"
    plan: str
    host: Rank
    readers: dict[str, tuple[Rank, str]]
    """By endpoint, each one's number and name."""
    catalogue: bytes
    contacts: list[Contact]
    neighbours: dict[int, Neighbour]


class ReadPlan(Message, frozen=True):
    sources: dict[str, list[Rank]]
    """By transport, the trainer ranks that it has sent a Pull."""
    fed: list[Rank]
    """Those whose bytes come through a gateway."""
    taken: dict[str, list[Box]]
    contact: Contact
    gpu: str | None
    format: str | None
    measured: dict[str, list[Box]]
    """The blocks whose scales the trainer has to work out."""


class Survey(Message, frozen=True):
    blocks: Blocks


class Listen(Message, frozen=True):
    plan: str
    readers: dict[str, list[Rank]]
    """By transport."""
    digest: int
    """Of this rank's layout, as the coordinator has it."""


class Arrange(Message, frozen=True):
    trainers: list[Placement]
    readers: dict[int, Placement]
    rails: bool


class Demands(Message, frozen=True):
    streams: list[Stream]


class Schedule(Message, frozen=True):
    verify: bool
    node: Size
    """This rank's number among all: the trainer's ranks have their own, and the readers follow."""
    streams: list[Stream]
    """Those that it demanded, in their order, with their slots sized."""
    incoming: list[Stream]
    """Those that it is the gateway of."""
    subscribers: list[Rank]
    """Their readers."""
    groups: dict[Medium, list[int]]
    """The nodes in each process group that it is in."""
    gateways: dict[int, tuple[str, Contact]]
    """Of the streams that it reads: the name of each, and where it listens."""
    finite_only: bool = False
    trainers: Size = 0
    """How many ranks the trainer has."""


class Done(Message, frozen=True):
    lost: Lost = {}


class Keys(Message, frozen=True):
    """What torch.distributed has put in a store since the last of these. They stand in for a shared one."""

    keys: dict[str, bytes]
    joined: bool = False


class Measure(Message, frozen=True):
    phase = "measure"


class Maxima(Message, frozen=True):
    maxima: bytes
    """A float32 for each block that the rank shares: from it, of its own part; to it, of the whole."""


class Transfer(Message, frozen=True):
    phase = "copy"
    absent: list[int]
    """The plan's readers that take no part."""


class Sent(Message, frozen=True):
    lost: Lost


class Written(Message, frozen=True):
    routes: dict[str, int]
    fallback: int
    skipped_bytes: int
    nonfinite: tuple[str, ...] = ()
    wire_bytes: int = 0


class Commit(Message, frozen=True):
    version: int


class Committed(Message, frozen=True):
    pass


class Finish(Message, frozen=True):
    version: int
    planned: bool
    written: Written
    """By all receivers."""


class Cut(Message, frozen=True):
    fault: Fault


class Stranded(Message, frozen=True):
    """This rank is well, but can't go on with this plan."""

    fault: Fault
    scope: Scope | None = None
    """If the cause is a ring that it can't map: whose it still might."""


class Pull(Message, frozen=True):
    lanes: list[tuple[Lane, list[Copy]]]


class Sums(Message, frozen=True):
    sums: bytes
    """A uint64 for each copy of the Pull."""
    digest: int
    """Of the Pull, as the trainer rank has it."""
