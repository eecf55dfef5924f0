"""The bytes of a patch. docs/deltas.md specifies them; stores hold them, so they must not change.

Positions are Elias-Fano coded. That is within a bit of their entropy, and unlike gaps of varying length it is
written and read with a few whole-array operations. This is the host's code, and `gpu.py` has a GPU's.
A store has a small patch for each tile, on any device, and there NumPy's calls cost a fraction of torch's.
"""

import struct
from collections.abc import Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np
import torch

from changeover.errors import VerificationError

MAX_ELEMENTS = (1 << 31) - 1
MAX_CHANGES = 1 << 24
"""In one patch, which bounds the memory that coding takes."""
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
HEADER = struct.Struct("<IIIHH")
Bytes = bytes | memoryview
_MAX_LOW_BITS = 22
_UP, _DOWN, _SMALL, _LARGE = range(4)


class Changes(NamedTuple):
    positions: torch.Tensor
    """int32, strictly ascending."""
    moves: torch.Tensor
    """Each new element less the old one, both seen as integers of their width, which wrap around."""


class Header(NamedTuple):
    changes: int
    smalls: int
    larges: int
    low: int
    unit: int

    @classmethod
    def of(cls, changes: int, smalls: int, larges: int, last: int, unit: int) -> Self:
        """`last` is the last position."""
        return cls(
            changes, smalls, larges, min(((last + 1) // changes).bit_length() - 1, _MAX_LOW_BITS), unit
        )

    @classmethod
    def read(cls, data: Bytes, elements: int, unit: int) -> Self:
        """It is checked against the weights, and against the length of the data."""
        if len(data) <= HEADER.size:
            raise damaged("it is too short")
        count, smalls, larges, low, width = header = cls(*HEADER.unpack_from(data))
        if width != unit or not smalls + larges <= count <= min(elements, MAX_CHANGES) or low > _MAX_LOW_BITS:
            raise damaged("its header doesn't suit the weights")
        # An encoder makes fewer than three marks for each change, unless `low` is at its limit.
        if not count or not 0 < len(data) - HEADER.size - header.starts()[-1] <= (3 * count + 512) // 8 + 1:
            raise damaged("its length is wrong")
        return header

    def starts(self) -> list[int]:
        """Of the small moves, of each plane and of the marks, in bytes after the header."""
        planes = (-(-self.changes * width // 8) for _, width in _planes(self.low + 2))
        return list(accumulate([self.larges * self.unit, self.smalls, *planes]))


def tensor_of(data: Bytes) -> torch.Tensor:
    """As uint8, without a copy. It must only be read."""
    # torch warns of read-only memory, and silencing that would change the filters of every thread.
    array = np.frombuffer(data, np.uint8)
    writable = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=writable, keeper=array)))


def encode(changes: Changes) -> bytes:
    """There must be from 1 to MAX_CHANGES."""
    positions, moves = (part.numpy() for part in changes)
    count, last = len(positions), int(positions[-1])
    bytes_ = moves.astype(np.int8)
    down, wide = moves == -1, bytes_ != moves
    kinds = ((moves != 1) & ~down).view(np.uint8) << 1 | down | wide
    small, large = bytes_.compress(kinds == _SMALL), moves.compress(kinds == _LARGE)
    header = Header.of(count, len(small), len(large), last, moves.itemsize)
    symbols, low = positions << 2 | kinds, header.low
    marks = np.zeros((last >> low) + count, np.uint8)
    marks[(positions >> low) + np.arange(count)] = 1
    planes = [_pack((symbols >> at).astype(np.uint8), width) for at, width in _planes(low + 2)]
    return b"".join([HEADER.pack(*header), *(x.data for x in (large, small, *planes, _pack(marks, 1)))])


def decode(data: Bytes, elements: int, unit: int) -> Changes:
    """The changes to `elements` elements of `unit` bytes. Whatever the data, they lie within those."""
    header, elements = Header.read(data, elements, unit), min(elements, MAX_ELEMENTS)
    count, low = header.changes, header.low
    large, small, *planes, marks = np.split(np.frombuffer(data, np.uint8)[HEADER.size :], header.starts())
    found = np.flatnonzero(_unpack(marks, 1).view(bool))
    if len(found) != count or (int(found[-1]) - count + 1) << low >= elements:
        raise damaged("its positions don't suit the weights")
    symbols = np.zeros(count, np.int32)
    for plane, (at, width) in zip(planes, _planes(low + 2), strict=True):
        symbols |= _unpack(plane, width)[:count].astype(np.int32) << at
    kinds = symbols.astype(np.int8) & 3
    positions = (found - np.arange(count)).astype(np.int32) << low | symbols >> 2
    moves = (1 - 2 * kinds).astype(f"<i{unit}")
    for kind, values in ((_SMALL, small.view(np.int8)), (_LARGE, large.view(moves.dtype))):
        if len(places := np.flatnonzero(kinds == kind)) != len(values):
            raise damaged("it has the wrong number of moves")
        moves[places] = values
    if (positions[1:] <= positions[:-1]).any() or positions[-1] >= elements:
        raise damaged("its positions are out of order")
    return Changes(torch.from_numpy(positions), torch.from_numpy(moves))


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """A symbol is stored as fields of 8, 4, 2 or 1 bits, so that none straddles a byte."""
    at = 0
    while at < bits:
        yield at, (width := min(1 << ((bits - at).bit_length() - 1), 8))
        at += width


def _pack(fields: np.ndarray, width: int) -> np.ndarray:
    if width == 1:
        return np.packbits(fields & 1, bitorder="little")
    plane = np.zeros(-(-len(fields) * width // 8), np.uint8)
    for shift in range(0, 8, width):
        own = fields[shift // width :: 8 // width]
        plane[: len(own)] |= (own & (1 << width) - 1) << shift
    return plane


def _unpack(plane: np.ndarray, width: int) -> np.ndarray:
    if width == 1:
        return np.unpackbits(plane, bitorder="little")
    return np.stack([plane >> shift & (1 << width) - 1 for shift in range(0, 8, width)], 1).ravel()


def damaged(why: str) -> VerificationError:
    return VerificationError(f"a delta is damaged: {why}")
