"""The check made at every step: are these still the tensors that were planned for, and where are they?

Private name used: `torch._C._dynamo.guards.TensorGuards`, with which torch.compile checks its inputs.
Checked against torch 2.11 and 2.13. It doesn't import Dynamo.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain, filterfalse
from operator import attrgetter, eq, getitem, is_
from typing import Any

import numpy as np
import torch

from changeover.errors import ChangeoverError, some
from changeover.layout.attributes import Slot
from changeover.layout.boxes import extent
from changeover.layout.inventory import Entry, Inventory, is_dtensor, local_of
from changeover.layout.records import itemsize

_spec_of, _local_of = attrgetter("_spec"), attrgetter("_local_tensor")
_version_of = attrgetter("_version")


def _version_if_any(tensor: torch.Tensor) -> int:
    """A parameter that was made in inference mode, and cast or moved outside it, has no counter."""
    try:
        return int(tensor._version)
    except RuntimeError:
        return 0


def _stands_for(new: object, old: object) -> bool:
    """A cache may put the same tensors into a new tuple, beside the weights' new `_version`."""
    if type(new) is tuple and type(old) is tuple and len(new) == len(old):
        return all(a is b or type(a) is type(b) is int for a, b in zip(new, old, strict=True))
    return new is old


def _has_memory(entry: Entry, inventory: Inventory) -> bool:
    view = entry.local.view
    elements = extent(entry.local.size, view.strides)
    fits = (view.offset + elements) * itemsize(view.dtype) <= inventory.buffers[view.buffer].nbytes
    return not elements or bool(fits and inventory.addresses[view.buffer])


def _columns(slots: Sequence[Slot]) -> tuple[list[Any], list[Any]]:
    return [container for container, _ in slots], [key for _, key in slots]


def _traits(tensor: Any) -> object:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return None
    lazy = tensor.is_neg(), tensor.is_conj()
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), lazy


class _Geometry:
    """The types, dtypes, devices, shapes and strides of a list of tensors, with no reference to them."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._traits = list(map(_traits, tensors))
        self._guard(tensors)

    def matches(self, tensors: list[torch.Tensor]) -> bool:
        if all(guard.check(*tensors[batch]) for guard, batch in self._guards):
            return True
        # Guards also object to what no plan depends on: `requires_grad`, autocast and inference mode.
        if not all(map(eq, map(_traits, tensors), self._traits)):
            return False
        self._guard(tensors)
        return True

    def _guard(self, tensors: list[torch.Tensor]) -> None:
        starts, seen = [0], set[int]()
        for number, tensor in enumerate(tensors):
            if id(tensor) in seen:  # a guard refuses a tensor that it is given twice
                starts.append(number)
                seen.clear()
            seen.add(id(tensor))
        make: Any = torch._C._dynamo.guards.TensorGuards
        self._guards = [
            (make(*tensors[batch], dynamic_dims_sizes=None, dynamic_dims_strides=None), batch)
            for batch in map(slice, starts, [*starts[1:], None])
        ]


class _Structure:
    """The way from a module to its tensors: nothing on it has been replaced, and nothing added."""

    def __init__(self, inventory: Inventory) -> None:
        # Most of a model's dicts are empty. For those, one pass shows both that none has been replaced by
        # a full one and that none has grown.
        empty = {id(container) for container in inventory.containers if not len(container)}
        self._vacant = _columns([(c, key) for c, key in inventory.fixtures if id(c[key]) in empty])
        self._slots = _columns([(c, key) for c, key in inventory.fixtures if id(c[key]) not in empty])
        self._fixtures = list(map(getitem, *self._slots))
        covered = set(map(id, map(getitem, *self._vacant)))
        self._containers = [container for container in inventory.containers if id(container) not in covered]
        self._lengths = list(map(len, self._containers))

    def holds(self) -> bool:
        return (
            not any(map(getitem, *self._vacant))
            and (
                all(map(is_, map(getitem, *self._slots), self._fixtures))
                or all(map(_stands_for, map(getitem, *self._slots), self._fixtures))
            )
            and list(map(len, self._containers)) == self._lengths
        )


class Watch:
    """Watches the entries on some of an inventory's buffers. It keeps no tensor alive between steps.

    A model has thousands of tensors and a step takes milliseconds, so while nothing changes, every pass
    here is a loop in C.
    """

    def __init__(self, inventory: Inventory, buffers: Collection[int]) -> None:
        entries = [entry for entry in inventory.entries if entry.local.view.buffer in buffers]
        if absent := [entry.name for entry in entries if not _has_memory(entry, inventory)]:
            others = f" (nor has {some(absent[1:], 3)})" if absent[1:] else ""
            raise ChangeoverError(
                f"{absent[0]} has no memory{others}: it is on the meta device, or its storage has been "
                "released; materialise or reload it before the sync",
                tensors=absent,
            )
        plain = [entry for entry in entries if not is_dtensor(entry.container[entry.key])]
        sharded = [entry for entry in entries if is_dtensor(entry.container[entry.key])]
        self._plain, self._sharded = (_columns([(e.container, e.key) for e in es]) for es in (plain, sharded))
        self._specs = list(map(_spec_of, map(getitem, *self._sharded)))
        self._structure = _Structure(inventory)
        self._geometry = _Geometry(self._tensors() or [])

        regions = [entry.local for entry in plain + sharded]
        self._filled = np.array([0 not in region.size for region in regions], dtype=bool)
        views = [region.view for region in regions if 0 not in region.size]
        self._buffers = np.array([view.buffer for view in views], dtype=np.int64)
        self._offsets = np.array([view.offset * itemsize(view.dtype) for view in views], dtype=np.int64)
        self._addresses = inventory.addresses

    def addresses(self) -> np.ndarray | None:
        """Each buffer's address: the same array object while none moves. None if anything else changed."""
        tensors = self._tensors()
        if tensors is None or not self._geometry.matches(tensors):
            return None
        with torch._C.DisableTorchFunction():  # or a subclass or a mode may run Python for each tensor
            pointers = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))
        bases = pointers[self._filled] - self._offsets
        if not np.array_equal(self._addresses[self._buffers], bases):
            addresses = self._addresses.copy()
            addresses[self._buffers] = bases
            untied = (addresses[self._buffers] != bases).any()
            tied = len(np.unique(bases)) != len(np.unique(self._buffers))
            if untied or tied or (bases <= 0).any():
                return None
            self._addresses = addresses
        return self._addresses

    def writes(self) -> int:
        """It rises when torch writes to any of the tensors in place, except through `.data`."""
        with torch._C.DisableTorchFunction():
            tensors = self._counted()
            try:
                return sum(map(_version_of, tensors))
            except RuntimeError:
                return sum(map(_version_if_any, filterfalse(torch.Tensor.is_inference, tensors)))

    def count_write(self) -> None:
        """Do what an in-place write does, since engines key caches of their weights on `_version`."""
        with torch.inference_mode():  # which excuses a tensor that has no counter
            try:
                torch.autograd.graph.increment_version(self._counted())
            except (LookupError, AttributeError, RuntimeError):  # the loader has dropped a view that it kept
                torch.autograd.graph.increment_version(self._remaining())

    def _remaining(self) -> list[torch.Tensor]:
        found = []
        for container, key in chain(zip(*self._plain, strict=True), zip(*self._sharded, strict=True)):
            with suppress(LookupError):
                if isinstance(tensor := container[key], torch.Tensor):
                    found += [tensor, local_of(tensor)]
        return found

    def _counted(self) -> list[Any]:
        sharded = list(map(getitem, *self._sharded))
        return [*map(getitem, *self._plain), *sharded, *map(_local_of, sharded)]

    def _tensors(self) -> list[torch.Tensor] | None:
        try:
            plain: list[Any] = list(map(getitem, *self._plain))
            sharded = list(map(getitem, *self._sharded))
            if not self._structure.holds() or list(map(_spec_of, sharded)) != self._specs:
                return None
            return plain + list(map(_local_of, sharded))
        except (LookupError, AttributeError):
            return None
