"""Copies as one stream of bytes, cut into the slots of a ring.

Both ends compute this from the same copies and slot size, so no message describes a slot. The stream holds
the target's dtypes: values are cast as they are packed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from changeover.layout.records import Record, View, itemsize
from changeover.plan.copies import Copy

SLOTS = 2
ALIGNMENT = 16
Aligned = Annotated[int, msgspec.Meta(ge=0, le=1 << 44, multiple_of=ALIGNMENT)]
Medium = Literal["gpu", "host"]
"""A stream involves GPUs, and between ranks goes over NCCL; or it stays in host memory, and goes over
gloo."""
Rounds = dict[int, list[Copy]]


class Stream(Record, frozen=True):
    """Bytes of a trainer rank that pass through a ring, one slot in each round."""

    nbytes: Aligned
    medium: Medium
    rank: int
    gateway: int
    """The node whose ring the readers map. If that isn't the rank itself, both have a ring."""
    readers: tuple[int, ...] = ()
    """Of a feed, those who map the gateway's ring. Otherwise those who fetch it into a ring of their own."""
    number: int = 0
    slot: Aligned = 0
    """The coordinator gives it these two."""

    @property
    def fed(self) -> bool:
        return self.gateway != self.rank

    @property
    def rounds(self) -> int:
        return -(-self.nbytes // self.slot) if self.slot else 0

    @property
    def ring_bytes(self) -> int:
        return self.slot * min(SLOTS, self.rounds)


def _padded(copy: Copy) -> int:
    return -(-copy.nbytes // ALIGNMENT) * ALIGNMENT


def stream_bytes(copies: Iterable[Copy]) -> int:
    return sum(map(_padded, copies))


def as_read(copy: Copy) -> Copy:
    """All that a copy's bytes in a stream, and its checksum, depend on."""
    source = copy.source
    if copy.rows == 1:
        source = View(source.buffer, source.dtype, source.offset, (0, source.strides[1]))
    return Copy((), copy.rows, copy.columns, source, View(0, copy.target.dtype, 0, (0, 1)), copy.transform)


def _cut(copies: list[Copy], slot: int, ring: int, position: int) -> Iterator[tuple[int, Copy, View]]:
    """(round, part of a copy, its place in the buffer `ring`)."""
    for copy in copies:
        dtype = copy.target.dtype
        unit, elements, done = itemsize(dtype), copy.rows * copy.columns, 0
        while done < elements:
            round_, within = divmod(position + done * unit, slot)
            offset = (round_ % SLOTS * slot + within) // unit
            for part in copy.between(done, min(elements, done + (slot - within) // unit)):
                if copy.checksum is not None:
                    part = replace(part, checksum=(copy.checksum[0], done * unit // 4))
                yield round_, part, View(ring, dtype, offset, (part.columns, 1))
                offset, done = offset + part.rows * part.columns, done + part.rows * part.columns
        position += _padded(copy)


def rounds_of(copies: list[Copy], slot: int, start: int) -> set[int]:
    """Those in which `unpacking` has something to do."""
    found: set[int] = set()
    for copy in copies:
        found.update(range(start // slot, (start + copy.nbytes - 1) // slot + 1))
        start += _padded(copy)
    return found


def packing(copies: list[Copy], slot: int, ring: int) -> Rounds:
    """For each round, the copies from the sources into the ring."""
    rounds: Rounds = defaultdict(list)
    for round_, part, place in _cut(copies, slot, ring, 0):
        rounds[round_].append(replace(part, target=place))
    return rounds


def unpacking(copies: list[Copy], slot: int, ring: int, start: int = 0) -> Rounds:
    """For each round, the copies from the ring into the targets. They begin `start` bytes into the stream."""
    rounds: Rounds = defaultdict(list)
    for round_, part, place in _cut(copies, slot, ring, start):
        rounds[round_].append(Copy(part.tensors, part.rows, part.columns, place, part.target))
    return rounds
