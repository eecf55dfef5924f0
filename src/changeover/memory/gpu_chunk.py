"""A chunk of a GPU's memory, and the pinned buffer that holds its contents while it sleeps."""

import contextlib
import os
from functools import cache
from typing import Any

import torch

from changeover.layout.records import storage_at
from changeover.memory import cuda, swap, virtual
from changeover.memory.chunk import Chunk, NoRoom, round_up
from changeover.memory.pinned import Pinned

_COPY_BYTES = 128 << 20
_PIECE_BYTES = 2 << 30
"""Large scratch, such as a KV cache, is made of allocations of this size. The driver wipes each as a whole
when it is freed, and whoever needs any of that memory has to wait."""


@cache
def _scratch(device: torch.device) -> int:
    return cuda.allocate(device, 4)


def _pull(device: torch.device, target: int, source: int, nbytes: int) -> None:
    """Copy from the host with a kernel. The driver wipes freed memory with the engine that a plain copy would
    use, so just after a KV cache has been given up, such a copy has to wait: 2.5 ms for each GiB freed."""
    into, words = (
        torch.empty(0, dtype=torch.int32, device=device).set_(storage_at(address, nbytes, device))
        for address in (target, source)
    )
    # Leaving a stream selects the device of the one before, which on a new thread opens a context on GPU 0.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.ExternalStream(cuda.copy_stream(device), device)),
    ):
        torch.bitwise_or(words, 0, out=into)


def _create(device: torch.device, nbytes: int) -> Any:
    try:
        return virtual.create(device, nbytes)
    except cuda.DriverError as error:
        if not error.out_of_memory:
            raise
        free, total = cuda.call("cuMemGetInfo")
        raise NoRoom(
            f"{cuda.uuid(device.index)} has {free >> 20:,} MiB free of {total >> 20:,}, and a chunk needs "
            f"{nbytes >> 20:,}"
        ) from None


class GpuChunk(Chunk):
    def __init__(self, device: torch.device, nbytes: int, keep: bool) -> None:
        self.device, self.nbytes = device, round_up(nbytes)
        step = _PIECE_BYTES if not keep and self.nbytes > 2 * _PIECE_BYTES else self.nbytes
        self._pieces = [(start, min(step, self.nbytes - start)) for start in range(0, self.nbytes, step)]
        self._handles: list[Any] = []
        self._mapped = 0
        """How many of the pieces are."""
        self._fd: int | None = None
        self._backup: Pinned | None = None
        self._fence: cuda.Fence | None = None
        with cuda.current(device), contextlib.ExitStack() as undo:
            self.address = virtual.reserve(self.nbytes)
            undo.callback(virtual.unreserve, self.address, self.nbytes)
            undo.callback(self._let_go)
            self.claim()
            self._map()
            undo.pop_all()
        super().__init__(device, self.address, self.nbytes, keep)
        self.shareable = virtual.can_share(device.index) and len(self._pieces) == 1

    @property
    def needs_buffer(self) -> bool:  # type: ignore[override]
        return self._backup is None

    def save(self) -> None:
        with cuda.current(self.device):
            if self._backup is None:
                self._backup = self.spares.take(self.device, self.nbytes)
                # Load the kernel now: a wake may leave no room to.
                _pull(self.device, self._backup.address, self._backup.address, 512)
            self._copy(self._backup.address, self.address)
            self._mark()

    def settled(self) -> bool:
        return self._fence is None or self._fence.passed()

    def release(self) -> None:
        # Touching unmapped memory is fatal to a process, so tensors show the backup while they sleep. Mapping
        # it at their own addresses would do that too, but takes 8 to 17 ms for each GiB.
        if self.keep and self._backup is not None and self.tenants:
            for storage in self._tenants():
                swap.point_away(storage, storage.data_ptr() - self.address + self._backup.address)
            self._relocate(self._backup.address)
        with cuda.current(self.device):
            self._let_go()
            self.awake = False

    def claim(self) -> None:
        with cuda.current(self.device):
            for _, nbytes in self._pieces[len(self._handles) :]:
                self._handles.append(_create(self.device, nbytes))

    def unclaim(self) -> None:
        with cuda.current(self.device):
            if self._mapped:  # an interrupted `acquire` may have begun a copy
                cuda.call("cuStreamSynchronize", cuda.copy_stream(self.device))
            self._let_go()

    def prefetch(self) -> None:
        """With a copy engine, which leaves the multiprocessors to the trainer."""
        assert self._backup is not None
        with cuda.current(self.device):
            self._map()
            self._copy(self.address, self._backup.address)
            self._mark()

    def acquire(self) -> None:
        with cuda.current(self.device):
            if not self._mapped:
                self._map()
                if self.keep and self._backup is not None:
                    _pull(self.device, self.address, self._backup.address, self.used)
                    self._mark()
        self.awake = True
        if self.location != self.address:
            for storage in self._tenants():
                swap.point_home(storage)
            self._relocate(self.address)

    def discard_backup(self, *, for_good: bool) -> None:
        if for_good:  # else it stays: pinning takes ten times as long as copying
            self._backup = None

    def descriptor(self) -> int:
        if self._fd is None:
            with cuda.current(self.device):
                self._fd = virtual.export(self._handles[0])
            os.set_inheritable(self._fd, False)
        return self._fd

    def contents(self) -> int | None:
        if self.awake:
            return self.address
        return self._backup.address if self.keep and self._backup is not None else None

    def _tenants(self) -> list[torch.UntypedStorage]:
        """Those that haven't gone, or been moved out."""
        storages = (storage for tenant in self.tenants if (storage := tenant()) is not None)
        return [storage for storage in storages if 0 <= storage.data_ptr() - self.location < self.nbytes]

    def _copy(self, target: int, source: int) -> None:
        """A copy engine serves one stream until that needs another engine, so the program's own copies would
        wait for all of ours. A memset of nothing that matters lets them in between the parts."""
        stream = cuda.copy_stream(self.device)
        for start in range(0, self.used, _COPY_BYTES):
            cuda.call("cuMemsetD32Async", _scratch(self.device), 0, 1, stream)
            cuda.call(
                "cuMemcpyAsync", target + start, source + start, min(_COPY_BYTES, self.used - start), stream
            )

    def _mark(self) -> None:
        self._fence = self._fence or cuda.Fence(self.device)
        self._fence.record_on(cuda.copy_stream(self.device))

    def _map(self) -> None:
        for (start, nbytes), handle in zip(self._pieces, self._handles, strict=True):
            virtual.map_at(self.device, self.address + start, nbytes, handle)
            self._mapped += 1

    def _let_go(self) -> None:
        self._close_descriptor()
        while self._mapped:
            start, nbytes = self._pieces[self._mapped - 1]
            virtual.unmap(self.address + start, nbytes)
            self._mapped -= 1
        while self._handles:
            virtual.release(self._handles.pop())

    def _close_descriptor(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _forked(self) -> None:
        self._close_descriptor()  # or a data loader's worker would keep the memory from being freed

    def _free(self) -> None:
        with contextlib.suppress(cuda.DriverError), cuda.current(self.device):
            cuda.call("cuCtxSynchronize")  # as cudaFree does
            self._let_go()
            virtual.unreserve(self.address, self.nbytes)
        if self._backup is not None and self.owner() is not None:
            self.spares.add(self._backup)
        self._backup = None
