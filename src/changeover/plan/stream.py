"""A lane's copies as one stream of bytes, cut into the slots of a ring.

Both ends compute this from the same copies and slot size, so no message describes a slot. The stream holds
the target's dtypes: values are cast as they are packed.
"""

from collections.abc import Iterable, Iterator

from changeover.layout.records import View, itemsize
from changeover.plan.copies import Copy
from changeover.plan.routes import ALIGNMENT, SLOTS, Lane


def _padded(copy: Copy) -> int:
    return -(-copy.nbytes // ALIGNMENT) * ALIGNMENT


def stream_bytes(copies: Iterable[Copy]) -> int:
    return sum(map(_padded, copies))


def _cut(copies: list[Copy], lane: Lane, ring: int) -> Iterator[tuple[int, Copy, View]]:
    """(round, part of a copy, its place in the buffer `ring`)."""
    position = 0
    for copy in copies:
        dtype = copy.target.dtype
        unit, elements, done = itemsize(dtype), copy.rows * copy.columns, 0
        while done < elements:
            round_, within = divmod(position + done * unit, lane.slot)
            stop = min(elements, done + (lane.slot - within) // unit)
            offset = (round_ % SLOTS * lane.slot + within) // unit
            for part in copy.between(done, stop):
                yield round_, part, View(ring, dtype, offset, (part.columns, 1))
                offset += part.rows * part.columns
            done = stop
        position += _padded(copy)


def packing(copies: list[Copy], lane: Lane, ring: int) -> list[list[Copy]]:
    """For each round, the copies from the sources into the ring."""
    rounds: list[list[Copy]] = [[] for _ in range(lane.rounds)]
    for round_, part, place in _cut(copies, lane, ring):
        rounds[round_].append(Copy(part.tensors, part.rows, part.columns, part.source, place))
    return rounds


def unpacking(copies: list[Copy], lane: Lane, ring: int) -> list[list[Copy]]:
    """For each round, the copies from the ring into the targets."""
    rounds: list[list[Copy]] = [[] for _ in range(lane.rounds)]
    for round_, part, place in _cut(copies, lane, ring):
        rounds[round_].append(Copy(part.tensors, part.rows, part.columns, place, part.target))
    return rounds
