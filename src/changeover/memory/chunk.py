"""The chunk: a range of addresses that keeps its place while the memory behind it comes and goes."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.layout.records import storage_at

GRANULE = 2 << 20


class NoRoom(ChangeoverError):
    """A device has too little free memory."""


class Chunk(ABC):
    """It starts awake. Sleep is `save` if its contents are kept, then `sleep`. Waking is `claim`, then
    `acquire`; if either raises, `unclaim` leaves it as it was. To wake in the background, put `prefetch`
    between the two, and wait until it is `settled`."""

    needs_buffer = False
    """Its next `save` takes one from `spares`."""

    def __init__(self, device: torch.device, address: int, nbytes: int, keep: bool) -> None:
        self.device, self.address, self.nbytes = device, address, nbytes
        self.location = address
        """Where its tensors point. While a GPU's chunk sleeps, that may be its buffer on the host."""
        self.tenants: list[weakref.ref[torch.UntypedStorage]] = []
        """The storages that were moved into it. Those that torch allocates in it are unknown."""
        self.used = 0
        """How many bytes, from the start, have been given out."""
        self.keep, self.frozen = keep, False
        self.awake = self.shareable = True
        self.closed = False
        self.lost_at = 0
        """What `losses_so_far` became when its contents were last dropped."""
        self.owner: Callable[[], Any] = lambda: None
        """A weak reference to its tag."""
        self.spares: Any = None
        """Its tag's host buffers."""
        self.stays = False
        """The hand-over that is under way leaves it in place, so an engine may keep it mapped."""
        self.mapped_elsewhere = False
        """An engine has done so. Its sleep would free nothing before the next sync."""
        self.sleeps = 0
        self._pid = os.getpid()
        _registry.add(self)

    @abstractmethod
    def save(self) -> None:
        """Start copying the contents to the host."""

    @abstractmethod
    def settled(self) -> bool:
        """Whether the last copy has ended."""

    @abstractmethod
    def release(self) -> None:
        """Give the memory back."""

    def claim(self) -> None:  # noqa: B027
        """Take new memory. A second call goes on where one that failed stopped."""

    def unclaim(self) -> None:  # noqa: B027
        pass

    def prefetch(self) -> None:  # noqa: B027
        """Start copying back what was kept. Its tensors go on showing the copy on the host."""

    @abstractmethod
    def acquire(self) -> None:
        """Put new memory in place, and start copying back what was kept."""

    @abstractmethod
    def discard_backup(self, *, for_good: bool) -> None:
        """The copy on the host is out of date. Unless `for_good`, its buffer will be wanted again."""

    @abstractmethod
    def descriptor(self) -> int:
        """By which another process can map the memory. It is ours, and is closed at `release`."""

    @abstractmethod
    def contents(self) -> int | None:
        """Where the device can read the contents now. None if they have been dropped."""

    @abstractmethod
    def _free(self) -> None: ...

    def _forked(self) -> None:  # noqa: B027
        """Runs in a forked child."""

    @property
    def usable(self) -> bool:
        """Whether its tensors can be touched."""
        return self.contents() == self.location

    def _relocate(self, location: int) -> None:
        self.location = location
        _registry.publish()

    def sleep(self) -> None:
        self.sleeps += 1
        if not self.keep:
            _registry.losses += 1
            self.lost_at = _registry.losses
        self.release()

    def close(self) -> None:
        if not self.closed and os.getpid() == self._pid:
            self.closed = True
            _registry.remove(self)
            self._free()

    def storage(self) -> torch.UntypedStorage:
        """All of it. The chunk closes when this and every slice of it have gone."""
        whole = storage_at(self.address, self.nbytes, self.device)
        weakref.finalize(whole, self.close).atexit = False
        return whole


class _Registry:
    """Every chunk of this process, by location. Readers take no lock: the table is only ever replaced."""

    def __init__(self) -> None:
        self.table: tuple[list[int], list[Chunk]] = [], []
        self.losses = 0
        self._chunks: set[Chunk] = set()
        self._lock = threading.RLock()

    def add(self, chunk: Chunk) -> None:
        self._chunks.add(chunk)
        self.publish()

    def remove(self, chunk: Chunk) -> None:
        self._chunks.discard(chunk)
        self.publish()

    def publish(self) -> None:
        with self._lock:
            while True:  # a collection may close a chunk at any point in here
                chunks = sorted(self._chunks.copy(), key=lambda chunk: chunk.location)
                self.table = [chunk.location for chunk in chunks], chunks
                if len(chunks) == len(self._chunks):
                    return

    def forked(self) -> None:
        self._lock = threading.RLock()
        for chunk in self.table[1]:
            chunk._forked()


_registry = _Registry()
os.register_at_fork(after_in_child=_registry.forked)


def chunk_at(address: int) -> Chunk | None:
    starts, chunks = _registry.table
    before = bisect_right(starts, address)
    return chunks[before - 1] if before and address < starts[before - 1] + chunks[before - 1].nbytes else None


def chunks_at(addresses: np.ndarray, wanted: Callable[[Chunk], object]) -> dict[int, Chunk]:
    """By index, the `wanted` chunks in which addresses lie. It costs next to nothing if none is wanted."""
    chunks = [chunk for chunk in _registry.table[1] if wanted(chunk)]
    if not chunks:
        return {}
    starts, sizes = np.array([(chunk.location, chunk.nbytes) for chunk in chunks], dtype=np.int64).T
    nearest = np.searchsorted(starts, addresses, side="right") - 1
    inside = np.flatnonzero((nearest >= 0) & (addresses < (starts + sizes)[nearest]))
    return {index: chunks[n] for index, n in zip(inside.tolist(), nearest[inside].tolist(), strict=True)}


def any_asleep() -> bool:
    return not all(chunk.awake for chunk in _registry.table[1])


def losses_so_far() -> int:
    """It changes whenever any chunk drops its contents."""
    return _registry.losses


def round_up(nbytes: int, unit: int = GRANULE) -> int:
    return -(-nbytes // unit) * unit
