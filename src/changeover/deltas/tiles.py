"""The Triton kernels of deltas.

Compacting a tile's changes in the pass that reads it costs more than the reading. So that pass only leaves a
bit for each element, and a second visits the few elements whose bits are set.
"""

import triton
import triton.language as tl

from changeover.kernels.tiles import as_words, shares

FIELDS = 9
"""A row of the table of `mark` and `collect`, in int64: the source's and the base's address; the source's row
stride, rows and columns, in vectors; the elements; the position of the first; the copy's number; the number
of its first tile."""
VECTOR, HEIGHT = 8, 1024
"""A tile is HEIGHT vectors, and a vector's marks are one byte."""
TARGET_FIELDS = 4
"""A row of the table of `scatter`: the target's address, its columns, and its row and column strides."""
_FIELDS, _TARGET_FIELDS = tl.constexpr(FIELDS), tl.constexpr(TARGET_FIELDS)
_VECTOR, _HEIGHT = tl.constexpr(VECTOR), tl.constexpr(HEIGHT)


@triton.jit
def _bits_of(values: tl.tensor, TARGET: tl.constexpr, INTEGER: tl.constexpr) -> tl.tensor:
    if values.dtype != TARGET:
        values = values.to(tl.float32).to(TARGET)
    return values.to(INTEGER, bitcast=True)


@triton.jit
def _ones(x: tl.tensor) -> tl.tensor:
    """How many bits of each uint32 are set."""
    x = (x & 0x55555555) + (x >> 1 & 0x55555555)
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def mark(
    table: tl.tensor,
    owners: tl.tensor,
    marks: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    INTEGER: tl.constexpr,
) -> None:
    """`counts` gets each tile's changes, and `totals` each copy's checksum and changes."""
    tile = tl.program_id(0)
    entry = table + tl.load(owners + tile).to(tl.int64) * _FIELDS
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(SOURCE)), 16)
    base = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(INTEGER)), 16)
    rows, columns = tl.load(entry + 3).to(tl.int32), tl.load(entry + 4).to(tl.int32)
    vectors = (tile - tl.load(entry + 8).to(tl.int32)) * _HEIGHT + tl.arange(0, _HEIGHT)
    vector, lane = vectors[:, None], tl.arange(0, _VECTOR)[None, :]
    row = (vector.to(tl.uint32) // columns.to(tl.uint32)).to(tl.int32)
    inside = tl.broadcast_to(row < rows, (_HEIGHT, _VECTOR))
    values = tl.load(source + (row * tl.load(entry + 2) + vector - row * columns) * _VECTOR + lane, inside, 0)
    new, index = _bits_of(values, TARGET, INTEGER), vector * _VECTOR + lane
    bits = tl.sum((new != tl.load(base + index, inside, 0)).to(tl.int32) << lane, axis=1)
    left = tl.load(entry + 5).to(tl.int32) - vectors * _VECTOR  # a packed copy's last vector may be partial
    bits &= (1 << tl.minimum(tl.maximum(left, 0), _VECTOR)) - 1
    tl.store(marks + tile.to(tl.int64) * _HEIGHT + tl.arange(0, _HEIGHT), bits.to(tl.uint8))
    count = tl.sum(_ones(bits.to(tl.uint32)))
    tl.store(counts + tile, count)
    WORDS: tl.constexpr = _VECTOR * INTEGER.primitive_bitwidth // 32
    words = shares(as_words(new, _HEIGHT, WORDS), vector * WORDS + tl.arange(0, WORDS)[None, :], row < rows)
    own = totals + 2 * tl.load(entry + 7)
    tl.atomic_add(own, tl.sum(words).to(tl.int64, bitcast=True), sem="relaxed")
    tl.atomic_add(own + 1, count.to(tl.int64), sem="relaxed")


@triton.jit
def collect(
    table: tl.tensor,
    owners: tl.tensor,
    marks: tl.tensor,
    before: tl.tensor,
    places: tl.tensor,
    positions: tl.tensor,
    moves: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    INTEGER: tl.constexpr,
) -> None:
    """List the marked elements, and write them to the base. `before` has the changes before each tile, and
    `places` where each copy's go in the lists, or -1 to leave it out."""
    tile = tl.program_id(0)
    entry = table + tl.load(owners + tile).to(tl.int64) * _FIELDS
    place = tl.load(places + tl.load(entry + 7))
    if place >= 0:
        WORDS: tl.constexpr = _HEIGHT // 4
        source = tl.load(entry).to(tl.pointer_type(SOURCE))
        base = tl.load(entry + 1).to(tl.pointer_type(INTEGER))
        pitch, columns = tl.load(entry + 2) * _VECTOR, tl.load(entry + 4).to(tl.int32) * _VECTOR
        first, start = tl.load(entry + 8).to(tl.int32), tl.load(entry + 6).to(tl.int32)
        words = marks.to(tl.pointer_type(tl.uint32)) + tile.to(tl.int64) * WORDS
        bits = tl.load(words + tl.arange(0, WORDS))
        left = _ones(bits)
        slot = place + tl.load(before + tile) - tl.load(before + first) + tl.cumsum(left, 0) - left
        rounds = tl.max(left)
        while rounds > 0:
            due = bits != 0
            index = ((tile - first) * WORDS + tl.arange(0, WORDS)) * 32 + _ones((bits ^ (bits - 1)) >> 1)
            new = _bits_of(
                tl.load(source + index // columns * pitch + index % columns, due, 0), TARGET, INTEGER
            )
            tl.store(moves + slot, new - tl.load(base + index, due, 0), due)
            tl.store(positions + slot, start + index, due)
            tl.store(base + index, new, due)
            bits, slot, rounds = tl.where(due, bits & (bits - 1), bits), slot + 1, rounds - 1


@triton.jit(do_not_specialize=["count", "copies"])
def scatter(
    table: tl.tensor,
    starts: tl.tensor,
    copies: int,
    positions: tl.tensor,
    values: tl.tensor,
    count: int,
    ACTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """At each position, "add" a value to the targets, "write" it to them, or "read" it from them."""
    change = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = change < count
    position = tl.load(positions + change, inside, 0)
    copy, span = tl.zeros((BLOCK,), tl.int32), copies
    while span > 1:
        half = span // 2
        copy, span = tl.where(tl.load(starts + copy + half) <= position, copy + half, copy), span - half
    entry, index = table + copy * _TARGET_FIELDS, position - tl.load(starts + copy)
    columns = tl.load(entry + 1).to(tl.int32)
    target = tl.load(entry).to(tl.pointer_type(values.dtype.element_ty))
    target += index // columns * tl.load(entry + 2) + index % columns * tl.load(entry + 3)
    if ACTION == "read":
        tl.store(values + change, tl.load(target, inside), inside)
    elif ACTION == "add":
        tl.store(target, tl.load(target, inside) + tl.load(values + change, inside), inside)
    else:
        tl.store(target, tl.load(values + change, inside), inside)
