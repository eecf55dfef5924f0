"""The checksum of a copy, on the host. The Triton kernel computes the same number.

Take the copy's elements in row-major order, in the target's dtype, and read those bytes as little-endian
32-bit words, the last padded with zeros. The checksum is the sum of word k times (2k + 1), modulo 2**64.
It changes with any one word, any two flipped bits, and any swap of two unequal words. It detects faults,
and is no defence against a forger.
"""

from collections.abc import Iterator

import numpy as np
import torch

_CHUNK_BYTES = 1 << 18  # with its widened copy, this stays in a core's cache
_WEIGHTS = np.arange(1, _CHUNK_BYTES // 2, 2, dtype=np.uint64)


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
    for chunk in _chunks(matrix, _CHUNK_BYTES // dtype.itemsize - 4):
        values = chunk.to(dtype).reshape(-1).cpu()
        if was_cast and dtype.is_floating_point and (dtype.itemsize == 1 or values.sum().isnan()):
            wide = values.double()
            values = wide.masked_fill(wide.isnan(), torch.nan).to(dtype)
        raw = values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
        head, tail = position % 4, -(position + raw.size) % 4
        words = (np.pad(raw, (head, tail)) if head or tail else raw).view(np.uint32).astype(np.uint64)
        total += int(np.dot(words, _WEIGHTS[: words.size])) + 2 * (position // 4) * int(words.sum())
        position += raw.size
    return total % (1 << 64)
