"""A trace turns `x.data = y` into a copy. Tell when a loader could notice the difference."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from changeover.layout.boxes import extent
from changeover.tracing.symbolic import Symbolic


class Rebindings:
    """After a real assignment, older views of `x` keep their values, and writing to `y` changes `x`."""

    def __init__(self) -> None:
        self._ranges: dict[int, list[tuple[int, int]]] = {}
        # By identity. Holding the objects keeps identities from being reused.
        self._current: dict[int, torch.Tensor] = {}
        self._values: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def allow(self, target: torch.Tensor) -> None:
        """The tensor that is being assigned to stands for the new values."""
        self._current[id(target)] = target

    def add(self, old: torch.Tensor, new: torch.Tensor) -> None:
        self._ranges.setdefault(_memory(old), []).append(_range(old))
        self._values[_memory(new)] = (
            new.node if isinstance(new, Symbolic) else StorageWeakRef(new.untyped_storage())
        )

    def inherit(self, base: torch.Tensor, views: list[torch.Tensor]) -> None:
        if id(base) in self._current:
            self._current.update((id(view), view) for view in views)

    def is_outdated(self, tensor: torch.Tensor) -> bool:
        """Whether it is a view from before an assignment."""
        if id(tensor) in self._current:
            return False
        low, high = _range(tensor)
        return any(start < high and low < end for start, end in self._ranges.get(_memory(tensor), ()))

    def was_assigned(self, tensor: torch.Tensor) -> bool:
        return _memory(tensor) in self._values


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of two views of one storage."""
    starts, ends = zip(_range(a), _range(b), strict=True)
    return max(starts) < min(ends)


def _memory(tensor: torch.Tensor) -> int:
    return id(tensor.node) if isinstance(tensor, Symbolic) else tensor.untyped_storage()._cdata


def _range(tensor: torch.Tensor) -> tuple[int, int]:
    start, unit = int(tensor.storage_offset()), tensor.element_size()
    return start * unit, (start + extent(tuple(tensor.shape), tensor.stride())) * unit
