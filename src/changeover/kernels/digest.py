"""Digests on the host, which tell whether memory has changed.

The checksum won't do for that. It is linear, so steps of equal size and opposite sign, which is how router
biases move, often cancel in it. A digest hashes each word with its position before it adds them. The Triton
kernel's numbers differ from these, so compare only those of one program.
"""

from collections.abc import Sequence

import numpy as np
import torch

from changeover.kernels.checksum import CHUNK_BYTES
from changeover.kernels.host import in_threads
from changeover.kernels.views import tensor_at
from changeover.plan.copies import Copy

_WORDS = CHUNK_BYTES // 16
_ODD = 0x2545F4914F6CDD1D
_KEYS = np.random.default_rng(0).integers(1 << 64, size=_WORDS, dtype=np.uint64)


def _digest(matrix: torch.Tensor) -> int:
    rows, columns = matrix.shape
    height, total = max(8 * _WORDS // (columns * matrix.element_size()), 1), 0
    for row in range(0, rows, height):
        part = matrix[row : row + height].reshape(-1).contiguous()
        raw = part.as_strided((part.numel(),), (1,)).view(torch.uint8).numpy()
        for start in range(0, raw.size, 8 * _WORDS):
            chunk = raw[start : start + 8 * _WORDS]
            if chunk.size % 8:
                chunk = np.concatenate([chunk, np.zeros(-chunk.size % 8, np.uint8)])
            words = chunk.view(np.uint64) + _KEYS[: chunk.size // 8]
            words ^= words >> np.uint64(32)
            words *= np.uint64(_ODD)
            words ^= words >> np.uint64(32)
            total = (total * _ODD + int(np.einsum("i,i", words, _KEYS[: words.size]))) % (1 << 64)
    return total


class HostDigester:
    def __init__(self, copies: Sequence[Copy]) -> None:
        self._copies = copies
        self._addresses = np.zeros(0, dtype=np.int64)
        self._sums: list[int] = []

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._addresses = sources.copy()

    def run(self, batch: int) -> None:
        def digest(copy: Copy) -> int:
            return _digest(tensor_at(self._addresses, copy.source, (copy.rows, copy.columns), host))

        host = torch.device("cpu")
        self._sums = in_threads(digest, self._copies, torch.get_num_threads())

    def checksums(self) -> np.ndarray:
        return np.array(self._sums, dtype=np.uint64)
