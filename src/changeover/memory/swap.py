"""Put a storage on other memory, in place, so that every tensor and view on it follows.

Torch 2.13 has a method for this. In 2.11 and 2.12 we exchange the two DataPtr records ourselves, which is all
that the method does for storages of one size. The other ways to move a storage there depend on the
allocator's settings on a GPU, and take a descriptor and room in /dev/shm for each storage on the host.
"""

import ctypes
from functools import cache
from typing import Any

import torch

from changeover.errors import UnsupportedError
from changeover.layout.records import storage_at

_DATA_PTR_WORDS = 4  # the address, the deleter, the deleter's argument and the device; the size comes next


def _exchange(a: torch.UntypedStorage, b: torch.UntypedStorage, offset: int) -> None:
    first, second = ((ctypes.c_uint64 * _DATA_PTR_WORDS).from_address(s._cdata + offset) for s in (a, b))
    first[:], second[:] = list(second), list(first)


@cache
def _data_ptr_offset() -> int:
    probe = torch.UntypedStorage(4242, device="cpu")
    words = list((ctypes.c_uint64 * 8).from_address(probe._cdata))
    for index in range(len(words) - _DATA_PTR_WORDS):
        if (words[index], words[index + _DATA_PTR_WORDS]) == (probe.data_ptr(), probe.nbytes()):
            return 8 * index
    raise UnsupportedError(f"can't move a storage in place on torch {torch.__version__}; use 2.13 or later")


def _trade(storage: torch.UntypedStorage, other: Any) -> None:
    if hasattr(other, "_swap_data_ptr_"):
        other._swap_data_ptr_(storage)
    else:
        storage.data_ptr()  # ends any copy-on-write sharing
        _exchange(storage, other, _data_ptr_offset())


def move(storage: torch.UntypedStorage, target: Any) -> None:
    """Give `storage` the memory of `target`, which has the same size and already holds the same bytes."""
    # A NumPy array made from a tensor points at its memory without owning it, and stops it being resizable.
    outsiders = storage.device.type == "cpu" and not storage.resizable() and not was_moved(storage)
    _trade(storage, target)
    vars(storage).pop("_changeover_block", None)
    vars(storage).pop("_changeover_home", None)
    vars(storage).setdefault("_changeover_old", target if outsiders else None)


def point_away(storage: torch.UntypedStorage, address: int) -> None:
    """Until `point_home`, the storage shows other memory. It goes on keeping its own alive."""
    home = storage_at(address, storage.nbytes(), storage.device)
    _trade(storage, home)
    vars(storage)["_changeover_home"] = home


def point_home(storage: torch.UntypedStorage) -> None:
    if (home := vars(storage).pop("_changeover_home", None)) is not None:
        _trade(storage, home)


def was_moved(storage: torch.UntypedStorage) -> bool:
    return "_changeover_old" in vars(storage)
