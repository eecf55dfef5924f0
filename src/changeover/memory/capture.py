"""Send the allocations that a block of code makes into a tag."""

import ctypes
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from changeover.errors import ChangeoverError, UnsupportedError
from changeover.memory.chunk import Chunk, NoRoom, chunk_at
from changeover.memory.named_tensors import storages_of
from changeover.memory.tag import Tag

_SMALLEST, _LARGEST = 32 << 20, 256 << 20
_thread = threading.local()
_segments: Counter[Chunk] = Counter()
"""How many of torch's segments each chunk holds."""


@contextmanager
def capture(tag: Tag, device: torch.device, keep: bool) -> Iterator[None]:
    if getattr(_thread, "region", None) is not None:
        raise ChangeoverError("regions can't be nested; end the outer one first")
    _thread.region = region = _Region(tag, device, keep)
    try:
        with region.on_gpu() if device.type == "cuda" else region.on_host():
            yield
    finally:
        _thread.region = None


def in_region() -> bool:
    return getattr(_thread, "region", None) is not None


class _Region:
    def __init__(self, tag: Tag, device: torch.device, keep: bool) -> None:
        self._tag, self._device, self._keep = tag, device, keep
        self._open: Chunk | None = None
        self._total = 0

    @contextmanager
    def on_gpu(self) -> Iterator[None]:
        """Torch's allocator asks us for segments. When the pool goes, it gives back those that are free."""
        if torch.cuda.get_allocator_backend() != "native":
            raise UnsupportedError(
                "a region needs torch's native allocator; take backend: out of PYTORCH_ALLOC_CONF, or make "
                "the tensors first and adopt them"
            )
        with torch.cuda.device(self._device):
            torch.cuda.current_blas_handle()  # or cuBLAS might get its workspace from us, for good
            torch.cuda.empty_cache()  # torch won't, while it allocates from a pool
            pool = torch.cuda.MemPool(_allocator()[0])
            try:
                with torch.cuda.use_mem_pool(pool):
                    yield
            finally:
                del pool

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """The host's allocator can't be replaced, so what outlives the block is moved at its end."""
        with _Births() as births:
            yield
        self._tag.adopt((s for s in births.storages.values() if s.nbytes()), keep=self._keep)

    def take(self, nbytes: int) -> int:
        chunk = self._open
        if chunk is None or chunk.closed or chunk.used + nbytes > chunk.nbytes:
            # Small segments share chunks, which grow with the region, so at most an eighth is left unused.
            size = max(nbytes, min(max(self._total // 8, _SMALLEST), _LARGEST))
            try:
                chunk = self._tag.new_chunk(
                    self._device, nbytes if 4 * nbytes > size else size, keep=self._keep
                )
            except NoRoom:
                chunk = self._tag.new_chunk(self._device, nbytes, keep=self._keep)
            if chunk.nbytes > nbytes:
                self._open = chunk
        chunk.used += nbytes
        self._total += nbytes
        _segments[chunk] += 1
        return chunk.address + chunk.used - nbytes


class _Births(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # torch.tensor makes its result out of sight, and then shows it to lift_fresh.
        given = () if function is torch.ops.aten.lift_fresh.default else (args, kwargs)
        old = {storage._cdata for storage in _on_host(given)}
        self.storages.update({s._cdata: s for s in _on_host(result) if s._cdata not in old})
        return result


def _on_host(tree: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
            yield from storages_of(leaf)
        elif isinstance(leaf, torch.UntypedStorage):
            yield leaf


def _allocate(nbytes: int, index: int, stream: int | None) -> int | None:
    try:
        return int(_thread.region.take(nbytes))
    except BaseException:  # nothing can be raised through torch, which reports that it is out of memory
        return None


def _free(address: int, nbytes: int, index: int, stream: int | None) -> None:
    if (chunk := chunk_at(address)) is not None:
        _segments[chunk] -= 1
        if not _segments[chunk]:
            del _segments[chunk]
            chunk.close()


@cache
def _allocator() -> tuple[Any, ...]:
    """Torch's allocator object, then the callbacks, which must live as long as it does."""
    pointer, size, index = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    callbacks = (
        ctypes.CFUNCTYPE(pointer, size, index, pointer)(_allocate),
        ctypes.CFUNCTYPE(None, pointer, size, index, pointer)(_free),
    )
    addresses = [ctypes.cast(callback, pointer).value or 0 for callback in callbacks]
    return torch._C._cuda_customAllocator(*addresses), *callbacks
