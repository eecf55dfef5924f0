"""The bytes of a patch. docs/deltas.md specifies them; stores hold them, so they must not change.

Positions are Elias-Fano coded. That is within a bit of their entropy, and unlike gaps of varying length it is
written and read with a few whole-array operations, on whichever device the weights are.
"""

import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from changeover.errors import VerificationError

MAX_ELEMENTS = (1 << 31) - 1
MAX_CHANGES = 1 << 24
"""In one patch, which bounds the memory that coding takes."""
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HEADER = struct.Struct("<IIIHH")
_MAX_LOW_BITS = 22
_UP, _DOWN, _SMALL, _LARGE = range(4)


class Changes(NamedTuple):
    positions: torch.Tensor
    """int32, strictly ascending."""
    moves: torch.Tensor
    """Each new element less the old one, both seen as integers of their width, which wrap around."""


def tensor_of(data: bytes | memoryview) -> torch.Tensor:
    """As uint8, without a copy. It must only be read."""
    # torch warns of read-only memory, and silencing that would change the filters of every thread.
    array = np.frombuffer(data, np.uint8)
    writable = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=writable, keeper=array)))


def encode(changes: Changes) -> bytes:
    """There must be from 1 to MAX_CHANGES."""
    positions, moves = changes
    count, last = len(positions), int(positions[-1])
    low = min(((last + 1) // count).bit_length() - 1, _MAX_LOW_BITS)
    bytes_ = moves.to(torch.int8)
    unit, fits = (moves == 1) | (moves == -1), bytes_ == moves
    kinds = torch.where(unit, (moves < 0).to(torch.uint8), _LARGE - fits.to(torch.uint8))
    small, large = bytes_[kinds == _SMALL], moves[~fits]
    symbols = positions << 2 | kinds
    length = (last >> low) + count
    marks = torch.zeros(length, dtype=torch.uint8, device=positions.device)
    marks[(positions >> low) + torch.arange(count, dtype=torch.int32, device=marks.device)] = 1
    planes = [_pack((symbols >> at).to(torch.uint8), width) for at, width in _planes(low + 2)]
    body = torch.cat([large.view(torch.uint8), small.view(torch.uint8), *planes, _pack(marks, 1)])
    return _HEADER.pack(count, len(small), len(large), low, moves.element_size()) + body.cpu().numpy().data


def decode(data: bytes | memoryview, elements: int, unit: int, device: torch.device) -> Changes:
    """The changes to `elements` elements of `unit` bytes. Whatever the data, they lie within those."""
    if len(data) <= _HEADER.size:
        raise _damaged("it is too short")
    count, smalls, larges, low, width = _HEADER.unpack_from(data)
    if width != unit or not smalls + larges <= count <= min(elements, MAX_CHANGES) or low > _MAX_LOW_BITS:
        raise _damaged("its header doesn't suit the weights")
    sizes = [larges * unit, smalls, *(-(-count * width // 8) for _, width in _planes(low + 2))]
    # An encoder makes fewer than three marks for each change, unless `low` is at its limit.
    if not 0 < (rest := len(data) - _HEADER.size - sum(sizes)) <= (3 * count + (1 << 9)) // 8 + 1:
        raise _damaged("its length is wrong")
    body = tensor_of(data)[_HEADER.size :].to(device, copy=True)
    large, small, *planes, marks = body.split([*sizes, rest])
    found = _unpack(marks, 1).nonzero().view(-1)
    if not count or len(found) != count or (int(found[-1]) - count + 1) << low >= min(elements, MAX_ELEMENTS):
        raise _damaged("its positions don't suit the weights")
    symbols = torch.zeros(count, dtype=torch.int32, device=device)
    for plane, (at, width) in zip(planes, _planes(low + 2), strict=True):
        symbols.add_(_unpack(plane, width)[:count], alpha=1 << at)
    kinds = symbols.to(torch.int8) & 3
    positions = found.int().sub_(torch.arange(count, dtype=torch.int32, device=device))
    positions = torch.add(symbols >> 2, positions, alpha=1 << low)
    moves = (1 - 2 * kinds).to(INTEGERS[unit])
    for kind, values in ((_SMALL, small.view(torch.int8)), (_LARGE, large.view(INTEGERS[unit]))):
        if len(places := (kinds == kind).nonzero().view(-1)) != len(values):
            raise _damaged("it has the wrong number of moves")
        moves[places] = values.to(moves.dtype)
    if (positions[1:] <= positions[:-1]).any() | (positions[-1] >= min(elements, MAX_ELEMENTS)):
        raise _damaged("its positions are out of order")
    return Changes(positions, moves)


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """A symbol is stored as fields of 8, 4, 2 or 1 bits, so that none straddles a byte."""
    at = 0
    while at < bits:
        yield at, (width := min(1 << ((bits - at).bit_length() - 1), 8))
        at += width


def _shifts(width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)


def _pack(fields: torch.Tensor, width: int) -> torch.Tensor:
    if width == 8:
        return fields
    padded = torch.nn.functional.pad(fields & (1 << width) - 1, (0, -len(fields) % (8 // width)))
    return (padded.view(-1, 8 // width) << _shifts(width, fields.device)).sum(1, dtype=torch.uint8)


def _unpack(plane: torch.Tensor, width: int) -> torch.Tensor:
    if width == 8:
        return plane
    return (plane[:, None] >> _shifts(width, plane.device) & (1 << width) - 1).view(-1)


def _damaged(why: str) -> VerificationError:
    return VerificationError(f"a delta is damaged: {why}")
