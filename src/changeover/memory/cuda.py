"""The CUDA driver calls that torch doesn't offer. Each runs in the context of a GPU that is ours."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from changeover.errors import ChangeoverError

_HANDLE_BYTES = 64
"""CU_IPC_HANDLE_SIZE. Not every cuda-bindings has a field for these bytes, so they are reached by address."""


class DriverError(ChangeoverError):
    """A driver call failed."""

    @property
    def out_of_memory(self) -> bool:
        return str(self).endswith("OUT_OF_MEMORY")


@cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise ChangeoverError("tensors on a GPU need cuda-bindings; pip install cuda-bindings") from error
    return driver


def call(name: str, *args: Any) -> Any:
    status, *results = getattr(bindings(), name)(*args)
    if status:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def in_use() -> list[torch.device]:
    """The GPUs on which this process has a context."""
    states = (
        call("cuDevicePrimaryCtxGetState", call("cuDeviceGet", n)) for n in range(torch.cuda.device_count())
    )
    return [torch.device("cuda", index) for index, (_, active) in enumerate(states) if active]


@cache
def _context(index: int) -> Any:
    torch.cuda.init()
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))


@contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Make a GPU current on this thread. A thread with no context would open one on GPU 0."""
    call("cuCtxPushCurrent", _context(device.index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@cache
def copy_stream(device: torch.device) -> int:
    """One for each GPU, so that transfers end in the order in which they were asked for."""
    return int(call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that are free on a GPU, whichever process would ask, and all its bytes."""
    with current(device):
        free, total = call("cuMemGetInfo")
    return free, total


def allocate(device: torch.device, nbytes: int) -> int:
    """Memory that can always be shared, whichever allocator torch is set to use."""
    with current(device):
        try:
            return int(call("cuMemAlloc", nbytes))
        except DriverError:
            torch.cuda.empty_cache()
        try:
            return int(call("cuMemAlloc", nbytes))
        except DriverError as error:
            raise ChangeoverError(
                f"no room for {nbytes >> 20} MiB of staging on {uuid(device.index)} ({error}); "
                "free some memory, or lower Sender(staging_bytes=...)"
            ) from error


def free(device: torch.device, address: int) -> None:
    with current(device):
        call("cuMemFree", address)


def allocation_at(address: int) -> tuple[int, int]:
    """The start and size of the allocation around an address. Needs a current context."""
    start, nbytes = call("cuMemGetAddressRange", address)
    return int(start), nbytes


def allocation_id(address: int) -> int | None:
    """A number that no other allocation of this process ever gets, even at the same address."""
    driver = bindings()
    status, number = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID, address
    )
    return None if status else int(number)


def frees_so_far(device: torch.device) -> int:
    """How often torch's allocator has given memory back to the driver."""
    return int(torch.cuda.memory_stats_as_nested_dict(device).get("num_device_free", 0))


def export_handle(start: int) -> bytes:
    """The IPC handle of an allocation. Needs a current context. Fails for virtual and pooled memory."""
    handle = call("cuIpcGetMemHandle", start)
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def open_handle(device: torch.device, raw: bytes) -> int:
    """Map another process's memory into our own GPU's context, whichever GPU it is on."""
    if len(raw) != _HANDLE_BYTES:
        raise DriverError(f"an IPC handle has {_HANDLE_BYTES} bytes, and this one has {len(raw)}")
    driver = bindings()
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), raw, _HANDLE_BYTES)
    with current(device):
        return int(
            call("cuIpcOpenMemHandle", handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        )


def close_handle(device: torch.device, address: int) -> None:
    with current(device):
        call("cuIpcCloseMemHandle", address)


def pin(device: torch.device, address: int, nbytes: int) -> int:
    """Pin host memory, and return the address at which the GPU's kernels see it."""
    driver = bindings()
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    with current(device):
        try:
            call("cuMemHostRegister", address, nbytes, flags)
        except DriverError as error:
            raise ChangeoverError(
                f"can't pin {nbytes >> 20} MiB of host memory ({error}); lower Sender(staging_bytes=...)"
            ) from error
        return int(call("cuMemHostGetDevicePointer", address, 0))


def unpin(device: torch.device, address: int) -> None:
    with current(device):
        call("cuMemHostUnregister", address)


class Fence:
    """Marks work on a GPU, and is polled, because the driver's own waits have no deadline."""

    def __init__(self, device: torch.device) -> None:
        driver = bindings()
        self.device, self._query = device, driver.cuEventQuery
        with current(device):
            self._event = call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        weakref.finalize(self, _destroy_event, os.getpid(), self._event)

    def record(self, all_streams: bool) -> None:
        """Mark what has been queued on torch's current stream, or on any stream of this process."""
        with current(self.device):
            if not all_streams:
                self.record_on(torch.cuda.current_stream(self.device).cuda_stream)
                return
            try:
                call("cuCtxRecordEvent", _context(self.device.index), self._event)
            except (RuntimeError, AttributeError):  # before CUDA 12.5
                torch.cuda.synchronize(self.device)

    def record_on(self, stream: int) -> None:
        """Needs a current context."""
        call("cuEventRecord", self._event, stream)

    def passed(self) -> bool:
        (status,) = self._query(self._event)
        if status and status != bindings().CUresult.CUDA_ERROR_NOT_READY:
            raise DriverError(f"{uuid(self.device.index)} reports {status.name}; restart this process")
        return not status


def _destroy_event(pid: int, event: Any) -> None:
    if os.getpid() == pid:
        bindings().cuEventDestroy(event)
