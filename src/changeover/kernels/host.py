"""Run copies and checksums on the host.

Torch opens a parallel region for each tensor. With thousands of tensors, and the other side of the sync on
the same cores, that costs two to five times the copy. So copies that need no cast go to NumPy instead, in
one long share for each thread.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Thread, current_thread
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import torch

from changeover.kernels.checksum import CHUNK_BYTES, of_rows, weighted
from changeover.kernels.views import ViewProgram
from changeover.layout.records import View, itemsize
from changeover.plan.copies import Copy
from changeover.progress import progress

_MOST_BYTES = 128 << 20  # in a share: between two signs of progress
_LEAST_BYTES = 4 << 20  # for which a thread is worth starting
_SMALL_BYTES = 64 << 10  # up to which the calls for a checksum cost more than its arithmetic
_Share = list[tuple[np.ndarray, np.ndarray]]
_Part = tuple[int, int, np.ndarray]
"""A copy's number, a position among its bytes, and the bytes from there on."""
_Work = TypeVar("_Work")
_Result = TypeVar("_Result")


def _is_plain(copy: Copy) -> bool:
    return copy.source.dtype == copy.target.dtype and copy.source.strides[1] == copy.target.strides[1] == 1


def _array(copy: Copy, view: View, addresses: np.ndarray) -> np.ndarray:
    unit = itemsize(view.dtype)
    interface = {
        "shape": (copy.rows, copy.columns * unit),
        "strides": (view.strides[0] * unit, 1),
        "data": (int(addresses[view.buffer]) + view.offset * unit, False),
        "typestr": "|u1",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _shares(copies: list[Copy], threads: int) -> list[list[Copy]]:
    """Equal shares, as many as a multiple of `threads`."""
    total = sum(copy.nbytes for copy in copies)
    count = threads * -(-total // (threads * _MOST_BYTES))
    size = max(-(-total // max(count, 1)), _LEAST_BYTES)
    shares: list[list[Copy]] = []
    room = 0
    for copy in copies:
        unit, elements, done = itemsize(copy.target.dtype), copy.rows * copy.columns, 0
        while done < elements:
            if room <= 0:
                shares.append([])
                room = size
            stop = min(elements, done - (-room // unit))
            shares[-1] += copy.between(done, stop)
            room -= (stop - done) * unit
            done = stop
    return shares


def _run_share(share: _Share) -> None:
    for target, source in share:
        np.copyto(target, source)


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


def in_threads(function: Callable[[_Work], _Result], shares: Sequence[_Work], threads: int) -> list[_Result]:
    pool = _pool(threads) if min(threads, len(shares)) > 1 else None
    futures = [pool.executor.submit(function, share) for share in shares] if pool else []
    results = []
    try:
        for result in (future.result() for future in futures) if futures else map(function, shares):
            results.append(result)
            progress()
    finally:  # the memory is ours only until we return
        wait([future for future in futures if not future.cancel()])
    return results


class HostCopier:
    def __init__(self, batches: Sequence[Sequence[Copy]]) -> None:
        self._threads = torch.get_num_threads()
        self._pool = _pool(self._threads)
        self._shares = [_shares([c for c in batch if _is_plain(c)], self._threads) for batch in batches]
        others = [[copy for copy in batch if not _is_plain(copy)] for batch in batches]
        self._others = ViewProgram(torch.device("cpu"), others, store=True, read_back=False)
        self._bound: tuple[np.ndarray, np.ndarray] | None = None
        self._arrays: list[list[_Share]] = []

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        if self._bound and all(map(np.array_equal, self._bound, (sources, targets))):
            return
        self._bound = sources.copy(), targets.copy()
        self._others.bind(sources, targets)
        self._arrays = [
            [[(_array(c, c.target, targets), _array(c, c.source, sources)) for c in share] for share in batch]
            for batch in self._shares
        ]

    def run(self, batch: int) -> None:
        in_threads(_run_share, self._arrays[batch], self._threads)
        self._others.run(batch)


class HostChecksummer:
    def __init__(self, copies: Sequence[Copy], read_back: bool) -> None:
        self._copies, self._read_back, self._threads = copies, read_back, torch.get_num_threads()
        self._pool = _pool(self._threads)
        # A few threads are fastest within the cache. Many need longer turns, or they queue for the GIL.
        self._step = (4 << 20) * min(-(-self._threads // 2), 8)
        self._cast = [number for number, copy in enumerate(copies) if not _is_plain(copy)]
        others = [copies[number] for number in self._cast]
        self._others = ViewProgram(torch.device("cpu"), [others], store=False, read_back=read_back)
        self._bound: np.ndarray | None = None
        self._shares: list[list[_Part]] = []
        self._stacks: list[list[np.ndarray]] = []
        """Small copies of one shape, which are summed together."""
        self._stacked: list[int] = []
        self._sums = np.zeros(0, dtype=np.uint64)

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._others.bind(sources, targets)
        addresses = targets if self._read_back else sources
        if self._bound is not None and np.array_equal(self._bound, addresses):
            return
        self._bound, self._shares, room = addresses.copy(), [], 0
        size = _MOST_BYTES // 4
        small: dict[tuple[int, int], dict[int, np.ndarray]] = defaultdict(dict)
        for number, copy in enumerate(self._copies):
            if _is_plain(copy):
                array = _array(copy, copy.target if self._read_back else copy.source, addresses)
                if array.size <= _SMALL_BYTES and array.size % 8 == 0:
                    small[array.shape][number] = array
                    continue
                for position, part in _cut(array, size):
                    if room <= 0:
                        self._shares.append([])
                        room = size
                    self._shares[-1].append((number, position, part))
                    room -= part.size
        self._stacks, self._stacked = [], [number for alike in small.values() for number in alike]
        for (rows, columns), alike in small.items():
            arrays, count = (
                list(alike.values()),
                max(CHUNK_BYTES * min(self._threads, 8) // (rows * columns), 1),
            )
            self._stacks += [arrays[start : start + count] for start in range(0, len(arrays), count)]

    def run(self, batch: int) -> None:
        totals: dict[int, int] = defaultdict(int)
        for found in in_threads(self._sum, self._shares, self._threads):
            for number, value in found:
                totals[number] += value
        self._sums = np.zeros(len(self._copies), dtype=np.uint64)
        self._sums[list(totals)] = np.array([total % (1 << 64) for total in totals.values()], dtype=np.uint64)
        if self._stacks:
            self._sums[self._stacked] = np.concatenate(in_threads(_sum_stack, self._stacks, self._threads))
        self._others.run(0)
        self._sums[self._cast] = self._others.checksums()

    def checksums(self) -> np.ndarray:
        return self._sums

    def _sum(self, share: list[_Part]) -> list[tuple[int, int]]:
        return [
            (number, sum(weighted(part, start + within) for within, part in _cut(array, self._step)))
            for number, start, array in share
        ]


def _sum_stack(arrays: list[np.ndarray]) -> np.ndarray:
    rows, columns = arrays[0].shape
    stack = np.concatenate(arrays, out=np.empty((len(arrays) * rows, columns), np.uint8))
    return of_rows(stack.reshape(len(arrays), -1))


def _cut(array: np.ndarray, most: int) -> Iterator[tuple[int, np.ndarray]]:
    """Parts of a matrix of bytes, in order, each with its position."""
    rows, columns = array.shape
    height = max(most // columns, 1)
    for row in range(0, rows, height):
        for column in range(0, columns, most):
            yield row * columns + column, array[row : row + height, column : column + most]
