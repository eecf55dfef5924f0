"""The checksum of a copy, on the host. The Triton kernel computes the same number.

Take the copy's elements in row-major order, in the target's dtype, and read those bytes as little-endian
32-bit words, the last padded with zeros. The checksum is the sum of word k times (2k + 1), modulo 2**64.
It changes with any one word, any two flipped bits, and any swap of two unequal words. It detects faults,
and is no defence against a forger.
"""

from collections.abc import Iterator

import numpy as np
import torch

CHUNK_BYTES = 1 << 19  # with a temporary of the same size, this stays in a core's cache
_ROW = 512
_INDICES = np.arange(_ROW, dtype=np.uint64)


def _moments(values: np.ndarray) -> tuple[int, int]:
    """The sums of value k and of k times value k, modulo 2**64. NumPy adds far faster than it multiplies."""
    columns, rows = values.sum(0), values.sum(1)
    return int(rows.sum()), _ROW * int(rows @ np.arange(len(rows), dtype=np.uint64)) + int(columns @ _INDICES)


def weighted(raw: np.ndarray, position: int) -> int:
    """The share of the bytes that start at `position`, taken two words at a time."""
    head, tail = position % 8, -(position % 8 + raw.size) % (8 * _ROW)
    if head or tail:
        raw = np.concatenate([np.zeros(head, np.uint8), raw, np.zeros(tail, np.uint8)])
    pairs = raw.view(np.uint64).reshape(-1, _ROW)
    (both, both_by_k), (high, high_by_k) = _moments(pairs), _moments(pairs >> np.uint64(32))
    low, low_by_k = both - (high << 32), both_by_k - (high_by_k << 32)
    first = 4 * (position // 8)
    return 4 * (low_by_k + high_by_k) + (first + 1) * low + (first + 3) * high


def of_rows(raw: np.ndarray) -> np.ndarray:
    """The checksum of each row of a dense matrix of bytes, whose width is a multiple of 8. It is ruined."""
    pairs = raw.view(np.uint64)
    even = 4 * np.arange(pairs.shape[1], dtype=np.uint64) + np.uint64(1)
    # Weighing a pair as its low word also adds its high word, shifted. The second sum takes that back.
    sums: np.ndarray = np.einsum("ij,j->i", pairs, even)
    pairs >>= np.uint64(32)
    return sums + np.einsum("ij,j->i", pairs, even + np.uint64(2) - (even << np.uint64(32)))


def _chunks(matrix: torch.Tensor, elements: int) -> Iterator[torch.Tensor]:
    """Parts in order, of at most `elements`."""
    rows, columns = matrix.shape
    if columns <= elements:
        yield from matrix.split(elements // columns)
    else:
        for row in range(rows):
            yield from matrix[row].split(elements)


def checksum(matrix: torch.Tensor, dtype: torch.dtype, *, was_cast: bool) -> int:
    """The checksum of a matrix once it is cast to `dtype`.

    The bits that a host's cast gives a NaN depend on the memory layout, so with `was_cast` all NaNs count
    as one value.
    """
    total = position = 0
    for chunk in _chunks(matrix, CHUNK_BYTES // dtype.itemsize):
        values = chunk.to(dtype).reshape(-1).cpu()
        if was_cast and dtype.is_floating_point and (dtype.itemsize == 1 or values.sum().isnan()):
            wide = values.double()
            values = wide.masked_fill(wide.isnan(), torch.nan).to(dtype)
        raw = values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
        total += weighted(raw, position)
        position += raw.size
    return total % (1 << 64)
