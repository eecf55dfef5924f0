"""Tell, in about a fifth of a microsecond a tensor, that nothing about some tensors has changed.

Asking each tensor for its shape, strides, dtype and address takes a quarter as long as a GPU takes to copy
a model of 5,000 tensors. All of that is in two small C++ records, TensorImpl and StorageImpl, so we compare
their bytes instead, with one NumPy gather each. Nothing is decoded and no offset is assumed: a probe finds
the words that change when a tensor does, and if it can't, no fingerprint ever matches. A mismatch only
means that the caller has to look properly.

Walking a model's modules to find its tensors costs more still. Up to 3.13, CPython stamps a dict at each
change, so a `Seal` compares the stamps of the modules' dicts in the same way.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import torch

_INLINE_DIMENSIONS = 5  # beyond this, TensorImpl keeps sizes and strides elsewhere
_record_of = attrgetter("_cdata")


def _words(address: int, count: int) -> np.ndarray:
    return np.array((ctypes.c_uint64 * count).from_address(address))


def _window(address: int, count: int, changes: list[Callable[[], object]]) -> np.ndarray | None:
    """An array whose item `a // 8` is the bytes that matter in the record at any address `a`."""
    found: list[int] = []
    for change in changes:
        before = _words(address, count)
        change()
        changed = np.flatnonzero(_words(address, count) != before).tolist()
        if not changed:
            return None
        found += changed
    first, size = 8 * min(found), 8 * (max(found) + 1 - min(found))
    interface = {
        "shape": (1 << 54,),
        "typestr": f"|V{size}",
        "strides": (8,),
        "data": (first, True),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@cache
def _windows() -> tuple[np.ndarray, np.ndarray] | None:
    with torch.inference_mode(False), torch.device("cpu"):
        probe, size, strides = torch.empty(4096), [1] * _INLINE_DIMENSIONS, [1] * _INLINE_DIMENSIONS

        def grow(values: list[int], dim: int) -> Callable[[], object]:
            return lambda: (values.__setitem__(dim, 2), probe.as_strided_(size, strides))

        changes = [grow(values, dim) for values in (size, strides) for dim in range(_INLINE_DIMENSIONS)]
        changes.append(lambda: probe.as_strided_(size, strides, 1))
        changes.append(lambda: probe.set_(torch.empty(4096).untyped_storage(), 1, size, strides))
        changes.append(lambda: setattr(probe, "data", probe.view(torch.int32)))
        tensor = _window(probe._cdata, 24, changes)
        storage = probe.untyped_storage()
        memory = _window(storage._cdata, 8, [lambda: storage.resize_(1 << 15), lambda: storage.resize_(0)])
    return None if tensor is None or memory is None else (tensor, memory)


@cache
def _object_window() -> np.ndarray | None:
    """Where a tensor's Python object points at its record."""
    with torch.inference_mode(False), torch.device("cpu"):
        probe, other = torch.empty(1), torch.empty(1)
        return _window(id(probe), 4, [lambda: torch.utils.swap_tensors(probe, other)])


@cache
def _dict_window() -> np.ndarray | None:
    probe = {"a": object(), "b": None}
    changes: list[Callable[[], object]] = [
        lambda: probe.__setitem__("a", object()),
        lambda: probe.update(b=object()),
        lambda: probe.setdefault("c"),
        lambda: probe.pop("c"),
    ]
    return _window(id(probe), 4, changes)


class Seal:
    """Whether some dicts still hold the very same objects. None may be an object's own `__dict__`."""

    def __init__(self, containers: Iterable[object]) -> None:
        self._dicts = {id(container): container for container in containers}
        plain = all(type(container) in (dict, OrderedDict) for container in self._dicts.values())
        self._window = _dict_window() if plain else None
        self._indices = np.fromiter(self._dicts, np.int64) // 8
        self.renew()

    def renew(self) -> None:
        self._stamps = None if self._window is None else self._window[self._indices].tobytes()

    def unbroken(self) -> bool:
        return self._window is not None and self._window[self._indices].tobytes() == self._stamps


class Fingerprint:
    """It holds no reference to the tensors."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._windows = _windows()
        self._tall = [(n, t.shape, t.stride()) for n, t in enumerate(tensors) if t.dim() > _INLINE_DIMENSIONS]
        self._records = np.fromiter(map(_record_of, tensors), np.int64, len(tensors))
        storages = np.array([tensor.untyped_storage()._cdata for tensor in tensors], dtype=np.int64)
        self._indices = self._records // 8, storages // 8
        self._bytes = [w[i].tobytes() for w, i in zip(self._windows or (), self._indices, strict=False)]
        self._objects = np.fromiter(map(id, tensors), np.int64, len(tensors)) // 8
        self._pointers = None if (window := _object_window()) is None else window[self._objects].tobytes()

    def matches_itself(self) -> bool:
        """Like `matches`, for a caller who knows that the very same objects are alive."""
        window = _object_window()
        if window is None or self._tall or window[self._objects].tobytes() != self._pointers:
            return False
        return self._same_records()

    def matches(self, tensors: list[torch.Tensor]) -> bool:
        try:
            records = np.fromiter(map(_record_of, tensors), np.int64, len(tensors))
        except AttributeError:
            return False
        if not np.array_equal(records, self._records) or not self._same_records():
            return False
        return all(
            (tensors[n].shape, tensors[n].stride()) == (shape, steps) for n, shape, steps in self._tall
        )

    def _same_records(self) -> bool:
        if self._windows is None:
            return False
        # In this order, each step proves that the memory which the next one reads is alive: the tensors
        # are at these addresses, and so they still point at those storages.
        for window, indices, before in zip(self._windows, self._indices, self._bytes, strict=True):
            if not before.startswith(window[indices].data):  # equality, without a second copy
                return False
        return True
