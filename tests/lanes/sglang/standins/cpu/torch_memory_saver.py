"""torch_memory_saver for CPU tensors, and as unforgiving as the real one.

A paused tag's tensors are overwritten with NaN and their pages made unreadable, so touching them ends the
process. So does pausing or resuming a tag twice.
"""

import ctypes
import gc
import mmap
import os
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import torch

_libc = ctypes.CDLL(None)
configure_subprocess = nullcontext


def _storages():
    tensors = (item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and not tensor.is_sparse)
    return {storage._cdata: storage for storage in storages}


def _protect(storage, access):
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        assert _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), access) == 0


class _Saver:
    enabled = True

    def __init__(self):
        self._tagged, self._paused = defaultdict(dict), {}

    @contextmanager
    def region(self, tag, enable_cpu_backup=False):
        before = _storages()
        yield
        made = {key: storage for key, storage in _storages().items() if key not in before}
        self._tagged[tag] |= {key: (weakref.ref(one), enable_cpu_backup) for key, one in made.items()}

    def pause(self, tag):
        if tag in self._paused:
            os._exit(1)
        alive = [(one, backup) for ref, backup in self._tagged[tag].values() if (one := ref()) is not None]
        self._paused[tag] = [(storage, storage.clone() if backup else None) for storage, backup in alive]
        for storage, _ in alive:
            ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
            _protect(storage, 0)

    def resume(self, tag):
        if tag not in self._paused:
            os._exit(1)
        for storage, backup in self._paused.pop(tag):
            _protect(storage, mmap.PROT_READ | mmap.PROT_WRITE)
            if backup is not None:
                storage.copy_(backup)


torch_memory_saver = _Saver()
