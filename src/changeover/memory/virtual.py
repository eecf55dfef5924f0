"""CUDA's virtual memory: addresses are reserved apart from the memory that is mapped at them.

Every function needs the GPU's context to be current.
"""

import contextlib
from functools import cache
from typing import Any

import torch

from changeover.memory.chunk import GRANULE
from changeover.memory.cuda import DriverError, bindings, call


def attribute(index: int, name: str) -> int | None:
    """A GPU's CU_DEVICE_ATTRIBUTE_<name>, or None if the driver is too old to know it."""
    with contextlib.suppress(AttributeError, DriverError):
        which = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, call("cuDeviceGet", index)))
    return None


@cache
def can_share(index: int) -> bool:
    return bool(attribute(index, "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"))


def _by_descriptor() -> Any:
    return bindings().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


@cache
def _properties(index: int) -> Any:
    driver = bindings()
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    if can_share(index):
        properties.requestedHandleTypes = _by_descriptor()
    # Without this, a network card can't read the memory, and NCCL fails to register it.
    properties.allocFlags.gpuDirectRDMACapable = (
        attribute(index, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED") or 0
    )
    return properties


@cache
def _access(index: int, writable: bool) -> Any:
    driver = bindings()
    access, flags = driver.CUmemAccessDesc(), driver.CUmemAccess_flags
    access.location.type, access.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
    access.flags = (
        flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    )
    return access


def reserve(nbytes: int) -> int:
    return int(call("cuMemAddressReserve", nbytes, GRANULE, 0, 0))


def unreserve(address: int, nbytes: int) -> None:
    call("cuMemAddressFree", address, nbytes)


def create(device: torch.device, nbytes: int) -> Any:
    """A handle to new memory."""
    return call("cuMemCreate", nbytes, _properties(device.index), 0)


def release(handle: Any) -> None:
    """The memory is freed once its mappings and descriptors, in every process, have gone too."""
    call("cuMemRelease", handle)


def map_at(device: torch.device, address: int, nbytes: int, handle: Any, *, writable: bool = True) -> None:
    call("cuMemMap", address, nbytes, 0, handle, 0)
    try:
        call("cuMemSetAccess", address, nbytes, [_access(device.index, writable)], 1)
    except BaseException:
        unmap(address, nbytes)
        raise


def unmap(address: int, nbytes: int) -> None:
    """The driver doesn't wait for kernels that use the memory."""
    call("cuMemUnmap", address, nbytes)


def export(handle: Any) -> int:
    return int(call("cuMemExportToShareableHandle", handle, _by_descriptor(), 0))


def handle_from(fd: int) -> Any:
    return call("cuMemImportFromShareableHandle", fd, _by_descriptor())
