"""Pinned host memory, in which a GPU's chunks keep their contents while they sleep.

Nearly all of pinning's time goes to the kernel clearing pages. So threads touch ordinary memory first, and
the driver then only has to register it, which is several times faster than asking the driver for the memory.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from changeover.errors import ChangeoverError, TimedOutError, describe
from changeover.memory import cuda, host, virtual
from changeover.memory.chunk import round_up

_THREADS = 8


class Pinned:
    """Kernels can use it too, at `address`."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.device, self.nbytes = device, nbytes
        try:
            if (available := host.memory()[0]) < 2 * nbytes:  # or the kernel would kill some process
                raise ChangeoverError(f"the host has {available >> 20:,} MiB left")
            memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):
                with contextlib.suppress(OSError):
                    memory.madvise(advice)
            self.host_address = start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            ctypes.memset(start, 0, nbytes)
            self.address = cuda.pin(device, start, nbytes)
        except (OSError, ChangeoverError) as error:
            raise ChangeoverError(
                f"can't pin {nbytes >> 20} MiB of host memory to keep a GPU's contents in "
                f"({describe(error.__cause__ or error)}); free some host memory, or offload less"
            ) from error
        weakref.finalize(self, _unpin, os.getpid(), device, start, memory).atexit = False


def _unpin(pid: int, device: torch.device, address: int, memory: mmap.mmap) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(cuda.DriverError), cuda.current(device):
            cuda.call("cuStreamSynchronize", cuda.copy_stream(device))
            cuda.unpin(device, address)
        memory.close()


class Spares:
    """A tag's buffers that no chunk has: those that are being pinned ahead, and those of closed chunks."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._buffers: list[tuple[torch.device, int, Future[Pinned]]] = []

    def prepare(self, device: torch.device, sizes: Iterable[int]) -> None:
        """See that there will be a buffer for each size. The threads end once they have pinned those."""
        free, pool = list(self._buffers), ThreadPoolExecutor(_THREADS, "changeover-pin", _set_up, (device,))
        for nbytes in map(round_up, sizes):
            if (found := _best(free, device, nbytes)) is not None:
                free.remove(found)
            else:
                self._buffers.append((device, nbytes, pool.submit(Pinned, device, nbytes)))
        pool.shutdown(wait=False)

    def take(self, device: torch.device, nbytes: int) -> Pinned:
        self.prepare(device, [nbytes])
        found = _best(self._buffers, device, nbytes)
        assert found is not None
        self._buffers.remove(found)
        try:
            return found[2].result(self._timeout)
        except TimeoutError:
            raise TimedOutError(
                f"pinning {nbytes >> 20:,} MiB has taken over {self._timeout:g} s; see whether the host is "
                "short of memory, or raise timeout="
            ) from None

    def add(self, buffer: Pinned) -> None:
        future = Future[Pinned]()
        future.set_result(buffer)
        self._buffers.append((buffer.device, buffer.nbytes, future))

    def clear(self) -> None:
        while self._buffers:
            self._buffers.pop()[2].cancel()


def _best(
    buffers: list[tuple[torch.device, int, Future[Pinned]]], device: torch.device, nbytes: int
) -> tuple[torch.device, int, Future[Pinned]] | None:
    fitting = (one for one in buffers if one[0] == device and nbytes <= one[1] <= 1.25 * nbytes)
    return min(fitting, key=lambda one: one[1], default=None)


def _set_up(device: torch.device) -> None:
    with cuda.current(device):  # or pinning would spoil a CUDA graph that another thread is capturing
        mode = cuda.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        cuda.call("cuThreadExchangeStreamCaptureMode", mode)
    # Pages come from the node of the core that touches them, and a GPU is fastest with its own node's.
    with contextlib.suppress(OSError):
        node = Path(f"/sys/devices/system/node/node{virtual.attribute(device.index, 'HOST_NUMA_ID')}")
        os.sched_setaffinity(0, {n for n in os.sched_getaffinity(0) if (node / f"cpu{n}").exists()})
