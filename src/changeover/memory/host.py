"""Host memory that another process can map. A memfd has no name to leak and isn't limited by /dev/shm."""

import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import torch

from changeover.errors import MismatchError
from changeover.interrupts import held
from changeover.memory import swap
from changeover.progress import progress

_ALIGNMENT = 64
_MAP_FIXED = 0x10
# Conda's Pythons are built against a libc too old for these, and for os.memfd_create.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def memory() -> tuple[int, int]:
    """The bytes that the kernel could give without swapping, and all its bytes."""
    figures = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(figures["MemAvailable:"]) << 10, int(figures["MemTotal:"]) << 10


def memfd(nbytes: int) -> int:
    if (fd := int(_libc.memfd_create(b"changeover", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(fd, nbytes)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)  # a reader can never get a bus error
    except OSError:
        os.close(fd)
        raise
    return fd


def map_at(address: int | None, nbytes: int, fd: int | None, *, populate: bool = False) -> int:
    """Map a file, in place of whatever is at `address`. With no file, only hold the addresses."""
    flags = (0 if address is None else _MAP_FIXED) | (mmap.MAP_POPULATE if populate else 0)
    if fd is None:
        found = _libc.mmap(address, nbytes, 0, flags | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    else:
        found = _libc.mmap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags | mmap.MAP_SHARED, fd, 0)
    if found == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(found)


def unmap(address: int, nbytes: int) -> None:
    _libc.munmap(address, nbytes)


def check_size(fd: int, nbytes: int) -> None:
    if not 0 < nbytes <= os.fstat(fd).st_size:
        raise MismatchError(
            f"shared memory is shorter than the {nbytes} bytes announced; "
            "check that both sides run the same release of changeover"
        )


class Block:
    """A mapped memfd. It lives for as long as this object, or any process's mapping of it."""

    def __init__(self, nbytes: int) -> None:
        self.fd = memfd(nbytes)
        weakref.finalize(self, os.close, self.fd)
        self.storage = map_descriptor(self.fd, nbytes)


class Place(NamedTuple):
    """Where a storage lies in a file that can be mapped."""

    fd: int
    file_bytes: int
    offset: int


def map_descriptor(fd: int, nbytes: int) -> torch.UntypedStorage:
    """Map a file. The mapping doesn't need `fd` to stay open, and ends with the storage."""
    check_size(fd, nbytes)
    return cast(torch.UntypedStorage, torch.UntypedStorage.from_file(f"/proc/self/fd/{fd}", True, nbytes))


def _place_in_block(storage: torch.UntypedStorage) -> Place | None:
    block: Block | None = getattr(storage, "_changeover_block", None)
    if block is None:
        return None
    offset = storage.data_ptr() - block.storage.data_ptr()
    return Place(block.fd, block.storage.nbytes(), offset) if 0 <= offset < block.storage.nbytes() else None


def shareable(storages: Sequence[torch.UntypedStorage], *, insist: bool) -> list[bool]:
    """Which storages `share` may be given.

    Memory that torch doesn't own alone (a NumPy array, a mapped file, pinned memory) has other users who
    would be left with a stale copy, so it stays where it is unless the caller insists.
    """

    def ours(storage: torch.UntypedStorage) -> bool:
        pinned = torch.cuda.is_initialized() and storage.is_pinned()
        return storage.resizable() and not pinned and not storage.is_shared()

    return [insist or _place_in_block(s) is not None or ours(s) for s in storages]


@held()
def share(storages: Sequence[torch.UntypedStorage]) -> list[Place]:
    """Move storages into shared memory in place: every tensor and view on them follows."""
    movers = [storage for storage in storages if _place_in_block(storage) is None]
    sizes = [-(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT for storage in movers]
    block, offset = Block(sum(sizes)) if movers else None, 0
    for storage, size in zip(movers, sizes, strict=True):
        assert block is not None
        progress()
        swap.move(storage, block.storage[offset : offset + storage.nbytes()].copy_(storage))
        vars(storage).update(_changeover_block=block)
        offset += size
    return [place for storage in storages if (place := _place_in_block(storage))]
