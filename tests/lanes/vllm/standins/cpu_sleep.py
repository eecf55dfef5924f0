"""Give the CPU worker the GPU worker's sleep, over vLLM's own allocator class and a stand-in for the driver.

vLLM's CPU worker ignores sleep. Here, as on a GPU, whatever is allocated under a tag loses its contents
unless vLLM backs it up. Unmapping fills memory with NaN, and until it is mapped again, touching any of its
whole pages ends the process, as an illegal address does on a GPU. Mapping or unmapping an allocation
twice is an error, as it is for the driver.
"""

import ctypes
import mmap
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_pooled = []
unmapped = set()
_libc = ctypes.CDLL(None)


class _Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.is_cpu and tensor.untyped_storage()._cdata not in given:
                self.seen.append(StorageWeakRef(tensor.untyped_storage()))
        return result


@contextmanager
def _pool(allocator, tag):
    from vllm.device_allocator import AllocationData

    with _Allocations() as allocations:
        yield
    segments = []
    for reference in allocations.seen:
        storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
        if storage is not None and storage.nbytes():
            _pooled.append(storage)  # a pool's memory is never reused for anything else
            address = storage.data_ptr()
            allocator.pointer_to_data[address] = AllocationData((0, storage.nbytes(), address, 0), tag)
            segments.append({"address": address, "blocks": [{"address": address, "state": "active"}]})
    if tag == "weights":  # newer releases discard only the segments that hold nothing but parameters
        allocator.allocator_and_pools.setdefault(tag, []).append(
            (SimpleNamespace(snapshot=segments.copy), None)
        )


def _protect(handle, access):
    _, size, address, _ = handle
    start, end = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        assert _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), access) == 0


def _map(*handle):
    unmapped.remove(handle[2])
    _protect(handle, mmap.PROT_READ | mmap.PROT_WRITE)


def _unmap(*handle):
    assert handle[2] not in unmapped
    unmapped.add(handle[2])
    ctypes.memset(handle[2], 0xFF, handle[1])
    _protect(handle, 0)


def install(cpu_worker):
    sys.modules["vllm.cumem_allocator"] = None  # it needs the CUDA driver
    import vllm.device_allocator
    from vllm.device_allocator import cumem

    cumem.cumem_available = True
    cumem.libcudart = SimpleNamespace(cudaMemcpy=ctypes.memmove)
    cumem.python_create_and_map, cumem.python_unmap_and_release = _map, _unmap
    vllm.device_allocator.get_mem_allocator_instance = allocator = cumem.CuMemAllocator.get_instance
    sys.modules["vllm.v1.worker.gpu_worker"].get_mem_allocator_instance = allocator
    torch.accelerator.get_memory_info = torch.cuda.mem_get_info = lambda *device: (1 << 34, 1 << 35)

    def pool(worker, tag):
        pooled = worker.model_config.enable_sleep_mode and tag in ("weights", "kv_cache")
        return _pool(allocator(), tag) if pooled else nullcontext()

    worker = cpu_worker.CPUWorker
    for name in {"sleep", "wake_up", "discard"} & vars(worker).keys():
        delattr(worker, name)
    worker._maybe_get_memory_pool_context = pool
