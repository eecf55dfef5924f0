"""The Triton kernel for formats whose blocks lie along one row: per-channel FP8, and INT4."""

import triton
import triton.language as tl

from changeover.kernels.block_tiles import divided, e4m3, e4m3_words, rounded, widened
from changeover.kernels.tiles import as_words, shares

FIELDS = 15
"""A row of the table, in int64. It counts in vectors, which lie within one block.

     0 to  2   the addresses of the source, the target and the scales
     3 to  7   the row strides of the source and the target; rows; columns; the number of its checksum
     8 to 10   the number of its first tile; where it starts in its block; a block's width
    11 to 12   the scales' row and column strides
    13 to 14   the number of its first word in the checksum; the step between its rows in the checkpoint
"""
VECTOR, HEIGHT = 32, 256
_FIELDS, _VECTOR, _HEIGHT = tl.constexpr(FIELDS), tl.constexpr(VECTOR), tl.constexpr(HEIGHT)


@triton.jit(do_not_specialize=["first"])
def run_rows(
    table: tl.tensor,
    owners: tl.tensor,
    sums: tl.tensor,
    first: int,
    SOURCE: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    BITS: tl.constexpr,
    STORE: tl.constexpr,
    SUM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Each step rounds to ARITHMETIC. With neither STORE nor SUM, it raises each scale to its block's largest
    size."""
    WORDS: tl.constexpr = _VECTOR * BITS // 32
    tile = first + tl.program_id(0)
    entry = table + tl.load(owners + tile).to(tl.int64) * _FIELDS
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(SOURCE)), ALIGNMENT)
    columns = tl.load(entry + 6).to(tl.uint32)
    vector = (tile - tl.load(entry + 8).to(tl.int32)) * _HEIGHT + tl.arange(0, _HEIGHT)[:, None]
    row = (vector.to(tl.uint32) // columns).to(tl.int32)
    column = vector - row * columns.to(tl.int32)
    inside = row < tl.load(entry + 5).to(tl.int32)
    source += (row * tl.load(entry + 3) + column) * _VECTOR + tl.arange(0, _VECTOR)[None, :]
    values = widened(tl.load(source, tl.broadcast_to(inside, (_HEIGHT, _VECTOR)), 0))

    block = (column + tl.load(entry + 9).to(tl.int32)).to(tl.uint32) // tl.load(entry + 10).to(tl.uint32)
    place = tl.load(entry + 2).to(tl.pointer_type(tl.int32))
    place += row * (tl.load(entry + 14) * tl.load(entry + 11)) + block.to(tl.int32) * tl.load(entry + 12)
    known = tl.load(place, inside, 0)
    if not STORE and not SUM:
        largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True)
        tl.atomic_max(place, largest, inside & (largest > known), sem="relaxed")
    else:
        scale = tl.where(inside, known.to(tl.float32, bitcast=True), 1.0)
        values = widened(rounded(values, ARITHMETIC, NATIVE))
        scaled = widened(rounded(divided(values, scale, NATIVE), ARITHMETIC, NATIVE))
        if BITS == 4:
            # Beside 1.5 * 2**23, float32 has only whole numbers, so the addition rounds. It also adds the 8.
            scaled = tl.minimum(tl.maximum(tl.where(scaled == scaled, scaled, 0.0), -8.0), 7.0)
            codes = tl.reshape((scaled + 12582920.0).to(tl.uint32, bitcast=True) & 15, (_HEIGHT, WORDS, 8))
            words = tl.sum(codes << (4 * tl.arange(0, 8)).to(tl.uint32)[None, None, :], axis=2)
        elif NATIVE:
            words = e4m3_words(tl.where(scaled == 0, 0.0, scaled))
        else:
            words = as_words(e4m3(tl.where(scaled == 0, 0.0, scaled), NATIVE), _HEIGHT, WORDS)
        lane = tl.arange(0, WORDS)[None, :]
        if STORE:
            target = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.uint32)), ALIGNMENT)
            target += (row * tl.load(entry + 4) + column) * WORDS + lane
            tl.store(target, words, tl.broadcast_to(inside, (_HEIGHT, WORDS)))
        if SUM:
            total = tl.sum(shares(words, tl.load(entry + 13).to(tl.int32) + vector * WORDS + lane, inside))
            tl.atomic_add(sums + 2 * tl.load(entry + 7), total.to(tl.int64, bitcast=True), sem="relaxed")
