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
_ROW_BYTES = 32 << 10
_NARROW_BYTES = 1 << 10


def weighted(raw: np.ndarray, position: int) -> int:
    """The share of a vector or matrix of bytes that starts at `position`. It is right modulo 2**64."""
    if raw.ndim == 2 and not raw.flags.c_contiguous:
        width = raw.shape[1]
        if width >= _NARROW_BYTES and not width % 8 and not position % 4:
            return _by_windows(raw, position // 4)
    raw, head = raw.ravel(), -position % 4
    end = head + max(raw.size - head, 0) // _ROW_BYTES * _ROW_BYTES
    if end == head:
        return _by_words(raw, position)
    body = _by_windows(raw[head:end].reshape(-1, _ROW_BYTES), (position + head) // 4)
    return _by_words(raw[:head], position) + body + _by_words(raw[end:], position + end)


def _by_words(raw: np.ndarray, position: int) -> int:
    if not raw.size:
        return 0
    head = position % 4
    words = np.frombuffer(bytes(head) + raw.tobytes() + bytes(-(head + raw.size) % 4), np.uint32)
    first = 2 * (position // 4) + 1
    return int(words @ np.arange(first, first + 2 * len(words), 2, dtype=np.uint64))


def _by_windows(raw: np.ndarray, first: int) -> int:
    """The share of a matrix whose width is a multiple of 8 and whose first word is number `first`.

    NumPy is fast only at adding 64-bit numbers, and each call costs a turn of the GIL. So this reads words k
    and k + 1 together, as window k. Weighing it by (2k + 1) - (2k - 1) * 2**32 gives each word its own
    weight over the two windows that hold it. That is linear in k, so sums of rows and of columns are enough.
    """
    even, odd, words = raw.view(np.uint64), raw[:, 4:-4].view(np.uint64), raw.view(np.uint32)
    height, width = words.shape
    # The windows that hang over the ends of each row.
    before, after = words[:, 0].astype(np.uint64) << np.uint64(32), words[:, -1].astype(np.uint64)
    columns = np.empty(width + 1, np.uint64)
    columns[1::2], rows = even.sum(0), even.sum(1)
    columns[2:-1:2], columns[0], columns[-1] = odd.sum(0), before.sum(), after.sum()
    rows += odd.sum(1) + before + after
    total = int(rows.sum())
    by_k = (first - 1) * total + width * int(rows @ np.arange(height, dtype=np.uint64))
    by_k += int(columns @ np.arange(width + 1, dtype=np.uint64))
    return 2 * by_k + total - (2 * by_k - total << 32)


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
