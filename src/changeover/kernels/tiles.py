"""The Triton kernel: each block copies, or takes the checksum of, one tile of one copy in a table."""

import triton
import triton.language as tl

from changeover.kernels import checksum

FIELDS = 12
"""A row of the table, in int64: the source's and the target's address; the source's row and column
strides; the target's; rows; columns; the number of its first tile; the number of its checksum, and of its
first word there, which is even; the target dtype's `exponents`."""
_FIELDS = tl.constexpr(FIELDS)
_KEY, _FIRST, _SECOND = map(tl.constexpr, (checksum.KEY, checksum.FIRST, checksum.SECOND))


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
def mixed(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """As checksum.py defines it."""
    x = words + index.to(tl.uint32) * tl.full((), _KEY, tl.uint32)
    x = (x ^ x >> 16) * tl.full((), _FIRST, tl.uint32)
    x = (x ^ x >> 15) * tl.full((), _SECOND, tl.uint32)
    return x ^ x >> 16


@triton.jit
def share(words: tl.tensor, starts: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """Of a checksum, for rows of words whose first numbers are `starts`. If those are all EVEN, the words to
    be shifted are known, and can be summed in 32 bits."""
    index = starts[:, None] + tl.arange(0, words.shape[1])[None, :]
    x = tl.where(inside, mixed(words, index), 0)
    if EVEN:
        even, odd = tl.split(tl.reshape(x, (words.shape[0], words.shape[1] // 2, 2)))
        total = tl.sum(even.to(tl.uint64)) + (tl.sum(odd).to(tl.uint64) << 32)
    else:
        total = tl.sum(x.to(tl.uint64) << ((index & 1) * 32).to(tl.uint64))
    return total


@triton.jit
def _flag(place: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    """Store 1 if any word has a whole run of `mask` set. Threads store on their own, and so never wait."""
    lowest = mask ^ mask & mask << 1
    a, b = tl.split(tl.reshape((words & mask) + lowest, (words.numel // 4, 2, 2)))
    a, b = tl.split(a | b)
    tl.store(place + tl.zeros(a.shape, tl.int32), 1, mask=(a | b) & (mask + lowest) != 0)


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
        starts += tl.load(entry + 10).to(tl.int32)
        if TRANSPOSED or WIDTH == 1:
            total = share(words, starts, counts, False)
        else:
            # Masks would slow the hash below the memory's speed, so a last tile takes its padding out again.
            total = share(words, starts, True, True)
            if (tile + 1) * HEIGHT > rows * columns:
                total -= share(tl.zeros_like(words), starts, ~counts, True)
        tl.atomic_add(totals, total.to(tl.int64, bitcast=True), sem="relaxed")
        if not STORE:
            _flag(totals + 1, words, tl.load(entry + 11).to(tl.uint32))
