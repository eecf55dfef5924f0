"""The Triton kernel: each block copies, or takes the checksum of, one tile of one copy in a table."""

import triton
import triton.language as tl

FIELDS = 10
"""A row of the table, in int64: the source's and the target's address; the source's row and column
strides; the target's; rows; columns; the number of its first tile; the index of its checksum."""
_FIELDS = tl.constexpr(FIELDS)


@triton.jit
def weighted(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Each element's share of the checksum that checksum.py defines."""
    index = index.to(tl.uint32)
    if values.dtype.primitive_bitwidth == 64:
        bits = values.to(tl.uint64, bitcast=True)
        return (bits & 0xFFFFFFFF) * (4 * index + 1).to(tl.uint64) + (bits >> 32) * (4 * index + 3).to(
            tl.uint64
        )
    else:  # noqa: RET505 - Triton compiles whatever follows a return
        if values.dtype.primitive_bitwidth == 32:
            word = values.to(tl.uint32, bitcast=True)
        elif values.dtype.primitive_bitwidth == 16:
            word = values.to(tl.uint16, bitcast=True).to(tl.uint32) << (index & 1) * 16
            index = index >> 1
        else:
            word = values.to(tl.uint8, bitcast=True).to(tl.uint32) << (index & 3) * 8
            index = index >> 2
        return word.to(tl.uint64) * (2 * index + 1).to(tl.uint64)


@triton.jit
def _mixed(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Each integer's share of a digest: a hash of it and its position."""
    word = values.to(tl.int64).to(tl.uint64, bitcast=True) + index.to(tl.uint64) * 0x5851F42D4C957F2D
    word = (word ^ (word >> 32)) * 0x2545F4914F6CDD1D
    word = (word ^ (word >> 32)) * 0x2545F4914F6CDD1D
    return word ^ (word >> 32)


@triton.jit(do_not_specialize=["first"])
def run_tiles(
    table: tl.tensor,
    owners: tl.tensor,
    sums: tl.tensor,
    first: int,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STORE: tl.constexpr,
    DIGEST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A tile is HEIGHT x WIDTH elements, in one of two arrangements.

    TRANSPOSED: a block of a matrix whose source runs down the rows and whose target runs along them.
    Otherwise: HEIGHT consecutive vectors of WIDTH adjacent elements, and the table counts in vectors. With
    WIDTH > 1, every vector is aligned to 16 bytes.
    """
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
        index = row * columns + column
        source += row + column * tl.load(entry + 3)
        target += row * tl.load(entry + 4) + column
    else:
        vector = (tile * HEIGHT + tl.arange(0, HEIGHT))[:, None]
        lane = tl.arange(0, WIDTH)[None, :]
        row = (vector.to(tl.uint32) // columns.to(tl.uint32)).to(tl.int32)
        column = vector - row * columns
        inside = tl.broadcast_to(row < rows, (HEIGHT, WIDTH))
        index = vector * WIDTH + lane
        if WIDTH > 1:
            source = tl.multiple_of(source, 16) + (row * tl.load(entry + 2) + column) * WIDTH + lane
            target = tl.multiple_of(target, 16) + (row * tl.load(entry + 4) + column) * WIDTH + lane
        else:
            source += row * tl.load(entry + 2) + column * tl.load(entry + 3)
            target += row * tl.load(entry + 4) + column * tl.load(entry + 5)

    values = tl.load(source, mask=inside, other=0)
    if SOURCE != TARGET:
        values = values.to(tl.float32).to(TARGET)
    if STORE:
        tl.store(target, values, mask=inside)
    else:
        shares = _mixed(values, index) if DIGEST else weighted(values, index)
        total = tl.sum(tl.sum(shares, axis=1), axis=0)
        tl.atomic_add(sums + tl.load(entry + 9), total.to(tl.int64, bitcast=True), sem="relaxed")
