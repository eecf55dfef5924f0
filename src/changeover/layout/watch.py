"""The check made at every step: are these still the tensors that were planned for, and where are they?"""

from collections.abc import Callable, Collection
from operator import getitem, is_
from typing import Any

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.layout.boxes import extent
from changeover.layout.inventory import Inventory, is_dtensor
from changeover.layout.records import itemsize

_BATCH = 128
"""Tensors are scattered over the heap. So few stay in the cache from one pass over them to the next."""


def _geometry(tensors: list[Any]) -> list[object]:
    return [
        isinstance(t, torch.Tensor) and (type(t), t.shape, t.stride(), t.dtype, t.device) for t in tensors
    ]


def _guard(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's compiled check of sizes, strides, dtypes and devices: five times faster than `_geometry`.

    It is stricter than we need, and private, so only its "yes" is relied on. Checked on torch 2.11 to 2.13.
    """
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return lambda *_: False


class _Batch:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._geometry, self._guard = _geometry(tensors), _guard(tensors)

    def matches(self, tensors: list[torch.Tensor]) -> bool:
        if self._guard(*tensors):
            return True
        if _geometry(tensors) != self._geometry:
            return False
        self._guard = _guard(tensors)
        return True


class Watch:
    """Watches the entries on some of an inventory's buffers. It keeps no tensor alive between steps.

    A model has thousands of tensors and a step takes milliseconds, so every pass here is a `map` in C.
    """

    def __init__(self, inventory: Inventory, buffers: Collection[int]) -> None:
        self._inventory = inventory
        entries = self._entries = [e for e in inventory.entries if e.local.view.buffer in buffers]
        self._slots = [e.container for e in entries], [e.key for e in entries]
        self._fixture_slots = [c for c, _ in inventory.fixtures], [key for _, key in inventory.fixtures]
        self._fixtures = list(map(getitem, *self._fixture_slots))
        self._length = sum(map(len, inventory.containers))

        held = list(map(getitem, *self._slots))
        self._shards = [(i, t._spec) for i, t in enumerate(held) if is_dtensor(t)]
        tensors = self._tensors() or []
        self._batches = [_Batch(tensors[start : start + _BATCH]) for start in range(0, len(tensors), _BATCH)]
        self._pointers: list[int] | None = None
        views = [e.local.view for e in entries]
        self._filled = np.array([0 not in e.local.size for e in entries], dtype=bool)
        self._buffers = np.array([v.buffer for v in views], dtype=np.int64)[self._filled]
        self._offsets = np.array([v.offset * itemsize(v.dtype) for v in views], dtype=np.int64)[self._filled]
        self._addresses = inventory.addresses
        for entry, view in zip(entries, views, strict=True):
            elements = extent(entry.local.size, view.strides)
            needed = (view.offset + elements) * itemsize(view.dtype)
            if elements and (
                needed > inventory.buffers[view.buffer].nbytes or not self._addresses[view.buffer]
            ):
                raise ChangeoverError(
                    f"{entry.name} has no memory: it is on the meta device, or its storage has been "
                    "released; materialise or reload it before the sync"
                )

    def addresses(self) -> np.ndarray | None:
        """Each buffer's address: the same array object while none moves. None if anything else changed."""
        tensors = self._tensors()
        if tensors is None:
            return None
        pointers: list[int] = []
        for number, batch in enumerate(self._batches):
            part = tensors[number * _BATCH : (number + 1) * _BATCH]
            if not batch.matches(part):
                return None
            pointers += map(torch.Tensor.data_ptr, part)
        if pointers != self._pointers:
            bases = np.array(pointers, dtype=np.int64)[self._filled] - self._offsets
            addresses = self._inventory.addresses.copy()
            addresses[self._buffers] = bases
            if not np.array_equal(addresses, self._addresses):
                untied = (addresses[self._buffers] != bases).any()
                newly_tied = len(np.unique(bases)) != len(np.unique(self._buffers))
                if untied or newly_tied or (bases <= 0).any():
                    return None
                self._addresses = addresses
            self._pointers = pointers
        return self._addresses

    def _tensors(self) -> list[torch.Tensor] | None:
        try:
            held = list(map(getitem, *self._slots))
            same_modules = all(map(is_, map(getitem, *self._fixture_slots), self._fixtures))
        except LookupError:
            return None
        if not same_modules or sum(map(len, self._inventory.containers)) != self._length:
            return None
        for index, spec in self._shards:
            shard = held[index]
            if (found := getattr(shard, "_spec", None)) is not spec and found != spec:
                return None
            held[index] = shard._local_tensor
        return held
