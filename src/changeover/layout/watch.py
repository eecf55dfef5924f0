"""The check made at every step: are these still the tensors that were planned for, and where are they?"""

from collections.abc import Callable, Collection
from operator import attrgetter, eq, getitem, is_
from typing import Any

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.layout.boxes import extent
from changeover.layout.fingerprint import Fingerprint, Seal
from changeover.layout.inventory import Entry, Inventory, is_dtensor
from changeover.layout.records import itemsize

_TRAITS: tuple[Callable[[Any], object], ...] = (
    type,
    attrgetter("dtype", "device", "shape"),
    torch.Tensor.stride,
)


def _check_memory(entry: Entry, inventory: Inventory) -> None:
    view = entry.local.view
    elements = extent(entry.local.size, view.strides)
    fits = (view.offset + elements) * itemsize(view.dtype) <= inventory.buffers[view.buffer].nbytes
    if elements and not (fits and inventory.addresses[view.buffer]):
        raise ChangeoverError(
            f"{entry.name} has no memory: it is on the meta device, or its storage has been released; "
            "materialise or reload it before the sync"
        )


class Watch:
    """Watches the entries on some of an inventory's buffers. It keeps no tensor alive between steps.

    A model has thousands of tensors and a step takes milliseconds, so while nothing changes, every pass
    here is a loop in C.
    """

    def __init__(self, inventory: Inventory, buffers: Collection[int]) -> None:
        self._inventory = inventory
        entries = [entry for entry in inventory.entries if entry.local.view.buffer in buffers]
        for entry in entries:
            _check_memory(entry, inventory)
        self._slots = [e.container for e in entries], [e.key for e in entries]
        self._fixture_slots = [c for c, _ in inventory.fixtures], [key for _, key in inventory.fixtures]
        self._fixtures = list(map(getitem, *self._fixture_slots))
        self._lengths = list(map(len, inventory.containers))
        self._shards = [(n, t._spec) for n, t in enumerate(map(getitem, *self._slots)) if is_dtensor(t)]

        tensors = self._tensors() or []
        self._traits = [list(map(trait, tensors)) for trait in _TRAITS]
        self._fingerprint = Fingerprint(tensors)
        self._seal = None
        if not inventory.has_attributes and not self._shards:  # both lead through objects' own dicts
            self._seal = Seal([*inventory.containers, *self._slots[0], *self._fixture_slots[0]])
        views = [entry.local.view for entry in entries]
        self._filled = np.array([0 not in e.local.size for e in entries], dtype=bool)
        self._buffers = np.array([v.buffer for v in views], dtype=np.int64)[self._filled]
        self._offsets = np.array([v.offset * itemsize(v.dtype) for v in views], dtype=np.int64)[self._filled]
        self._addresses = inventory.addresses

    def addresses(self) -> np.ndarray | None:
        """Each buffer's address: the same array object while none moves. None if anything else changed."""
        sealed = self._seal is not None and self._seal.unbroken()
        if sealed and self._fingerprint.matches_itself():
            return self._addresses
        tensors = self._tensors()
        if tensors is None:
            return None
        if self._fingerprint.matches(tensors):
            if self._seal is not None and not sealed:
                self._note(tensors)
            return self._addresses
        # Compared one at a time: thousands of tuples held at once would set off the garbage collector.
        for trait, before in zip(_TRAITS, self._traits, strict=True):
            if not all(map(eq, map(trait, tensors), before)):
                return None
        bases = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64)[self._filled] - self._offsets
        addresses = self._inventory.addresses.copy()
        addresses[self._buffers] = bases
        untied = (addresses[self._buffers] != bases).any()
        if untied or (bases <= 0).any():
            return None
        if not np.array_equal(addresses, self._addresses):
            if len(np.unique(bases)) != len(np.unique(self._buffers)):  # newly tied
                return None
            self._addresses = addresses
        self._note(tensors)
        return self._addresses

    def _note(self, tensors: list[torch.Tensor]) -> None:
        """Always together, since the seal vouches that the fingerprint's objects are alive."""
        self._fingerprint = Fingerprint(tensors)
        if self._seal is not None:
            self._seal.renew()

    def _tensors(self) -> list[torch.Tensor] | None:
        containers = self._inventory.containers
        try:
            if len(containers) == 1 and list(containers[0]) == self._slots[1]:  # a mapping: spare the hashing
                held = list(containers[0].values())
            else:
                held = list(map(getitem, *self._slots))
            same_modules = all(map(is_, map(getitem, *self._fixture_slots), self._fixtures))
        except LookupError:
            return None
        if not same_modules or list(map(len, containers)) != self._lengths:
            return None
        for index, spec in self._shards:
            if (found := getattr(held[index], "_spec", None)) is not spec and found != spec:
                return None
            held[index] = held[index]._local_tensor
        return held
