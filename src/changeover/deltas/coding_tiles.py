"""The Triton kernels that write and read a patch. `coding.py` does the same on the host.

Where a change's small or large move lies depends on all the changes before it. So one kernel counts those in
each block, and the next is given the running totals as `ends`. Both have three rows, with an entry for each
block: small moves, large moves, and marks.
"""

import triton
import triton.language as tl

BLOCK, MARKS = 1024, 4096
"""How many changes a program takes, and how many bits of the marks. A patch's marks fit in as many blocks."""
_BLOCK, _MARKS = tl.constexpr(BLOCK), tl.constexpr(MARKS)
_SIZES = ["count", "low", "small_at", "planes_at", "marks_at", "end", "smalls", "larges", "elements"]


@triton.jit
def _changes(count: int) -> tuple[tl.tensor, tl.tensor]:
    change = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    return change, change < count


@triton.jit
def _kinds_of(moves: tl.tensor) -> tl.tensor:
    fits = moves.to(tl.int8).to(moves.dtype) == moves
    return tl.where(moves == 1, 0, tl.where(moves == -1, 1, tl.where(fits, 2, 3)))


@triton.jit
def _count(counts: tl.tensor, row: tl.constexpr, flags: tl.tensor) -> None:
    tl.store(counts + row * tl.num_programs(0) + tl.program_id(0), tl.sum(flags.to(tl.int32)))


@triton.jit
def _ranks(ends: tl.tensor, row: tl.constexpr, flags: tl.tensor) -> tl.tensor:
    """For each flag that is set, how many are before it in the whole patch."""
    end = tl.load(ends + row * tl.num_programs(0) + tl.program_id(0))
    return end - tl.sum(flags.to(tl.int32)) + tl.cumsum(flags.to(tl.int32), 0) - 1


@triton.jit
def _width(bits: tl.tensor) -> tl.tensor:
    return tl.where(bits >= 8, 8, tl.where(bits >= 4, 4, tl.where(bits >= 2, 2, 1)))


@triton.jit
def _put(words: tl.tensor, byte: tl.tensor, bit: tl.tensor, field: tl.tensor, due: tl.tensor) -> None:
    """Sections share words with their neighbours, so every field is put by an atomic operation."""
    tl.atomic_or(words + (byte >> 2), field << (byte & 3) * 8 + bit, due & (field != 0), sem="relaxed")


@triton.jit(do_not_specialize=_SIZES)
def count_moves(positions: tl.tensor, moves: tl.tensor, counts: tl.tensor, count: int) -> None:
    """The row of marks only adds up to the last position."""
    change, inside = _changes(count)
    kinds = _kinds_of(tl.load(moves + change, inside, 1))
    _count(counts, 0, kinds == 2)
    _count(counts, 1, kinds == 3)
    _count(counts, 2, tl.load(positions + change, change == count - 1, 0))


@triton.jit(do_not_specialize=_SIZES)
def write(
    positions: tl.tensor,
    moves: tl.tensor,
    ends: tl.tensor,
    words: tl.tensor,
    count: int,
    low: int,
    small_at: int,
    planes_at: int,
    UNIT: tl.constexpr,
) -> None:
    """Into int32 `words`, which hold zeros."""
    change, inside = _changes(count)
    position, move = tl.load(positions + change, inside, 0), tl.load(moves + change, inside, 1)
    kinds = _kinds_of(move)
    _put(words, small_at + _ranks(ends, 0, kinds == 2), 0, move.to(tl.int32) & 255, kinds == 2)
    large_at = _ranks(ends, 1, kinds == 3) * UNIT
    for byte in tl.static_range(UNIT):
        _put(words, large_at + byte, 0, (move >> 8 * byte).to(tl.int32) & 255, kinds == 3)
    symbols, left, at = position << 2 | kinds, low + 2, planes_at
    while left > 0:
        width = _width(left)
        _put(words, at + (change * width >> 3), change * width & 7, symbols & (1 << width) - 1, inside)
        symbols, left, at = symbols >> width, left - width, at + (count * width + 7 >> 3)
    mark = (position >> low) + change
    _put(words, at + (mark >> 3), mark & 7, inside.to(tl.int32), inside)


@triton.jit
def _symbols(planes: tl.tensor, change: tl.tensor, due: tl.tensor, count: int, bits: tl.tensor) -> tl.tensor:
    symbols, left, at = tl.zeros_like(change), bits, bits * 0
    while left > 0:
        width = _width(left)
        byte = tl.load(planes + at + (change * width >> 3), due, 0).to(tl.int32)
        symbols |= (byte >> (change * width & 7) & (1 << width) - 1) << bits - left
        left, at = left - width, at + (count * width + 7 >> 3)
    return symbols


@triton.jit
def _marks(body: tl.tensor, marks_at: int, end: int) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of this program's bits, and which of them are set."""
    bit = tl.program_id(0) * _MARKS + tl.arange(0, _MARKS)
    at = marks_at + (bit >> 3)
    return bit, tl.load(body + at, at < end, 0).to(tl.int32) >> (bit & 7) & 1 != 0


@triton.jit(do_not_specialize=_SIZES)
def count_fields(
    body: tl.tensor, counts: tl.tensor, count: int, low: int, planes_at: int, marks_at: int, end: int
) -> None:
    change, inside = _changes(count)
    kinds = _symbols(body + planes_at, change, inside, count, _width(low + 2)) & 3
    _count(counts, 0, kinds == 2)
    _count(counts, 1, kinds == 3)
    _count(counts, 2, _marks(body, marks_at, end)[1])


@triton.jit(do_not_specialize=_SIZES)
def list_marks(
    body: tl.tensor, ends: tl.tensor, highs: tl.tensor, count: int, marks_at: int, end: int
) -> None:
    """`highs` gets each position without its low bits."""
    if marks_at + tl.program_id(0) * (_MARKS // 8) < end:
        bit, marked = _marks(body, marks_at, end)
        change = _ranks(ends, 2, marked)
        tl.store(highs + change, bit - change, marked & (change < count))


@triton.jit(do_not_specialize=_SIZES)
def read(
    body: tl.tensor,
    ends: tl.tensor,
    highs: tl.tensor,
    positions: tl.tensor,
    moves: tl.tensor,
    faults: tl.tensor,
    count: int,
    low: int,
    small_at: int,
    planes_at: int,
    smalls: int,
    larges: int,
    elements: int,
) -> None:
    """`faults` becomes nonzero if the patch is damaged. Even then, nothing outside the arrays is touched."""
    change, inside = _changes(count)
    follows = inside & (change > 0)
    symbols = _symbols(body + planes_at, change, inside, count, low + 2)
    earlier = _symbols(body + planes_at, change - 1, follows, count, low + 2)
    position = tl.load(highs + change, inside, 0).to(tl.int64) << low | symbols >> 2
    before = tl.load(highs + change - 1, follows, 0).to(tl.int64) << low | earlier >> 2
    MOVE: tl.constexpr = moves.dtype.element_ty
    kinds = symbols & 3
    small, large = _ranks(ends, 0, kinds == 2), _ranks(ends, 1, kinds == 3)
    small = tl.load(body + small_at + small, (kinds == 2) & (small < smalls), 0).to(tl.int8, bitcast=True)
    large = tl.load(body.to(tl.pointer_type(MOVE)) + large, (kinds == 3) & (large < larges), 0)
    move = tl.where(kinds == 3, large, tl.where(kinds == 2, small.to(MOVE), (1 - 2 * kinds).to(MOVE)))
    tl.store(positions + change, position.to(tl.int32), inside)
    tl.store(moves + change, move, inside)
    blocks = tl.num_programs(0)
    wrong = (tl.load(ends + blocks - 1) != smalls) | (tl.load(ends + 2 * blocks - 1) != larges)
    wrong |= tl.load(ends + 3 * blocks - 1) != count
    if tl.max((wrong | (position >= elements) | follows & (position <= before)).to(tl.int32)) > 0:
        tl.store(faults, 1)
