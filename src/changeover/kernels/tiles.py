"""The Triton kernel: each block copies, or takes the checksum of, one tile of one copy in a table."""

import triton
import triton.language as tl

from changeover.kernels import checksum

FIELDS = 12
"""A row of the table, in int64: the source's and the target's address; the source's row and column
strides; the target's; rows; columns; the number of its first tile; the number of its checksum, and of its
first word there; the target dtype's `exponents`."""
_FIELDS = tl.constexpr(FIELDS)
_KEY, _FACTOR = tl.constexpr(checksum.KEY), tl.constexpr(checksum.FACTOR)


@triton.jit
def as_words(values: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The bytes of some elements, in their order, as a matrix of 32-bit words."""
    BITS: tl.constexpr = values.dtype.primitive_bitwidth
    if BITS == 64:
        bits = values.to(tl.uint64, bitcast=True)
        words = tl.join(bits.to(tl.uint32), (bits >> 32).to(tl.uint32))
    elif BITS == 32:
        words = values.to(tl.uint32, bitcast=True)
    else:
        if BITS == 16:
            halves = values.to(tl.uint16, bitcast=True).to(tl.uint32)
        else:
            first, second = tl.split(tl.reshape(values.to(tl.uint8, bitcast=True), (ROWS, COLUMNS * 2, 2)))
            halves = first.to(tl.uint32) | second.to(tl.uint32) << 8
        low, high = tl.split(tl.reshape(halves, (ROWS, COLUMNS, 2)))
        words = low | high << 16
    return tl.reshape(words, (ROWS, COLUMNS))


@triton.jit
def shares(words: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Each word's share of the checksum that checksum.py defines."""
    key = tl.where(inside, (2 * index.to(tl.uint32) + 1) * tl.full((), _KEY, tl.uint32), 0)
    x = words + key
    x = (x ^ x >> 16) * tl.full((), _FACTOR, tl.uint32)
    return (x ^ x >> 15).to(tl.uint64) * key.to(tl.uint64)


@triton.jit
def _carries(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (words & mask) + (mask ^ mask & mask << 1)


@triton.jit
def _flag(place: tl.tensor, carries: tl.tensor, mask: tl.tensor) -> None:
    """Store 1 if a word had a whole run of `mask` set. Threads store on their own, and so never wait."""
    a, b = tl.split(tl.reshape(carries, (carries.numel // 4, 2, 2)))
    a, b = tl.split(a | b)
    tl.store(place + tl.zeros(a.shape, tl.int32), 1, mask=(a | b) & _carries(mask, mask) != 0)


@triton.jit(do_not_specialize=["first"])
def sum_tiles(
    table: tl.tensor, owners: tl.tensor, sums: tl.tensor, first: int, HEIGHT: tl.constexpr, STEP: tl.constexpr
) -> None:
    """Checksums of single aligned rows, in tiles of HEIGHT vectors. Most of what is read back is such. To
    keep up with the memory, this can't afford a mask on each word, or to add up a block's threads after each
    step."""
    tile = first + tl.program_id(0)
    entry = table + tl.load(owners + tile).to(tl.int64) * _FIELDS
    tile -= tl.load(entry + 8).to(tl.int32)
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.uint32)), 16)
    word, mask = tl.load(entry + 10).to(tl.int32), tl.load(entry + 11).to(tl.uint32)
    start = tile * HEIGHT * 4
    end = tl.minimum(tl.load(entry + 7).to(tl.int32), (tile + 1) * HEIGHT) * 4
    lanes = tl.arange(0, STEP)[:, None] * 4 + tl.arange(0, 4)[None, :]
    total, carries = tl.zeros((STEP,), tl.uint64), tl.zeros((STEP, 4), tl.uint32)
    while start + STEP * 4 <= end:
        words = tl.load(source + tl.multiple_of(start, 4) + lanes)
        total += tl.sum(shares(words, word + start + lanes, True), axis=1)
        carries |= _carries(words, mask)
        start += STEP * 4
    if start < end:
        inside = (tl.arange(0, STEP) * 4 < end - start)[:, None]
        words = tl.load(source + tl.multiple_of(start, 4) + lanes, inside, 0)
        total += tl.sum(shares(words, word + start + lanes, inside), axis=1)
        carries |= _carries(words, mask)
    totals = sums + 2 * tl.load(entry + 9)
    tl.atomic_add(totals, tl.sum(total).to(tl.int64, bitcast=True), sem="relaxed")
    _flag(totals + 1, carries, mask)


@triton.jit(do_not_specialize=["first"])
def run_tiles(
    table: tl.tensor,
    owners: tl.tensor,
    sums: tl.tensor,
    first: int,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STORE: tl.constexpr,
    SUM: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A tile is HEIGHT x WIDTH elements, in one of two arrangements.

    TRANSPOSED: a block of a matrix whose source runs down the rows and whose target runs along them.
    Otherwise: HEIGHT consecutive vectors of WIDTH adjacent elements, and the table counts in vectors. With
    WIDTH > 1, every vector is aligned to 16 bytes. With WIDTH = 1, each row is padded to whole words.
    """
    BITS: tl.constexpr = TARGET.primitive_bitwidth
    PER_WORD: tl.constexpr = (31 + BITS) // BITS
    tile = first + tl.program_id(0)
    entry = table + tl.load(owners + tile).to(tl.int64) * _FIELDS
    source = tl.load(entry).to(tl.pointer_type(SOURCE))
    target = tl.load(entry + 1).to(tl.pointer_type(TARGET))
    rows = tl.load(entry + 6).to(tl.int32)
    columns = tl.load(entry + 7).to(tl.int32)
    tile -= tl.load(entry + 8).to(tl.int32)

    if TRANSPOSED:
        across = tl.cdiv(columns, WIDTH)
        row = (tile // across * HEIGHT + tl.arange(0, HEIGHT))[:, None]
        column = (tile % across * WIDTH + tl.arange(0, WIDTH))[None, :]
        inside = (row < rows) & (column < columns)
        source += row + column * tl.load(entry + 3)
        target += row * tl.load(entry + 4) + column
    else:
        vector = (tile * HEIGHT + tl.arange(0, HEIGHT))[:, None]
        lane = tl.arange(0, WIDTH)[None, :]
        padded = columns if WIDTH > 1 else tl.cdiv(columns, PER_WORD) * PER_WORD
        row = (vector.to(tl.uint32) // padded.to(tl.uint32)).to(tl.int32)
        column = vector - row * padded
        if WIDTH > 1:
            inside = tl.broadcast_to(row < rows, (HEIGHT, WIDTH))
            source = tl.multiple_of(source, 16) + (row * tl.load(entry + 2) + column) * WIDTH + lane
            target = tl.multiple_of(target, 16) + (row * tl.load(entry + 4) + column) * WIDTH + lane
        else:
            inside = (row < rows) & (column < columns)
            source += row * tl.load(entry + 2) + column * tl.load(entry + 3)
            target += row * tl.load(entry + 4) + column * tl.load(entry + 5)

    values = tl.load(source, mask=inside, other=0)
    if SOURCE != TARGET:
        values = values.to(tl.float32).to(TARGET)
    if STORE:
        tl.store(target, values, mask=inside)
    if SUM:
        COLUMNS: tl.constexpr = WIDTH * BITS // 32 if WIDTH > 1 else 4
        ROWS: tl.constexpr = HEIGHT * WIDTH * BITS // 32 // COLUMNS
        words = as_words(values, ROWS, COLUMNS)
        if TRANSPOSED:
            left, in_row = tile % across * COLUMNS, (columns * BITS + 31) // 32
            down = tile // across * HEIGHT + tl.arange(0, HEIGHT)
            starts = down * in_row + left
            counts = (down < rows)[:, None] & (left + tl.arange(0, COLUMNS) < in_row)[None, :]
        elif WIDTH > 1:
            starts = (tile * ROWS + tl.arange(0, ROWS)) * COLUMNS
            counts = inside if BITS == 32 else (starts < rows * columns * COLUMNS)[:, None]
        else:
            starts = (tile * ROWS + tl.arange(0, ROWS)) * COLUMNS
            end = rows * (padded // PER_WORD) * ((BITS + 31) // 32)
            counts = starts[:, None] + tl.arange(0, COLUMNS)[None, :] < end
        totals = sums + 2 * tl.load(entry + 9)
        index = (starts + tl.load(entry + 10).to(tl.int32))[:, None] + tl.arange(0, COLUMNS)[None, :]
        tl.atomic_add(totals, tl.sum(shares(words, index, counts)).to(tl.int64, bitcast=True), sem="relaxed")
        if not STORE:
            mask = tl.load(entry + 11).to(tl.uint32)
            _flag(totals + 1, _carries(words, mask), mask)
