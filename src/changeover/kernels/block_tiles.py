"""The Triton kernel for copies with a transform: each program handles one 128 x 128 block of a tensor."""

import triton
import triton.language as tl

from changeover.kernels.tiles import as_words, shares
from changeover.plan.copies import PLAIN_BLOCK

FIELDS = 27
"""A row of the table, in int64:

     0 to  4   the addresses of the source, the target, the scales, and the left and right factors
     5 to  9   rows; columns; blocks across; the number of its first tile; the number of its checksum
    10 to 13   the transform's start and steps
    14 to 19   the row and column strides of the source, the target and the scales
    20 to 25   the left factor's row and sum strides; the right's column and sum strides; rank; scale's bits
          26   the number of its first word in the checksum
"""
_FIELDS, _BLOCK = tl.constexpr(FIELDS), tl.constexpr(PLAIN_BLOCK[0])
_CONVERT = tl.constexpr(
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
    "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
)


@triton.jit
def _span(block: tl.tensor, start: tl.tensor, step: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The first of a copy's rows, or columns, that lies in this block, and the one after the last."""
    low = block.to(tl.int64) * _BLOCK - start
    first, end = tl.cdiv(tl.maximum(low, 0), step), tl.minimum(tl.cdiv(low + _BLOCK, step), count)
    return first.to(tl.int32), end.to(tl.int32)


@triton.jit
def _product(
    entry: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    in_rows: tl.tensor,
    in_columns: tl.tensor,
    FACTORS: tl.constexpr,
) -> tl.tensor:
    left = tl.load(entry + 3).to(tl.pointer_type(FACTORS)) + row * tl.load(entry + 20)
    right = tl.load(entry + 4).to(tl.pointer_type(FACTORS)) + column * tl.load(entry + 22)
    rank, done = tl.load(entry + 24).to(tl.int32), 0
    total = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    while done < rank:
        term = done + tl.arange(0, 16)
        a = tl.load(left + term[None, :] * tl.load(entry + 21), in_rows & (term[None, :] < rank), 0)
        b = tl.load(right + term[:, None] * tl.load(entry + 23), in_columns & (term[:, None] < rank), 0)
        total = tl.dot(widened(a), widened(b), total, input_precision="tf32x3")
        done += 16
    return total * tl.load(entry + 25).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Triton's interpreter gets bf16's subnormals wrong."""
    if values.dtype == tl.bfloat16:
        result = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = values.to(tl.float32)
    return result


@triton.jit
def divided(values: tl.tensor, scale: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Rounded as IEEE division is. A product with the reciprocal is not, until its remainder corrects it."""
    if NATIVE:  # the interpreter's fma rounds twice
        # A power of two keeps the reciprocal and the remainder in range.
        boost = tl.where(scale < 1e-20, 2.0**64, tl.where(scale > 1e20, 2.0**-64, 1.0))
        scale *= boost
        inverse = tl.div_rn(1.0, scale)
        values *= boost
        rough, finite = values * inverse, tl.where(inverse == 0, 0.0, scale)
        result = tl.fma(tl.fma(rough, finite, values * -1.0), inverse * -1.0, rough)  # -0 keeps its sign
    else:
        result = tl.div_rn(values, scale)
    return result


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Float32 as DTYPE, to the nearest. Triton's interpreter would truncate to bf16."""
    if tl.bfloat16 == DTYPE and not NATIVE:
        bits = values.to(tl.uint32, bitcast=True)
        high = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        result = high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def e4m3_words(values: tl.tensor) -> tl.tensor:
    """FP8 values, four to a word. The instruction converts a pair, and ptxas 12.8 loses a pair that
    is both packed with another and taken apart, so words can't be put together from single values."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 4, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return tl.inline_asm_elementwise(_CONVERT, "=r,r,r,r,r", [a, b, c, d], tl.uint32, is_pure=True, pack=1)


@triton.jit
def e4m3(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The bits of the nearest finite FP8. GPUs before Ada have no instruction for it."""
    if NATIVE:
        result = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        # Beside 2**14, float32 has the spacing of FP8's subnormals, so the addition rounds.
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
        result = tl.where(values == values, tl.where(size < 0.015625, small, normal) | sign, 0x7F)
        result = result.to(tl.uint8)
    return result


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    """The bits of the largest magnitude. Compared as integers, a NaN beats every number."""
    return tl.max(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1), axis=0)


@triton.jit(do_not_specialize=["first"])
def run_blocks(
    table: tl.tensor,
    owners: tl.tensor,
    sums: tl.tensor,
    first: int,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STORE: tl.constexpr,
    SUM: tl.constexpr,
    SCALES: tl.constexpr,
    FACTORS: tl.constexpr,
    ALIGNED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """SCALES is "none", "given" or "found"; FP8 targets are uint8. With neither STORE nor SUM, it raises each
    scale to its block's largest size. FACTORS is the dtype of an adapter's, if any. SUM needs
    each block's part of a row to be whole words.

    ALIGNED: rows are dense, and every block's part of one is a multiple of 16 elements at an address that is
    a multiple of 16.
    """
    tile = first + tl.program_id(0)
    entry = table + tl.load(owners + tile).to(tl.int64) * _FIELDS
    source = tl.load(entry).to(tl.pointer_type(SOURCE))
    target = tl.load(entry + 1).to(tl.pointer_type(TARGET))
    columns, across = tl.load(entry + 6).to(tl.int32), tl.load(entry + 7).to(tl.int32)
    tile -= tl.load(entry + 8).to(tl.int32)
    down, along = tile // across, tile % across

    if ALIGNED:
        top = down * _BLOCK - tl.load(entry + 10).to(tl.int32)
        left = along * _BLOCK - tl.load(entry + 11).to(tl.int32) // 16 * 16
        row, column = top + tl.arange(0, _BLOCK)[:, None], left + tl.arange(0, _BLOCK)[None, :]
        in_rows = (row >= 0) & (row < tl.load(entry + 5).to(tl.int32))
        in_columns = (column >= 0) & (column < columns // 16 * 16)
        source = tl.multiple_of(source, 16) + row * (tl.load(entry + 14) // 16 * 16) + column
        target = tl.multiple_of(target, 16) + row * (tl.load(entry + 16) // 16 * 16) + column
    else:
        top, bottom = _span(down, tl.load(entry + 10), tl.load(entry + 12), tl.load(entry + 5))
        left, right = _span(along, tl.load(entry + 11), tl.load(entry + 13), columns)
        row, column = top + tl.arange(0, _BLOCK)[:, None], left + tl.arange(0, _BLOCK)[None, :]
        in_rows, in_columns = row < bottom, column < right
        source += row * tl.load(entry + 14) + column * tl.load(entry + 15)
        target += row * tl.load(entry + 16) + column * tl.load(entry + 17)
    inside = in_rows & in_columns

    values = widened(tl.load(source, mask=inside, other=0))
    if FACTORS is not None:
        values += _product(entry, row, column, in_rows, in_columns, FACTORS)
        values = tl.where(inside, widened(rounded(values, SOURCE, NATIVE)), 0)
    place = tl.load(entry + 2).to(tl.pointer_type(tl.float32))
    place += down * tl.load(entry + 18) + along * tl.load(entry + 19)

    if not STORE and not SUM:
        tl.atomic_max(place.to(tl.pointer_type(tl.int32)), _largest(values), sem="relaxed")
    else:
        if SCALES == "none":
            result = rounded(values, TARGET, NATIVE)
        else:
            if SCALES == "found":
                scale = tl.div_rn(_largest(values).to(tl.float32, bitcast=True), 448.0)
                scale = tl.where(scale == 0, 1.0, scale)
            else:
                scale = tl.load(place)
            scaled = divided(values, scale, NATIVE)
            result = e4m3(scaled, NATIVE)
        if STORE:
            tl.store(target, result, mask=inside)
            if SCALES == "found":
                tl.store(place, scale)
        if SUM:
            PER_WORD: tl.constexpr = 32 // TARGET.primitive_bitwidth
            if NATIVE and SCALES != "none":
                words = e4m3_words(scaled)
            else:
                words = as_words(result, _BLOCK, _BLOCK // PER_WORD)
            starts = ((top + tl.arange(0, _BLOCK)) * columns + left) // PER_WORD
            first_columns = left + tl.arange(0, _BLOCK // PER_WORD)[None, :] * PER_WORD
            counts = in_rows & (first_columns >= 0) & (first_columns < (columns if ALIGNED else right))
            index = (starts + tl.load(entry + 26).to(tl.int32))[:, None] + tl.arange(0, _BLOCK // PER_WORD)[
                None, :
            ]
            total = tl.sum(shares(words, index, counts))
            if SCALES == "found":
                total += shares(scale.to(tl.uint32, bitcast=True), tile, True)
            tl.atomic_add(sums + 2 * tl.load(entry + 9), total.to(tl.int64, bitcast=True), sem="relaxed")
