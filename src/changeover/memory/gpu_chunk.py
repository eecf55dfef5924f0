"""A chunk of a GPU's memory, and the pinned buffer that holds its contents while it sleeps."""

import contextlib
import os
import weakref
from functools import cache
from typing import Any

import torch

from changeover.errors import ChangeoverError
from changeover.memory import cuda, virtual
from changeover.memory.chunk import Chunk, NoRoom, round_up


@cache
def _copy_stream(device: torch.device) -> int:
    """One for each GPU, so that transfers end in the order in which they were asked for."""
    return int(cuda.call("cuStreamCreate", cuda.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))


class _Backup:
    """Pinned host memory. With a `handle`, it can stand in at a sleeping chunk's own addresses."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.device, self.nbytes = device, nbytes
        self.handle: Any = None
        try:
            self._pin_virtual()
        except (cuda.DriverError, AttributeError):  # before CUDA 12.2, without NUMA, or that node is full
            try:
                self.address = int(cuda.call("cuMemHostAlloc", nbytes, 0))
            except cuda.DriverError as error:
                raise ChangeoverError(
                    f"can't pin {nbytes >> 20} MiB of host memory to keep a GPU's contents in ({error}); "
                    "free some host memory, or offload less"
                ) from error
        finalizer = weakref.finalize(self, _unpin, os.getpid(), device, self.address, nbytes, self.handle)
        finalizer.atexit = False

    def _pin_virtual(self) -> None:
        with contextlib.ExitStack() as undo:
            handle = virtual.create(self.device, self.nbytes, on_host=True)
            undo.callback(virtual.release, handle)
            self.address = virtual.reserve(self.nbytes)
            undo.callback(virtual.unreserve, self.address, self.nbytes)
            virtual.map_at(self.device, self.address, self.nbytes, handle)
            self.handle = handle
            undo.pop_all()


def _unpin(pid: int, device: torch.device, address: int, nbytes: int, handle: Any) -> None:
    if os.getpid() != pid:
        return
    with contextlib.suppress(cuda.DriverError), cuda.current(device):
        cuda.call("cuStreamSynchronize", _copy_stream(device))
        if handle is None:
            cuda.call("cuMemFreeHost", address)
        else:
            virtual.unmap(address, nbytes)
            virtual.unreserve(address, nbytes)
            virtual.release(handle)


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
    def __init__(self, device: torch.device, nbytes: int) -> None:
        nbytes = round_up(nbytes)
        with cuda.current(device), contextlib.ExitStack() as undo:
            self._handle = _create(device, nbytes)
            undo.callback(virtual.release, self._handle)
            address = virtual.reserve(nbytes)
            undo.callback(virtual.unreserve, address, nbytes)
            virtual.map_at(device, address, nbytes, self._handle)
            undo.pop_all()
        self._mapped = True
        self._fd: int | None = None
        self._backup: _Backup | None = None
        self._fence: cuda.Fence | None = None
        super().__init__(device, address, nbytes)
        self.shareable = virtual.can_share(device.index)

    def save(self) -> None:
        with cuda.current(self.device):
            if self._backup is None:
                fits = [b for b in self.spares if (b.device, b.nbytes) == (self.device, self.nbytes)]
                self._backup = fits[0] if fits else _Backup(self.device, self.nbytes)
                if fits:
                    self.spares.remove(self._backup)
            self._copy(self._backup.address, self.address)

    def settled(self) -> bool:
        return self._fence is None or self._fence.passed()

    def release(self) -> None:
        with cuda.current(self.device):
            self._let_go()
            self.awake = False
            self._stand_in()

    def acquire(self) -> None:
        with cuda.current(self.device):
            handle = _create(self.device, self.nbytes)
            try:
                self._unmap()
                virtual.map_at(self.device, self.address, self.nbytes, handle)
            except BaseException:
                virtual.release(handle)
                self._stand_in()
                raise
            self._handle, self._mapped, self.awake = handle, True, True
            if self.keep and self._backup is not None:
                self._copy(self.address, self._backup.address)

    def discard_backup(self, *, for_good: bool) -> None:
        if for_good:  # else it stays: pinning takes twenty times as long as copying
            self._backup = None

    def descriptor(self) -> int:
        if self._fd is None:
            with cuda.current(self.device):
                self._fd = virtual.export(self._handle)
            os.set_inheritable(self._fd, False)
        return self._fd

    def contents(self) -> int | None:
        if self.awake or self._mapped:
            return self.address
        return self._backup.address if self.keep and self._backup is not None else None

    def _stand_in(self) -> None:
        if self.keep and self._backup is not None and self._backup.handle is not None and not self._mapped:
            with contextlib.suppress(cuda.DriverError):  # no room even for page tables
                virtual.map_at(self.device, self.address, self.nbytes, self._backup.handle)
                self._mapped = True

    def _copy(self, target: int, source: int) -> None:
        stream = _copy_stream(self.device)
        cuda.call("cuMemcpyAsync", target, source, self.used, stream)
        self._fence = self._fence or cuda.Fence(self.device)
        self._fence.record_on(stream)

    def _unmap(self) -> None:
        if self._mapped:
            virtual.unmap(self.address, self.nbytes)
            self._mapped = False

    def _let_go(self) -> None:
        self._close_descriptor()
        self._unmap()
        if self._handle is not None:
            virtual.release(self._handle)
            self._handle = None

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
            self.spares.append(self._backup)
        self._backup = None
