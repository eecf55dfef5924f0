"""Run copies and checksums on the host, with host.c, in one long share for each thread.

Torch opens a parallel region for each tensor. With thousands of tensors, and the other side of the sync on
the same cores, that costs two to five times the copy.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Thread, current_thread

import numpy as np
import torch

from changeover.kernels.checksum import exponents, per_word, words_in
from changeover.kernels.native import host_kernel
from changeover.layout.records import itemsize
from changeover.plan.copies import Copy
from changeover.progress import progress

_MOST_BYTES = 128 << 20  # in a share: between two signs of progress
_LEAST_BYTES = 4 << 20  # for which a thread is worth starting
_FIELDS = 11  # those of a Part in host.c. Our rows go on with the two buffers, and the checksum's number.


def has_kernel(copy: Copy) -> bool:
    source, target = copy.source, copy.target
    known = source.dtype == target.dtype or (source.dtype, target.dtype) == ("float32", "bfloat16")
    return known and source.strides[1] == target.strides[1] == 1 and host_kernel() is not None


def _cut(copy: Copy, most: int) -> Iterator[tuple[Copy, int]]:
    """Parts of about `most` bytes, each with the number of its first word within the copy."""
    width = max(most // itemsize(copy.target.dtype) // per_word(copy), 1) * per_word(copy)
    height = max(width // copy.columns, 1)
    for row in range(0, copy.rows, height):
        for column in range(0, copy.columns, width):
            part = copy.block(row, min(height, copy.rows - row), column, min(width, copy.columns - column))
            yield part, row * words_in(copy, copy.columns) + words_in(copy, column)


def _row(part: Copy, word: int) -> list[int]:
    source, target = part.source, part.target
    read, written = itemsize(source.dtype), itemsize(target.dtype)
    number, first = part.checksum or (0, -1 - word)
    return [
        *(
            source.offset * read,
            target.offset * written,
            source.strides[0] * read,
            target.strides[0] * written,
        ),
        *(part.rows, part.columns * written, read != written, first + word, exponents(target.dtype), 0, 0),
        *(source.buffer, target.buffer, number),
    ]


class _Pool:
    """Kept, because starting its threads can take longer than filling a ring's slot. The programs that use it
    own it together, and its threads end with the last of them."""

    def __init__(self, size: int) -> None:
        started: list[Thread] = []
        self.executor = ThreadPoolExecutor(size, "changeover-copy", lambda: started.append(current_thread()))
        weakref.finalize(self, _end, self.executor, started)


def _end(executor: ThreadPoolExecutor, threads: list[Thread]) -> None:
    executor.shutdown(wait=False)
    for thread in set(threads) - {current_thread()}:  # the garbage collector runs on any thread
        thread.join(1)


_pools: weakref.WeakValueDictionary[int, _Pool] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_pools.clear)


def _pool(threads: int) -> _Pool:
    return _pools.get(threads) or _pools.setdefault(threads, _Pool(threads))


def _in_threads(function: Callable[[range], None], shares: Sequence[range], threads: int) -> None:
    pool = _pool(threads) if min(threads, len(shares)) > 1 else None
    futures = [pool.executor.submit(function, share) for share in shares] if pool else []
    try:
        for _ in (future.result() for future in futures) if futures else map(function, shares):
            progress()
    finally:  # the memory is ours only until we return
        wait([future for future in futures if not future.cancel()])


class HostProgram:
    def __init__(
        self, device: torch.device, batches: Sequence[Sequence[Copy]], store: bool, sums: int
    ) -> None:
        self._store, self._count, self._threads = store, sums, torch.get_num_threads()
        self._pool = _pool(self._threads)
        self._shares: list[list[range]] = []
        rows: list[list[int]] = []
        for batch in batches:
            total = sum(copy.nbytes for copy in batch)
            count = self._threads * -(-total // (self._threads * _MOST_BYTES))
            size, done, starts = max(-(-total // max(count, 1)), _LEAST_BYTES), 0, list[int]()
            for copy in batch:
                for part, word in _cut(copy, size // 8) if copy.nbytes > size // 8 else [(copy, 0)]:
                    if done >= len(starts) * size:
                        starts.append(len(rows))
                    rows.append(_row(part, word))
                    done += part.nbytes
            self._shares.append(list(map(range, starts, [*starts[1:], len(rows)])))
        self._rows = np.array(rows, dtype=np.int64).reshape(-1, _FIELDS + 3)
        self._parts = self._rows[:, :_FIELDS].copy()

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        rows = self._rows
        self._parts[:, 0] = rows[:, 0] + sources[rows[:, _FIELDS]]
        self._parts[:, 1] = rows[:, 1] + targets[rows[:, _FIELDS + 1]] if self._store else 0

    def run(self, batch: int) -> None:
        kernel, address, pitch = host_kernel(), self._parts.ctypes.data, self._parts.strides[0]
        assert kernel is not None
        _in_threads(lambda s: kernel(address + s.start * pitch, len(s)), self._shares[batch], self._threads)

    def totals(self) -> np.ndarray:
        totals = np.zeros((self._count, 2), dtype=np.uint64)
        np.add.at(totals, self._rows[:, -1], self._parts[:, -2:].view(np.uint64))
        return totals
