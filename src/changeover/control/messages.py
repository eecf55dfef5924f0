"""Every message that ranks exchange. They are typed data: decoding one runs no code of the sender's.

Trainer rank 0 leads. Each other rank has a control link to it, and answers what it asks:

    rank -> leader   Ready          it has entered send() or receive()
    Begin            Checked        are the tensors still the ones planned for?
    Describe         Offer          trainer ranks: what do you hold?              |
    Offers           Needs          engine ranks: learn your layout, and plan     | only when something
    Surveyed         Planned        for FP8: which blocks to measure              | has changed
    Pool             Bundles        with feeds: which bytes do readers share?     |
    Schedule         Planned        share, map and compile                        |
    Keys             Keys           with feeds, until their groups have formed    |
    Measure          Maxima         trainer ranks: gather adapters, and measure FP8 blocks
    Maxima           Planned        trainer ranks: turn the maxima into scales
    Go               Sent, Written  the first write comes after this
    Commit           Committed      engine ranks
    Finish                          trainer ranks

An engine rank also has a data link to each trainer rank that it reads: Pull and Attach once for each plan;
then at each step Lend, Filled and Drained for each slot of a ring, and Sums. It has a tap link to each
gateway that receives for it: Taps once, then Filled and Drained. Anyone may say Failed, Pulse or Bye at any
time.

When a feed can't go on, the leader says Cut. Ranks that are still at work answer Stranded, and the leader
plans again for the replicas that are left.
"""

from typing import Annotated, Literal

import msgspec

from changeover.layout.boxes import Box
from changeover.layout.records import Layout, Record
from changeover.plan.bundles import Taker
from changeover.plan.copies import Copy
from changeover.plan.feeds import Bundle, Feed, Medium, Scope
from changeover.plan.routes import Lane
from changeover.plan.scales import Survey

PROTOCOL = 3
MAX_RANKS = 1 << 16
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
Size = Annotated[int, msgspec.Meta(ge=0)]


class Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Hello(Message, frozen=True):
    """The first message on a link."""

    protocol: int
    role: Literal["trainer", "engine", "data", "tap"]
    rank: Rank | None = None
    """A trainer's rank; an engine's rank in its own process group; on other links, the reader's number."""
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] | None = None
    """The number of ranks in the trainer, or in the replica."""
    replica: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    plan: str = ""
    pid: Size = 0
    party: str = ""
    """Unique to its Sender or Receiver, whose older link a new one replaces."""
    host: str = ""

    def name(self, ip: str = "") -> str:
        """What its sender is called in errors."""
        if self.role == "trainer":
            return f"trainer rank {self.rank}"
        rank = "" if self.rank is None else f" {self.rank}"
        return f"engine rank{rank} (pid {self.pid}{ip and ' at '}{ip})" + (
            "" if self.replica is None else f" of replica {self.replica!r}"
        )


class Pulse(Message, frozen=True):
    """The sender is alive."""

    busy: bool
    """It has worked since its last pulse, and not just waited."""


class Bye(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    reason: str


class Ready(Message, frozen=True):
    version: int | None = None


class Begin(Message, frozen=True):
    pass


class Checked(Message, frozen=True):
    changed: bool


class Describe(Message, frozen=True):
    with_samples: bool


class Segment(Record, frozen=True):
    """Memory that can be mapped: a GPU allocation, or with no handle, the message's next descriptor."""

    nbytes: Size
    handle: bytes = b""
    address: int = 0
    """For a reader in the same process, which can't open the handle."""
    lent: bool = False
    """It is an arena's chunk. Its descriptor comes with each Lend, and is given up before Written."""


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


class Offer(Message, frozen=True):
    layout: Layout
    devices: list[str]
    """Each buffer's."""
    shareable: list[bool]
    tables: dict[str, int]
    """By device, the buffer of its FP8 scales."""
    digests: dict[str, bytes]
    """Of the tensors that an engine may leave out if it holds them. They last as long as the plan."""
    probes: dict[str, Probe]
    samples: dict[str, int]
    """Hashes by which to tell replicas from shards that look like them."""
    process: str
    contact: Contact
    gpu: str | None
    """The one from which this rank could use NCCL."""
    route: str | None
    staging_bytes: int | None


class Offers(Message, frozen=True):
    plan: str
    reader: Rank
    host: Rank
    """The number of the reader's host."""
    offers: msgspec.Raw
    """A list of Offer, encoded once for all readers. It comes last, so that their messages can share it."""


class Needs(Message, frozen=True):
    lanes: list[Lane]
    taken: dict[str, list[Box]]
    contact: Contact
    gpu: str | None
    measured: dict[str, list[Box]] = {}
    """The blocks whose FP8 scales the trainer has to work out."""


class Surveyed(Message, frozen=True):
    survey: Survey


class Pool(Message, frozen=True):
    plan: str
    lanes: list[Lane]
    readers: dict[int, str]
    """What to call each in an error."""
    pools: list[list[Taker]]


class Bundles(Message, frozen=True):
    bundles: list[Bundle]
    lost: dict[int, str]
    """The readers that this rank gave up on, and why."""


class Schedule(Message, frozen=True):
    plan: str
    lanes: list[Lane]
    readers: dict[int, str]
    verify: bool
    station: Size
    feeds: list[Feed]
    """Those that this rank sends, receives or reads."""
    groups: dict[Medium, list[int]]
    """The stations in each group that this rank is in."""
    gateways: dict[int, Contact]
    """Of the feeds that it reads."""
    trainers: Size
    """How many stations are trainer ranks."""


class Pull(Message, frozen=True):
    copies: dict[int, list[Copy]]
    """By lane number."""


class Attach(Message, frozen=True):
    segments: list[Segment]
    buffers: dict[int, tuple[Size, Size]]
    """The segment and offset of each buffer that is read directly."""
    rings: dict[int, Size]
    """The segment of each lane's ring."""
    bundles: dict[int, dict[int, list[Copy]]]
    """The copies of the lanes that travel in feeds, as they are sent: by bundle, then by lane."""


class Taps(Message, frozen=True):
    segments: list[Segment]
    rings: dict[int, Size]
    """The segment of each feed's ring."""
    process: str
    probes: dict[str, Probe]


class Planned(Message, frozen=True):
    lost: dict[int, str]


class Measure(Message, frozen=True):
    pass


class Maxima(Message, frozen=True):
    maxima: bytes
    """A float32 for each block that the rank shares: from it, of its own part; to it, of the whole."""


class Keys(Message, frozen=True):
    """What torch.distributed has put in a store since the last of these. They stand in for a shared one."""

    keys: dict[str, bytes]
    joined: bool = False


class Cut(Message, frozen=True):
    reason: str


class Stranded(Message, frozen=True):
    """This rank is well, but can't go on with this plan."""

    reason: str
    scope: Scope | None = None
    """If the cause is a ring that it can't map: whose it still might."""


class Go(Message, frozen=True):
    readers: list[int]


class Lend(Message, frozen=True):
    """It carries a descriptor for each segment that is lent, in their order."""


class Filled(Message, frozen=True):
    stream: int
    """The number of a lane, or on a tap link, of a feed."""
    round: int


class Drained(Message, frozen=True):
    stream: int
    round: int


class Sums(Message, frozen=True):
    sums: dict[int, bytes]
    """By lane number, a uint64 for each copy."""


class Sent(Message, frozen=True):
    lost: dict[int, str]


class Written(Message, frozen=True):
    routes: dict[str, int]
    fallback: int
    skipped_bytes: int = 0


class Commit(Message, frozen=True):
    version: int


class Committed(Message, frozen=True):
    pass


class Finish(Message, frozen=True):
    version: int
    routes: dict[str, int]
    fallback: int
    planned: bool
    skipped_bytes: int = 0


_decoder = msgspec.msgpack.Decoder(
    Hello | Pulse | Bye | Failed | Ready | Begin | Checked | Describe | Offer | Offers | Needs | Schedule
    | Pull | Attach | Planned | Go | Lend | Filled | Drained | Sums | Sent | Written | Commit | Committed
    | Finish | Surveyed | Measure | Maxima | Pool | Bundles | Taps | Keys | Cut | Stranded
)  # fmt: skip
decode = _decoder.decode
encode = msgspec.msgpack.encode
decode_offers = msgspec.msgpack.Decoder(Annotated[list[Offer], msgspec.Meta(max_length=MAX_RANKS)]).decode


def encode_parts(message: Message) -> tuple[bytes, memoryview]:
    """The encoding in two parts, of which the second is no copy."""
    if isinstance(message, Offers):
        return encode(msgspec.structs.replace(message, offers=msgspec.Raw())), memoryview(message.offers)
    return encode(message), memoryview(b"")
