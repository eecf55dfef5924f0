"""Host memory that another process can map. A memfd has no name to leak and isn't limited by /dev/shm."""

import fcntl
import os
import resource
import shutil
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch

from changeover.errors import ChangeoverError

_ALIGNMENT = 64
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in torch 2.11


class Block:
    """A mapped memfd. It lives for as long as this object, or any process's mapping of it."""

    def __init__(self, nbytes: int) -> None:
        self.fd = os.memfd_create("changeover", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, nbytes)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # a reader can never get a bus error
        self.storage = map_descriptor(self.fd, nbytes)


class Place(NamedTuple):
    """Where a storage lies in a file that can be mapped."""

    fd: int
    file_bytes: int
    offset: int


def map_descriptor(fd: int, nbytes: int) -> torch.UntypedStorage:
    """Map a file. The mapping doesn't need `fd` to stay open, and ends with the storage."""
    if not 0 < nbytes <= os.fstat(fd).st_size:
        raise ChangeoverError(
            f"shared memory is shorter than the {nbytes} bytes announced; "
            "check that both sides run the same release of changeover"
        )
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
        return storage.resizable() and not pinned and not (_CAN_SWAP and storage.is_shared())

    allowed = [insist or _place_in_block(s) is not None or ours(s) for s in storages]
    if _CAN_SWAP or insist:
        return allowed
    # Torch's own way takes a descriptor for each storage, and room in /dev/shm.
    chosen = [s for s, ok in zip(storages, allowed, strict=True) if ok]
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    room = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    fits = len(chosen) < descriptors // 4 and sum(s.nbytes() for s in chosen if not s.is_shared()) < room // 2
    return allowed if fits else [False] * len(allowed)


def share(storages: Sequence[torch.UntypedStorage], tick: Callable[[], None]) -> list[Place]:
    """Move storages into shared memory in place: every tensor and view on them follows."""
    if not _CAN_SWAP:
        return [Place(*_share_singly(storage, tick), 0) for storage in storages]
    movers = [storage for storage in storages if _place_in_block(storage) is None]
    sizes = [-(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT for storage in movers]
    block, offset = Block(sum(sizes)) if movers else None, 0
    for storage, size in zip(movers, sizes, strict=True):
        assert block is not None
        tick()
        was_ours = storage.resizable()
        other: Any = block.storage[offset : offset + storage.nbytes()]
        other.copy_(storage)
        other._swap_data_ptr_(storage)
        # `other` now holds the old memory, at which a NumPy array may still point.
        vars(storage).update(_changeover_block=block, _changeover_old=None if was_ours else other)
        offset += size
    return [place for storage in storages if (place := _place_in_block(storage))]


def _share_singly(storage: Any, tick: Callable[[], None]) -> tuple[int, int]:
    tick()
    fd, size = storage._share_fd_cpu_()
    if fd < 0:
        raise ChangeoverError('this torch can\'t move a mapped file into shared memory; use route="staged"')
    return fd, size
