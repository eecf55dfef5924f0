"""Run copies on the host.

Torch opens a parallel region for each tensor. With thousands of tensors, and the other side of the sync on
the same cores, that costs two to five times the copy. So copies that need no cast go to NumPy instead, in
one long share for each thread.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch

from changeover.kernels.views import ViewProgram
from changeover.layout.records import View, itemsize
from changeover.plan.copies import Copy

_MOST_BYTES = 128 << 20  # in a share: between two signs of progress
_LEAST_BYTES = 4 << 20  # for which a thread is worth starting
_Share = list[tuple[np.ndarray, np.ndarray]]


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


class HostCopier:
    def __init__(self, batches: Sequence[Sequence[Copy]]) -> None:
        self._threads = torch.get_num_threads()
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

    def run(self, batch: int, tick: Callable[[], None]) -> None:
        shares = self._arrays[batch]
        with ThreadPoolExecutor(self._threads, "changeover-copy") as pool:
            for _ in (pool.map if min(self._threads, len(shares)) > 1 else map)(_run_share, shares):
                tick()
        self._others.run(batch, tick)
